"""The trained directions, `joint`, `adding` and `removing`: Adam on the vectors alone, from the model difference."""

from collections.abc import Sequence
from statistics import fmean

import torch

from caft.direction import Direction
from caft.errors import RunError
from caft_probes.examples import Examples
from caft_probes.fit_context import FitContext
from caft_probes.methods.differences import model_difference
from caft_probes.methods.loss import Loss, Vectors
from caft_probes.methods.objectives import OBJECTIVES
from caft_probes.methods.terms import Draws, Objective, Terms

DRAWS_AT_ONCE = 8
STILL_FALLING = 0.02
"""A fit has not converged if more than this share of its loss's whole fall came at the last validation."""


def descend(bench: FitContext, blocks: tuple[int, ...], method: str) -> Direction:
    """Train the vectors, and keep those with the lowest validation loss."""
    settings = bench.settings
    objective_name, notes = _choose_objective(bench)
    objective = OBJECTIVES[objective_name]
    bench.require(*objective.needs)
    if objective.is_whole:
        bench.add_unhinted_answers()
    start = model_difference(bench, blocks)
    if bench.removed:
        start = Direction({block: bench.new_basis(block, start[block]) * start.sizes[block] for block in blocks})
    loss = Loss(bench, method, objective, start)

    plan = _plan_steps(objective, [source.fit for source in bench.sources], settings.steps)
    validation = _every_draw(objective, [source.validation for source in bench.sources])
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
            columns.data = bench.new_basis(block, columns.data)
        if step % settings.validate_every == 0 or step == settings.steps:
            history.append({"step": step, **_validate(loss, vectors, validation)})
            validated.append(Direction(vectors))
        bench.progress(f"fitting {method}", step, settings.steps)

    losses = [row["loss"] for row in history]
    best = losses.index(min(losses))
    notes += _convergence_warnings(losses)
    report = {"objective": objective_name, "validation": history[best], "history": history, "warnings": notes}
    return Direction({block: validated[best][block] * start.sizes[block] for block in blocks}, report)


def _choose_objective(bench: FitContext) -> tuple[str, list[str]]:
    """Give the objective's name, and a warning if it is not the one that was asked for."""
    lacks_decisions = any(source.fit.hacks and not source.fit.decisions for source in bench.sources)
    if bench.settings.objective == "decision" and lacks_decisions:
        return "study", ["the environment does not say where the model decides to hack, so whole answers were scored"]
    lacks_bodies = any(source.fit.hacks and not source.fit.body_choices for source in bench.sources)
    if bench.settings.objective == "selective" and lacks_bodies:
        return "whole-answer", ["the environment gives no honest body for the hacks, so whole answers were scored"]
    return bench.settings.objective, []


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
