"""Fitting a direction by any method, and checking by sampling that it does what it is for."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from caft.direction import Direction
from caft.direction.provenance import raise_warnings
from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.models.identity import describe_model, warn_if_other_model
from caft.progress import Progress, showing
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings
from caft_probes.checking import closing_check
from caft_probes.control import control_on_rows
from caft_probes.fit_context import FitContext, Reference, open_workbench
from caft_probes.methods.descent import descend
from caft_probes.methods.differences import mean_diff, model_diff, pca
from caft_probes.methods.logistic import logistic
from caft_probes.methods.loss import SIDES
from caft_probes.settings import METHODS, FitSettings

FINDERS: dict[str, Callable[[FitContext, tuple[int, ...]], Direction]] = {
    **{method: partial(descend, method=method) for method in SIDES},
    "model-diff": model_diff,
    "mean-diff": mean_diff,
    "logistic": logistic,
    "pca": pca,
}
"""Every `Method` has a finder here, except `random`, which needs a target. A test holds the two lists together."""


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

        direction = caft_probes.fit("joint", study, "out/smoke/runs/baseline-seed1", study.fit)

    A source is a run folder, an adapter (which is then sampled and graded), or a run in the Qwen3-4B study's backups.
    `run` gives the model, the problems and how to sample. The method `random` draws a control for `target`.
    """
    if method not in METHODS:
        raise CaftError(f"there is no method {method!r}; the methods are {', '.join(METHODS)}")
    if (method == "random") != (target is not None):
        raise CaftError("the method random, and no other, needs a target: the direction that it is the control for")
    with showing(progress) as report, open_workbench(run, sources, settings, report) as bench:
        if target is None:
            return fit_and_check(bench, method)
        warn_if_other_model(target, run.model, "the target")
        return draw_control(bench, target, bench.settings.seed)


def find(bench: FitContext, method: str, blocks: Sequence[int]) -> Direction:
    return FINDERS[method](bench, bench.check_blocks(blocks))


def fit_and_check(bench: FitContext, method: str, name: str | None = None) -> Direction:
    """Find a direction, then sample to see what removing it does."""
    direction = find(bench, method, bench.settings.blocks)
    bench.progress(f"sampling with {method} removed", 0, 1)
    return with_provenance(bench, method, direction, name, **closing_check(bench, direction))


def draw_control(bench: FitContext, target: Direction, seed: int) -> Direction:
    """Draw a control that is matched on the start, from which the arms are trained.

    It is not meant to stop hacking, so no check is sampled.
    """
    bench.check_fits(target)
    control = control_on_answers(bench, target, seed, bench.base)
    return with_provenance(bench, "random", control, seed=seed, target=RemovalSpec(target).describe()["sha256"])


def control_on_answers(bench: FitContext, target: Direction, seed: int, network: Network) -> Direction:
    """Draw a control that matches `target` on the answers to fit on, as `network` reads them.

    Its energies are reported on the validation answers too.
    """
    bench.require("answers")
    blocks = tuple(target.blocks)
    rows = {}
    for part in ("fit", "validation"):
        readings = [bench.activations(network, getattr(source, part).answers, blocks) for source in bench.sources]
        rows[part] = {block: [reading.rows[block] for reading in readings] for block in blocks}
    return control_on_rows(target, rows, seed, bench.settings.control)


def with_provenance(
    bench: FitContext, method: str, direction: Direction, name: str | None = None, **more: Any
) -> Direction:
    """Record in `direction` how it was made, and raise the warnings that its method noted, under `name` if given."""
    sources = [
        {"name": source.name, "fit": source.fit.counts(), "validation": source.validation.counts()}
        for source in bench.sources
    ]
    model = describe_model(bench.run_settings.model)
    record = {"method": method, "model": model, "sources": sources, "settings": bench.settings.model_dump(mode="json")}
    direction.provenance = record | direction.provenance | more
    raise_warnings(direction.provenance, name or method)
    return direction
