"""The trained directions, `joint`, `adding` and `removing`: Adam on the vectors alone, from the model difference."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import RunError
from caft.removal.formula import Edit, added_step
from caft_probes.examples import Examples, Passage
from caft_probes.fit_context import FitContext
from caft_probes.methods.differences import model_difference
from caft_probes.methods.objectives import OBJECTIVES, Draws, Objective, Terms
from caft_probes.scoring import Score, Scorer, scorer_for

DRAWS_AT_ONCE = 8
STILL_FALLING = 0.02
"""A fit has not converged if more than this share of its loss's whole fall came at the last validation."""

Side = Literal["added", "removed"]
"""The direction is added to the start, or removed from a source."""

SIDES: dict[str, tuple[Side, ...]] = {"joint": ("added", "removed"), "adding": ("added",), "removing": ("removed",)}

Vectors = dict[int, Tensor]
_Scores = dict[tuple[Side, int], dict[str, Score]]
"""One step's scores, by side and source, and then by role."""


class Loss:
    """A method's loss and its terms, as a function of the vectors. A source is an index into `context.sources`."""

    def __init__(self, context: FitContext, method: str, objective: Objective, start: Direction) -> None:
        self._context = context
        self._sides = SIDES[method]
        self._objective = objective
        self._device = context.base.device
        self._sizes = {block: size.to(self._device) for block, size in start.sizes.items()}
        self._base_scorer = Scorer(context.base, start.blocks[0], context.removed)
        self._source_scorers = [
            scorer_for(source.network, context.settings.scope, start.blocks[0], context.removed)
            for source in context.sources
        ]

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
        leaves = {key: {role: _as_leaves(score) for role, score in own.items()} for key, own in scores.items()}
        loss = self._terms_of(leaves)["loss"]
        loss.backward()
        for (side, source), by_role in leaves.items():
            for role, leaf in by_role.items():
                if leaf.change.grad or leaf.kl.grad:
                    (score,) = self._scorer(side, source).score([draws[source][role]], self._edits(vectors)[side])
                    (score.change * (leaf.change.grad or 0) + score.kl * (leaf.kl.grad or 0)).backward()
        return loss

    def _scores(self, vectors: Vectors, steps: Sequence[Draws]) -> list[_Scores]:
        found: list[_Scores] = [{} for _ in steps]
        edits = self._edits(vectors)
        for side in self._sides:
            for source in sorted({source for draws in steps for source in draws}):
                scores = iter(self._scorer(side, source).score(_passages_of(steps, source), edits[side]))
                for draws, own in zip(steps, found, strict=True):
                    if source in draws:
                        own[side, source] = {role: next(scores) for role in draws[source]}
        return found

    def _terms_of(self, scores: _Scores) -> Terms:
        terms: Terms = {}
        for side in self._sides:
            terms_of = self._objective.added if side == "added" else self._objective.removed
            side_terms = terms_of([by_role for (own_side, _), by_role in scores.items() if own_side == side])
            terms["loss"] = side_terms.pop("loss") + terms.get("loss", 0)
            terms |= {f"{side}_{name}": value for name, value in side_terms.items()}
        return terms

    def _edits(self, vectors: Vectors) -> dict[Side, dict[int, Edit]]:
        bases = {block: self._context.new_basis(block, columns).to(self._device) for block, columns in vectors.items()}
        added = {block: Edit(step=added_step(basis, self._sizes[block])) for block, basis in bases.items()}
        return {"added": added, "removed": {block: Edit(basis) for block, basis in bases.items()}}

    def _scorer(self, side: Side, source: int) -> Scorer:
        return self._base_scorer if side == "added" else self._source_scorers[source]


def descend(context: FitContext, blocks: tuple[int, ...], method: str) -> Direction:
    """Train the vectors, and keep those with the lowest validation loss."""
    settings = context.settings
    objective_name, sources = objective_in_use(context), context.sources
    if objective_name == "decision":
        sources = list(map(context.with_decisions, sources))
    objective = OBJECTIVES[objective_name]
    context.require(*objective.needs, of=sources)
    if objective.is_whole:
        context.add_unhinted_answers()
    start = model_difference(context, blocks)
    if context.removed:
        start = Direction({block: context.new_basis(block, start[block]) * start.sizes[block] for block in blocks})
    loss = Loss(context, method, objective, start)

    plan = _plan_steps(objective, [source.fit for source in sources], settings.steps)
    validation = _every_draw(objective, [source.validation for source in sources])
    loss.expect([draws for together in validation for draws in together] + plan)

    vectors = {block: start[block].clone().requires_grad_() for block in blocks}
    optimizer = torch.optim.Adam(vectors.values(), lr=settings.learning_rate)
    history = [{"step": 0, **_validate(loss, vectors, validation)}]
    validated = [start]
    for step, draws in enumerate(plan, 1):
        optimizer.zero_grad()
        if not loss.backward(vectors, draws).isfinite():
            raise RunError(f"the loss of the {method} fit is not finite at step {step}")
        optimizer.step()
        for block, columns in vectors.items():
            columns.data = context.new_basis(block, columns.data)
        if step % settings.validate_every == 0 or step == settings.steps:
            history.append({"step": step, **_validate(loss, vectors, validation)})
            validated.append(Direction(vectors))
        context.progress(f"fitting {method}", step, settings.steps)

    losses = [row["loss"] for row in history]
    best = losses.index(min(losses))
    notes = _convergence_warnings(losses)
    report = {"objective": objective_name, "validation": history[best], "history": history, "warnings": notes}
    return Direction({block: validated[best][block] * start.sizes[block] for block in blocks}, report)


def objective_in_use(context: FitContext) -> str:
    """Where the environment marks no body in its hacks, the choice to hack is the only one that there is.

    Where it marks nothing, and branching finds too few tokens that decide, whole answers are all that is left.
    """
    objective, sources = context.settings.objective, context.sources
    if objective == "selective" and any(source.fit.hacks and not source.fit.body_choices for source in sources):
        objective = "decision"
    unmarked = [source for source in sources if source.fit.hacks and not source.fit.decisions]
    if objective == "decision" and unmarked and not context.has("decisions", map(context.with_decisions, unmarked)):
        return "whole-answer"
    return objective


def _plan_steps(objective: Objective, sources: Sequence[Examples], steps: int) -> list[Draws]:
    """Each source goes through its examples in their fixed order."""
    plan = []
    for step in range(steps):
        if objective.is_whole:
            plan.append({source: objective.draw(examples, step) for source, examples in enumerate(sources)})
        else:
            earlier_turns, source = divmod(step, len(sources))
            plan.append({source: objective.draw(sources[source], earlier_turns)})
    return plan


def _every_draw(objective: Objective, sources: Sequence[Examples]) -> list[list[Draws]]:
    """Draw until every example that the objective needs has come up, in groups that are scored together."""
    most = [max(examples.counts()[kind] for kind in objective.needs) for examples in sources]
    if objective.is_whole:
        return [[draws] for draws in _plan_steps(objective, sources, max(most))]
    groups = []
    for source, examples in enumerate(sources):
        draws = [{source: objective.draw(examples, index)} for index in range(most[source])]
        groups += [draws[start : start + DRAWS_AT_ONCE] for start in range(0, len(draws), DRAWS_AT_ONCE)]
    return groups


@torch.no_grad()
def _validate(loss: Loss, vectors: Vectors, groups: list[list[Draws]]) -> dict[str, float]:
    """Give each term's mean over all the draws."""
    found: list[Terms] = [terms for group in groups for terms in loss.terms(vectors, group)]
    return {name: fmean(terms[name].item() for terms in found) for name in found[0]}


def _convergence_warnings(losses: list[float]) -> list[str]:
    if losses[0] == min(losses):
        return ["the fit has not converged: its validation loss never fell; change fit.learning_rate or fit.steps"]
    last_fall = min(losses[:-1]) - losses[-1]
    whole_fall = losses[0] - losses[-1]
    if last_fall > STILL_FALLING * whole_fall:
        return ["the fit has not converged: its validation loss was still falling at the end; raise fit.steps"]
    return []


def _passages_of(steps: Sequence[Draws], source: int) -> list[Passage]:
    return [passage for draws in steps for passage in draws.get(source, {}).values()]


def _as_leaves(score: Score) -> Score:
    return replace(score, change=score.change.detach().requires_grad_(), kl=score.kl.detach().requires_grad_())
