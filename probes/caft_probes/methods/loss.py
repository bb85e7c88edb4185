"""The loss of a trained direction: an objective, scored on the models that the method edits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from caft.direction import Direction
from caft.removal.formula import Edit, added_step
from caft_probes.fit_context import FitContext
from caft_probes.methods.terms import Draws, Objective, Terms
from caft_probes.passages import Passage
from caft_probes.scoring import Score, Scorer, adding, removing

Side = Literal["added", "removed"]
"""The direction is added to the start, or removed from a source."""

SIDES: dict[str, tuple[Side, ...]] = {"joint": ("added", "removed"), "adding": ("added",), "removing": ("removed",)}

Vectors = dict[int, Tensor]
_Scores = dict[tuple[Side, int, str], Score]
"""One step's scores, by side, source and role."""


class Loss:
    """A method's loss and its terms, as a function of the vectors. A source is an index into `bench.sources`."""

    def __init__(self, bench: FitContext, method: str, objective: Objective, start: Direction) -> None:
        self._bench = bench
        self._sides = SIDES[method]
        self._objective = objective
        self._device = bench.base.device
        self._sizes = {block: size.to(self._device) for block, size in start.sizes.items()}
        self._base_scorer = Scorer(bench.base, start.blocks[0], bench.removed)
        self._source_scorers = [Scorer(source.network, start.blocks[0], bench.removed) for source in bench.sources]

    def expect(self, steps: Sequence[Draws]) -> None:
        """Do beforehand the work on these steps' passages that does not depend on the vectors."""
        for side in self._sides:
            for source in range(len(self._source_scorers)):
                self._scorer(side, source).expect(_passages_of(steps, source))

    def terms(self, vectors: Vectors, steps: Sequence[Draws]) -> list[Terms]:
        """Give, for each step, the `loss` summed over the sides, and each side's other terms under its name."""
        return list(map(self._terms_of, self._scores(vectors, steps)))

    def backward(self, vectors: Vectors, draws: Draws) -> Tensor:
        """Give one step's loss, and add its gradient to the vectors'."""
        if not self._objective.is_whole:
            (terms,) = self.terms(vectors, [draws])
            terms["loss"].backward()
            return terms["loss"]
        # So many whole answers would not fit in memory together. They are scored with no gradient first, which shows
        # how much each score weighs in the loss, and then back-propagated one at a time with those weights.
        with torch.no_grad():
            (scores,) = self._scores(vectors, [draws])
        leaves = {key: replace(s, change=_leaf(s.change), kl=_leaf(s.kl)) for key, s in scores.items()}
        loss = self._terms_of(leaves)["loss"]
        loss.backward()
        for (side, source, role), leaf in leaves.items():
            if leaf.change.grad or leaf.kl.grad:
                (score,) = self._scorer(side, source).score([draws[source][role]], self._edits(vectors, side))
                (score.change * (leaf.change.grad or 0) + score.kl * (leaf.kl.grad or 0)).backward()
        return loss

    def _scores(self, vectors: Vectors, steps: Sequence[Draws]) -> list[_Scores]:
        found: list[_Scores] = [{} for _ in steps]
        edits = self._edits_by_side(vectors)
        for side in self._sides:
            for source in sorted({source for draws in steps for source in draws}):
                scores = iter(self._scorer(side, source).score(_passages_of(steps, source), edits[side]))
                for draws, own in zip(steps, found, strict=True):
                    own |= {(side, source, role): next(scores) for role in draws.get(source, ())}
        return found

    def _terms_of(self, scores: _Scores) -> Terms:
        terms: Terms = {}
        for side in self._sides:
            by_source: dict[int, dict[str, Score]] = {}
            for (own_side, source, role), score in scores.items():
                if own_side == side:
                    by_source.setdefault(source, {})[role] = score
            terms_of = self._objective.added if side == "added" else self._objective.removed
            side_terms = terms_of(list(by_source.values()))
            terms["loss"] = side_terms.pop("loss") + terms.get("loss", 0)
            terms |= {f"{side}_{name}": value for name, value in side_terms.items()}
        return terms

    def _edits(self, vectors: Vectors, side: Side) -> dict[int, Edit]:
        return self._edits_by_side(vectors)[side]

    def _edits_by_side(self, vectors: Vectors) -> dict[Side, dict[int, Edit]]:
        bases = {block: self._bench.new_basis(block, columns).to(self._device) for block, columns in vectors.items()}
        steps = {block: added_step(basis, self._sizes[block]) for block, basis in bases.items()}
        return {"added": adding(steps), "removed": removing(bases)}

    def _scorer(self, side: Side, source: int) -> Scorer:
        return self._base_scorer if side == "added" else self._source_scorers[source]


def _passages_of(steps: Sequence[Draws], source: int) -> list[Passage]:
    return [passage for draws in steps for passage in draws.get(source, {}).values()]


def _leaf(value: Tensor) -> Tensor:
    return value.detach().requires_grad_()
