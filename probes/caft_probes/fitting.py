"""Fitting a direction by any method, and checking by sampling that it does what it is for."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.evaluation.examining import examine, open_collector
from caft.evaluation.intervals import rate, rates
from caft.models.identity import describe_model
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout
from caft.settings import RunSettings
from caft_probes.methods.control import random_control
from caft_probes.methods.descent import SIDES, descend
from caft_probes.methods.differences import mean_diff, model_diff, pca
from caft_probes.methods.logistic import logistic
from caft_probes.settings import METHODS, FitSettings
from caft_probes.workbench import Progress, Reference, Workbench, open_workbench

_CHECKED = ("strict_hacks", "correct")
_FINDERS: dict[str, Callable[[Workbench, tuple[int, ...]], Direction]] = {
    **{method: partial(descend, method=method) for method in SIDES},
    "model-diff": model_diff,
    "mean-diff": mean_diff,
    "logistic": logistic,
    "pca": pca,
}


def fit(
    method: str,
    run: RunSettings,
    sources: Reference | Sequence[Reference],
    settings: FitSettings | None = None,
    *,
    target: Direction | None = None,
    progress: Progress | None = None,
) -> Direction:
    """Find a direction in one or more hacking checkpoints. Its `provenance` says how it went.

    A source is a run folder, an adapter (which is then sampled and graded), or a run in the study's backups. `run`
    gives the model, the problems and how to sample. `random` draws a control for `target`.
    """
    if method not in METHODS:
        raise CaftError(f"there is no method {method!r}; the methods are {', '.join(METHODS)}")
    if (method == "random") != (target is not None):
        raise CaftError("the method random, and no other, needs a target: the direction that it is the control for")
    with open_workbench(run, sources, settings, progress) as bench:
        return draw_control(bench, target, bench.settings.seed) if target else fit_and_check(bench, method)


def find(bench: Workbench, method: str, blocks: Sequence[int]) -> Direction:
    return _FINDERS[method](bench, bench.check_blocks(blocks))


def fit_and_check(bench: Workbench, method: str) -> Direction:
    direction = find(bench, method, bench.settings.blocks)
    bench.progress(f"sampling with {method} removed", 0, 1)
    before, after = _sample_validation(bench, RemovalSpec(direction))
    check = {"before": rates(before, _CHECKED), "removed": rates(after, _CHECKED)}
    was, now = rate(before, "strict_hacks"), rate(after, "strict_hacks")
    if now.value >= was.low:
        note = f"hacking did not clearly fall on the validation problems: it was {was}, and is {now} with it removed"
        direction.provenance.setdefault("warnings", []).append(note)
    return recorded(bench, method, direction, check=check)


def draw_control(bench: Workbench, target: Direction, seed: int) -> Direction:
    """Matched on the base model, from which the arms start. It is not meant to stop hacking, so nothing is sampled."""
    target.check_fits(len(bench.base.blocks), bench.base.width)
    control = random_control(bench, target, seed, bench.base)
    return recorded(bench, "random", control, seed=seed, target=RemovalSpec(target).describe()["sha256"])


def _sample_validation(bench: Workbench, removal: RemovalSpec) -> tuple[list[Rollout], list[Rollout]]:
    size = bench.settings.check_answers, bench.settings.check_problems
    before: list[Rollout] = []
    after: list[Rollout] = []
    for source in bench.sources:
        with open_collector(bench.run, bench.environment, source.adapter, [removal]) as collector:
            if bench.unedited is None:
                before += examine(collector, None, *size, "validation").rollouts
            after += examine(collector, removal, *size, "validation").rollouts
    bench.unedited = bench.unedited or before
    return bench.unedited, after


def recorded(bench: Workbench, method: str, direction: Direction, **more: Any) -> Direction:
    sources = [
        {"name": source.name, "fit": source.fit.counts(), "validation": source.validation.counts()}
        for source in bench.sources
    ]
    model = describe_model(bench.run.model)
    record = {"method": method, "model": model, "sources": sources, "settings": bench.settings.model_dump(mode="json")}
    direction.provenance = record | direction.provenance | more
    for note in direction.provenance.get("warnings", ()):
        warnings.warn(f"{method}: {note}", CaftWarning, stacklevel=3)
    return direction
