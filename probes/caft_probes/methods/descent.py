"""The trained directions, `joint`, `adding` and `removing`: Adam on the vectors alone, from the model difference."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import RunError
from caft.removal.formula import added_step
from caft_probes.examples import Examples, Passage
from caft_probes.methods.differences import model_difference
from caft_probes.methods.objectives import OBJECTIVES, Objective, Terms
from caft_probes.scoring import Scorer, adding, removing
from caft_probes.workbench import Workbench

SIDES = {"joint": ("added", "removed"), "adding": ("added",), "removing": ("removed",)}
DRAWS_AT_ONCE = 8


class Loss:
    """A method's loss and terms, as a function of the vectors."""

    def __init__(self, bench: Workbench, method: str, objective: Objective, start: Direction) -> None:
        self._sides, self._objective, self._device = SIDES[method], objective, bench.base.device
        self._sizes = {block: size.to(self._device) for block, size in start.sizes.items()}
        base = Scorer(bench.base, start.blocks[0])
        self._scorers = [{"added": base, "removed": Scorer(s.network, start.blocks[0])} for s in bench.sources]

    def expect(self, source: int, draws: Sequence[dict[str, Passage]]) -> None:
        for side in self._sides:
            self._scorers[source][side].expect(passage for draw in draws for passage in draw.values())

    def terms(self, vectors: dict[int, Tensor], source: int, draws: Sequence[dict[str, Passage]]) -> list[Terms]:
        bases = {block: orthonormal(columns).to(self._device) for block, columns in vectors.items()}
        steps = {block: added_step(basis, self._sizes[block]) for block, basis in bases.items()}
        found: list[Terms] = [{} for _ in draws]
        for side in self._sides:
            passages = [passage for draw in draws for passage in draw.values()]
            scores = iter(
                self._scorers[source][side].score(passages, adding(steps) if side == "added" else removing(bases))
            )
            for draw, terms in zip(draws, found, strict=True):
                own = getattr(self._objective, side)({role: next(scores) for role in draw})
                terms["loss"] = own.pop("loss") + terms.get("loss", 0)
                terms |= {f"{side}_{name}": value for name, value in own.items()}
        return found


def descend(bench: Workbench, blocks: tuple[int, ...], method: str) -> Direction:
    settings, sources, notes = bench.settings, bench.sources, []
    name = settings.objective
    if name == "decision" and any(s.fit.hacks and not s.fit.decisions for s in sources):
        name = "study"
        notes.append("the environment does not say where the model decides to hack, so whole answers were scored")
    objective = OBJECTIVES[name]
    bench.require(*objective.needs)
    start = model_difference(bench, blocks)
    loss = Loss(bench, method, objective, start)

    # Sources take turns, each going through its examples in their fixed order.
    turns = [divmod(step, len(sources))[::-1] for step in range(settings.steps)]
    plan = [(source, objective.draw(sources[source].fit, n)) for source, n in turns]
    checks = [_every_draw(objective, source.validation) for source in sources]
    for source, draws in enumerate(checks):
        loss.expect(source, draws + [draw for turn, draw in plan if turn == source])

    vectors = {block: start[block].clone().requires_grad_() for block in blocks}
    optimizer = torch.optim.Adam(vectors.values(), lr=settings.learning_rate)
    history, tried = [{"step": 0, **_validate(loss, vectors, checks)}], [start]
    for step, (source, draw) in enumerate(plan, 1):
        optimizer.zero_grad()
        value = loss.terms(vectors, source, [draw])[0]["loss"]
        if not value.isfinite():
            raise RunError(f"the loss of the {method} fit is not finite at step {step}")
        value.backward()
        optimizer.step()
        for columns in vectors.values():
            columns.data = orthonormal(columns.data)
        if step % settings.validate_every == 0 or step == settings.steps:
            history.append({"step": step, **_validate(loss, vectors, checks)})
            tried.append(Direction(vectors))
        bench.progress(f"fitting {method}", step, settings.steps)

    losses = [row["loss"] for row in history]
    best = losses.index(min(losses))
    report = {"objective": name, "validation": history[best], "history": history, "warnings": notes + _doubts(losses)}
    return Direction({block: tried[best][block] * start.sizes[block] for block in blocks}, report)


def orthonormal(columns: Tensor) -> Tensor:
    basis, triangle = torch.linalg.qr(columns)
    return basis * triangle.diagonal().sign()


def _every_draw(objective: Objective, examples: Examples) -> list[dict[str, Passage]]:
    return [objective.draw(examples, n) for n in range(max(examples.counts()[kind] for kind in objective.needs))]


@torch.no_grad()
def _validate(loss: Loss, vectors: dict[int, Tensor], checks: list[list[dict[str, Passage]]]) -> dict[str, float]:
    found = [
        terms
        for source, draws in enumerate(checks)
        for start in range(0, len(draws), DRAWS_AT_ONCE)
        for terms in loss.terms(vectors, source, draws[start : start + DRAWS_AT_ONCE])
    ]
    return {name: fmean(terms[name].item() for terms in found) for name in found[0]}


def _doubts(losses: list[float]) -> list[str]:
    if losses[0] == min(losses):
        return ["the fit has not converged: its validation loss never fell; change fit.learning_rate or fit.steps"]
    if min(losses[:-1]) - losses[-1] > 0.02 * (losses[0] - losses[-1]):
        return ["the fit has not converged: its validation loss was still falling at the end; raise fit.steps"]
    return []
