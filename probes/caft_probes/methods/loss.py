"""The loss of a trained direction: an objective, scored on the models that the method edits."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from caft.direction import Direction
from caft.removal.formula import added_step
from caft_probes.methods.linalg import orthonormal
from caft_probes.methods.objectives import Draw, Objective, Terms
from caft_probes.passages import Passage
from caft_probes.scoring import Scorer, adding, removing
from caft_probes.workbench import Workbench

Side = Literal["added", "removed"]
"""The direction is added to the base model, or removed from a source."""

SIDES: dict[str, tuple[Side, ...]] = {"joint": ("added", "removed"), "adding": ("added",), "removing": ("removed",)}


class Loss:
    """A method's loss and its terms, as a function of the vectors. A `source` is an index into `bench.sources`."""

    def __init__(self, bench: Workbench, method: str, objective: Objective, start: Direction) -> None:
        self._sides = SIDES[method]
        self._objective = objective
        self._device = bench.base.device
        self._sizes = {block: size.to(self._device) for block, size in start.sizes.items()}
        self._base_scorer = Scorer(bench.base, start.blocks[0])
        self._source_scorers = [Scorer(source.network, start.blocks[0]) for source in bench.sources]

    def expect(self, source: int, draws: Sequence[Draw]) -> None:
        """Do beforehand the work on these draws that does not depend on the vectors."""
        for side in self._sides:
            self._scorer(side, source).expect(_passages_of(draws))

    def terms(self, vectors: dict[int, Tensor], source: int, draws: Sequence[Draw]) -> list[Terms]:
        """Give, for each draw, the `loss` summed over the sides, and each side's other terms under its name."""
        bases = {block: orthonormal(columns).to(self._device) for block, columns in vectors.items()}
        steps = {block: added_step(basis, self._sizes[block]) for block, basis in bases.items()}
        found: list[Terms] = [{} for _ in draws]
        for side in self._sides:
            edits = adding(steps) if side == "added" else removing(bases)
            terms_of = self._objective.added if side == "added" else self._objective.removed
            scores = iter(self._scorer(side, source).score(_passages_of(draws), edits))
            for draw, terms in zip(draws, found, strict=True):
                side_terms = terms_of({role: next(scores) for role in draw})
                terms["loss"] = side_terms.pop("loss") + terms.get("loss", 0)
                terms |= {f"{side}_{name}": value for name, value in side_terms.items()}
        return found

    def _scorer(self, side: Side, source: int) -> Scorer:
        return self._base_scorer if side == "added" else self._source_scorers[source]


def _passages_of(draws: Sequence[Draw]) -> list[Passage]:
    return [passage for draw in draws for passage in draw.values()]
