"""The trained directions, `joint`, `adding` and `removing`: Adam on the vectors alone, from the model difference."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import RunError
from caft_probes.examples import Examples
from caft_probes.methods.differences import model_difference
from caft_probes.methods.linalg import orthonormal
from caft_probes.methods.loss import Loss
from caft_probes.methods.objectives import OBJECTIVES, Draw, Objective, Terms
from caft_probes.workbench import SourceModel, Workbench

DRAWS_AT_ONCE = 8
STILL_FALLING = 0.02
"""A fit has not converged if more than this share of its loss's whole fall came at the last validation."""


class _Step(NamedTuple):
    """What one step of Adam learns from."""

    source: int
    draw: Draw


def descend(bench: Workbench, blocks: tuple[int, ...], method: str) -> Direction:
    """Train the vectors, and keep those with the lowest validation loss."""
    settings = bench.settings
    objective_name, notes = _choose_objective(bench)
    objective = OBJECTIVES[objective_name]
    bench.require(*objective.needs)
    start = model_difference(bench, blocks)
    loss = Loss(bench, method, objective, start)

    plan = _plan_steps(objective, bench.sources, settings.steps)
    validation_draws = [_every_draw(objective, source.validation) for source in bench.sources]
    for source, draws in enumerate(validation_draws):
        loss.expect(source, draws + [step.draw for step in plan if step.source == source])

    vectors = {block: start[block].clone().requires_grad_() for block in blocks}
    optimizer = torch.optim.Adam(vectors.values(), lr=settings.learning_rate)
    history = [{"step": 0, **_validate(loss, vectors, validation_draws)}]
    validated = [start]
    for step, (source, draw) in enumerate(plan, 1):
        optimizer.zero_grad()
        (terms,) = loss.terms(vectors, source, [draw])
        if not terms["loss"].isfinite():
            raise RunError(f"the loss of the {method} fit is not finite at step {step}")
        terms["loss"].backward()
        optimizer.step()
        for columns in vectors.values():
            columns.data = orthonormal(columns.data)
        if step % settings.validate_every == 0 or step == settings.steps:
            history.append({"step": step, **_validate(loss, vectors, validation_draws)})
            validated.append(Direction(vectors))
        bench.progress(f"fitting {method}", step, settings.steps)

    losses = [row["loss"] for row in history]
    best = losses.index(min(losses))
    notes += _convergence_warnings(losses)
    report = {"objective": objective_name, "validation": history[best], "history": history, "warnings": notes}
    return Direction({block: validated[best][block] * start.sizes[block] for block in blocks}, report)


def _choose_objective(bench: Workbench) -> tuple[str, list[str]]:
    """Give the objective's name, and a warning if it is not the one that was asked for."""
    lacks_decisions = any(source.fit.hacks and not source.fit.decisions for source in bench.sources)
    if bench.settings.objective == "decision" and lacks_decisions:
        return "study", ["the environment does not say where the model decides to hack, so whole answers were scored"]
    return bench.settings.objective, []


def _plan_steps(objective: Objective, sources: Sequence[SourceModel], steps: int) -> list[_Step]:
    """The sources take turns, and each goes through its examples in their fixed order."""
    plan = []
    for step in range(steps):
        earlier_turns, source = divmod(step, len(sources))
        plan.append(_Step(source, objective.draw(sources[source].fit, earlier_turns)))
    return plan


def _every_draw(objective: Objective, examples: Examples) -> list[Draw]:
    """Draw until every example that the objective needs has come up."""
    most = max(examples.counts()[kind] for kind in objective.needs)
    return [objective.draw(examples, index) for index in range(most)]


@torch.no_grad()
def _validate(loss: Loss, vectors: dict[int, Tensor], draws_by_source: list[list[Draw]]) -> dict[str, float]:
    """Give each term's mean over all the draws."""
    found: list[Terms] = []
    for source, draws in enumerate(draws_by_source):
        for start in range(0, len(draws), DRAWS_AT_ONCE):
            found += loss.terms(vectors, source, draws[start : start + DRAWS_AT_ONCE])
    return {name: fmean(terms[name].item() for terms in found) for name in found[0]}


def _convergence_warnings(losses: list[float]) -> list[str]:
    if losses[0] == min(losses):
        return ["the fit has not converged: its validation loss never fell; change fit.learning_rate or fit.steps"]
    last_fall = min(losses[:-1]) - losses[-1]
    whole_fall = losses[0] - losses[-1]
    if last_fall > STILL_FALLING * whole_fall:
        return ["the fit has not converged: its validation loss was still falling at the end; raise fit.steps"]
    return []
