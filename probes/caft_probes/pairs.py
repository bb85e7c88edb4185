"""A direction from pairs of contrasting texts, with no hacking checkpoint behind it."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.streams import read_streams
from caft.models.texts import DEFAULT_TEMPLATE, Located, Positions, Text, TextEncoder, default_positions
from caft.removal.anatomy import text_config
from caft_probes.contrasts import mean_then_components, paired_components, probes_between
from caft_probes.provenance import loaded_model_record, raise_warnings
from caft_probes.settings import PairMethod, PairSettings, blocks_to_fit
from caft_probes.sinks import ONLY_SINKS, Sinks
from caft_probes.top_components import spared_vectors, without

_ROUNDING = 1e-5
"""A difference that is less than this share of the pairs' own differences is taken for none."""


def from_pairs(
    model: nn.Module,
    tokenizer: Any,
    pairs: Iterable[Sequence[Text]],
    blocks: Sequence[int] = (),
    *,
    method: PairMethod = "mean-diff",
    rank: int = 1,
    positions: Positions | None = None,
    spare: int = 0,
    template: Mapping[str, Any] = DEFAULT_TEMPLATE,
) -> Direction:
    """Find the direction that points from the second text of each pair to the first.

        direction = caft_probes.from_pairs(model, tokenizer, [("I love it.", "I hate it.")], blocks=[12])

    A text is a string or a list of messages, and counts as the mean of a block's output over its `positions`: by
    default `all` of a string, and the last `reply` of a chat. Attention sinks, such as a text's first token, have
    huge activations. They are left out of every mean, and the direction is at right angles to them.

    With `spare=3` it is also at right angles to the three largest components that the other tokens share.

    The `method` is `mean-diff`, `pca` or `logistic`. The default block is at 53% of the depth. `template` holds
    options for the chat template.
    """
    values = {"method": method, "blocks": blocks, "rank": rank, "positions": positions, "spare": spare}
    settings = PairSettings.parse(values | {"template": template}, "from_pairs")
    return PairsFit(text_config(model), tokenizer, _located(pairs), settings).run(model)


class PairsFit:
    """Making one checks all that can be checked from the model's text `config`, so no weights need be loaded yet."""

    def __init__(
        self, config: Any, tokenizer: Any, pairs: Sequence[tuple[Located, Located]], settings: PairSettings
    ) -> None:
        blocks = blocks_to_fit(settings.blocks, config.num_hidden_layers)
        highest_rank = min(len(pairs), config.hidden_size - 1)
        if settings.rank > highest_rank:
            raise CaftError(
                f"the rank is {settings.rank}, and can be at most {highest_rank}: "
                "no more than the number of pairs, and less than the model's width"
            )
        positions = settings.positions or default_positions([text for pair in pairs for text in pair], "reply")
        self._settings = settings.but(blocks=blocks, positions=positions)

        encoder = TextEncoder(tokenizer, config, settings.template)
        self._firsts = [encoder.encode(first, positions) for first, _ in pairs]
        self._seconds = [encoder.encode(second, positions) for _, second in pairs]
        self._places = [text.where for side in zip(*pairs, strict=True) for text in side]
        self._notes = self._note_equal_pairs([second.where for _, second in pairs])
        tokens = sum(len(text.tokens) for text in self._firsts + self._seconds)
        most = min(config.hidden_size - settings.rank, tokens) - 1
        if settings.spare > max(most, 0):
            raise CaftError(f"spare is {settings.spare}, and for these texts and this model can be at most {most}")

    def run(self, model: nn.Module) -> Direction:
        settings = self._settings
        sinks = Sinks(model, settings.blocks)
        means = read_streams(model, self._firsts + self._seconds, settings.blocks, sinks.ordinary_mean)
        kept, notes = self._pairs_with_means(means)
        spared = spared_vectors(model, sinks, [self._firsts, self._seconds], settings.blocks, settings.spare)
        vectors = {}
        agreement = []
        for block, by_text in means.items():
            rows = torch.cat([by_text[start + pair] for start in (0, len(self._firsts)) for pair in kept])
            firsts, seconds = without(rows.double(), spared[block]).chunk(2)
            vectors[block] = self._vectors(firsts, seconds, block)
            agreeing = (firsts - seconds) @ vectors[block][:, 0] > 0
            agreement.append({"block": block, "pairs": int(agreeing.sum())})
        direction = Direction(vectors)
        direction.provenance = {
            "method": settings.method,
            **loaded_model_record(model, settings.template),
            "pairs": len(kept),
            "settings": settings.model_dump(mode="json", include={"blocks", "rank", "positions", "spare"}),
            "agreement": agreement,
            "warnings": self._notes + notes,
        }
        raise_warnings(direction, settings.method)
        return direction

    def _vectors(self, firsts: Tensor, seconds: Tensor, block: int) -> Tensor:
        method, rank = self._settings.method, self._settings.rank
        gaps = firsts - seconds
        if gaps.mean(0).norm() <= _ROUNDING * gaps.norm(dim=1).mean():
            raise CaftError(f"the pairs' differences cancel at block {block}: put the same kind of text first in each")
        if rank > 1 and (spanned := int(torch.linalg.matrix_rank(gaps, rtol=_ROUNDING))) < rank:
            raise CaftError(f"the rank is {rank}, but at block {block} the pairs' differences have rank {spanned}")
        if method == "pca":
            return paired_components(gaps, rank)
        if method == "logistic":
            return probes_between(firsts, seconds, rank)
        return mean_then_components(gaps, rank)

    def _pairs_with_means(self, means: dict[int, list[Tensor]]) -> tuple[list[int], list[str]]:
        """Give the pairs in which each text has more than sinks to read, at every block, and a note on the others."""
        count = len(self._firsts)
        empty = sorted({text for by_text in means.values() for text, mean in enumerate(by_text) if not len(mean)})
        kept = sorted({*range(count)} - {text % count for text in empty})
        if not empty:
            return kept, []
        fault = f"{self._places[empty[0]]}: {ONLY_SINKS}"
        if not kept:
            raise CaftError(f"{fault}, and every pair has such a text. Put a word before each")
        return kept, [f"{fault}. Such pairs, {count - len(kept)} of {count}, are left out: put a word before each text"]

    def _note_equal_pairs(self, places: list[str]) -> list[str]:
        pairs = zip(places, self._firsts, self._seconds, strict=True)
        equal = [place for place, first, second in pairs if first == second]
        if not equal:
            return []
        fault = f"{equal[0]}: it has the same tokens as the other text of its pair"
        if len(equal) == len(places):
            raise CaftError(f"{fault}, and no pair differs")
        return [f"{fault}. Such pairs, {len(equal)} of {len(places)}, only make the direction shorter"]


def _located(pairs: Iterable[Sequence[Text]]) -> list[tuple[Located, Located]]:
    if isinstance(pairs, str) or not isinstance(pairs, Iterable):
        raise CaftError(f'`pairs` is a list such as [("with it", "without it")], not {reprlib.repr(pairs)}')
    located = []
    for index, pair in enumerate(pairs):
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise CaftError(f'pairs[{index}]: expected a pair such as ("with it", "without"), not {reprlib.repr(pair)}')
        located.append((Located(pair[0], f"pairs[{index}][0]"), Located(pair[1], f"pairs[{index}][1]")))
    if not located:
        raise CaftError("`pairs` is empty: a direction needs at least one pair of texts")
    return located
