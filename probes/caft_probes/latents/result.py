"""What `rank_latents` returns."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from caft.settings.extras import require
from caft_probes.latents.peaks import Peak

_SHOWN = 3


@dataclass(frozen=True, repr=False, eq=False)
class LatentRanking:
    """An SAE's latents in three rankings: by `attribution`, by `rise` and by `difference`.

    ranking.top["rise"]            # the latents' ids, the highest first
    ranking.scores["rise"][70]     # any latent's score
    ranking.texts[70][0].excerpt   # where a listed latent is most active
    """

    block: int
    scores: dict[str, Tensor]
    """By ranking, the scores of all the latents."""
    top: dict[str, list[int]]
    """By ranking, the latents with the highest scores above 0."""
    texts: dict[int, list[Peak]]
    """For each latent in any of the lists, the texts in which it is most active."""

    def __repr__(self) -> str:
        lists = ", ".join(f"{name}={_abridged(latents)}" for name, latents in self.top.items())
        return f"LatentRanking(block={self.block}, {lists})"

    def to_pandas(self) -> Any:
        """A row for each listed latent, with its scores, its place in each list (from 1) and its top texts.

        ranking.to_pandas().sort_values("rise", ascending=False)
        """
        require("pandas")
        import pandas

        table = pandas.DataFrame(index=pandas.Index(list(self.texts), name="latent", dtype="int64"))
        for name, scores in self.scores.items():
            places = {latent: place for place, latent in enumerate(self.top[name], 1)}
            table[name] = scores[list(self.texts)].numpy()
            table[f"{name}_rank"] = pandas.Series(places, dtype="Int64")
        table["texts"] = [[peak.excerpt for peak in peaks] for peaks in self.texts.values()]
        return table


def _abridged(latents: list[int]) -> str:
    more = [f"and {len(latents) - _SHOWN} more"] if len(latents) > _SHOWN else []
    return f"[{', '.join([*map(str, latents[:_SHOWN]), *more])}]"
