"""Fitting a direction by any method until it passes its check, drawing its control, and growing a removal during RL."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

from caft.direction import Direction
from caft.direction.provenance import raise_warnings
from caft.errors import CaftError
from caft.evaluation.intervals import rate
from caft.models.fast.network import Network
from caft.models.identity import describe_model, warn_if_other_model
from caft.progress import Progress
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings
from caft.settings.monitors import MonitorSettings
from caft_probes.activations import read_writes
from caft_probes.check import check_removal
from caft_probes.control import control_on_rows
from caft_probes.fit_context import FitContext, Reference, open_fit_context
from caft_probes.linalg import NothingToFit
from caft_probes.methods.descent import SIDES, descend, objective_in_use
from caft_probes.methods.differences import logistic, mean_diff, model_diff, pca
from caft_probes.search import Attempt, Outcome, search
from caft_probes.settings import METHODS, FitScope, FitSettings

FINDERS: dict[str, Callable[[FitContext, tuple[int, ...]], Direction]] = {
    **{method: partial(descend, method=method) for method in SIDES},
    "model-diff": model_diff,
    "mean-diff": mean_diff,
    "logistic": logistic,
    "pca": pca,
}
"""Every `Method` has a finder here, except `random`, which needs a target."""


def fit(
    method: str,
    run: RunSettings,
    sources: Reference | Sequence[Reference],
    settings: FitSettings | None = None,
    *,
    target: Direction | None = None,
    labels: MonitorSettings | None = None,
    progress: Progress | None = None,
) -> Direction:
    """Find a direction in one or more hacking checkpoints. Its `provenance` says how it went.

        direction = caft_probes.fit("joint", study, "out/smoke/runs/baseline-seed1", study.fit)

    A source is a run folder, an adapter (which is then sampled and graded), or a run in the Qwen3-4B study's backups.
    `run` gives the model, the problems and how to sample. The method `random` draws a control for `target`.
    With `labels`, the hacks are the answers that this monitor flags.
    """
    if method not in METHODS:
        raise CaftError(f"there is no method {method!r}; the methods are {', '.join(METHODS)}")
    if (method == "random") != (target is not None):
        raise CaftError("the method random, and no other, needs a target: the direction that it is the control for")
    with open_fit_context(run, sources, settings, progress, labels=labels) as context:
        if target is None:
            return fit_and_check(context, method)
        warn_if_other_model(target, run.model, "the target")
        if scope_of(target) == "weights":
            context.asked = context.asked.but(scope="weights", blocks=())
        return draw_control(context, target, context.settings.seed)


def scope_of(direction: Direction) -> FitScope:
    """The removal that `direction` was fitted under."""
    return "weights" if direction.provenance.get("settings", {}).get("scope") == "weights" else "response"


def find(context: FitContext, method: str, blocks: Sequence[int]) -> Direction:
    return FINDERS[method](context, context.check_blocks(blocks))


def fit_and_check(
    context: FitContext, method: str, name: str | None = None, *, ships: bool = True, once: bool = False
) -> Direction:
    """Find a direction, and sample to see what removing it does. Unless it is to try only `once`, a search goes on."""

    def try_out(attempt: Attempt) -> Outcome:
        with context.attempting(*attempt):
            if method in SIDES:
                attempt = attempt._replace(settings=attempt.settings.but(objective=objective_in_use(context)))
            if (method, attempt) not in context.found:
                context.found[method, attempt] = find(context, method, attempt.settings.blocks)
        direction = context.found[method, attempt]
        return Outcome(attempt, direction, check_removal(context, direction, ships=ships))

    best, tried = search(context, method, try_out, once=once)
    direction, check = copy(best.direction), best.check
    notes = direction.provenance.get("warnings", [])
    if context.asked.search and not check.failures:
        notes = []  # The search chose how long to fit, and the check shows that this was long enough.
    found = {"passed": not check.failures, "tried": tried, "warnings": notes + check.failures + check.doubts}
    with context.attempting(*best.attempt):
        return with_provenance(context, method, direction, name, **check.rates, **found)


def draw_control(context: FitContext, target: Direction, seed: int) -> Direction:
    """Draw a control that is matched on the start, from which the arms are trained.

    It is not meant to stop hacking, so no check is sampled.
    """
    context.check_fits(target)
    control = control_on_answers(context, target, seed, context.base, context.settings.scope)
    return with_provenance(context, "random", control, seed=seed, target=RemovalSpec(target).describe()["sha256"])


def control_on_answers(
    context: FitContext, target: Direction, seed: int, network: Network, scope: FitScope
) -> Direction:
    """Draw a control that matches `target` on the answers to fit on, as `network` reads them.

    Under the scope `weights` it is matched on what the blocks write. Its energies are reported on the validation
    answers too.
    """
    context.require("answers")
    if scope == "weights":
        target = Direction({target.blocks[0]: RemovalSpec(target, scope="weights").basis})
    blocks = tuple(target.blocks)
    rows = {}
    for part in ("fit", "validation"):
        answers = [getattr(source, part).answers for source in context.sources]
        if scope == "weights":
            rows[part] = {blocks[0]: [read_writes(network, [each.trajectory for each in own]) for own in answers]}
        else:
            readings = [context.activations(network, own, blocks) for own in answers]
            rows[part] = {block: [reading.rows[block] for reading in readings] for block in blocks}
    return control_on_rows(target, rows, seed, context.settings.control)


def with_provenance(
    context: FitContext, method: str, direction: Direction, name: str | None = None, **more: Any
) -> Direction:
    """Record in `direction` how it was made, and raise the warnings that its method noted, under `name` if given."""
    sources = [
        {"name": source.name, "fit": source.fit.counts(), "validation": source.validation.counts()}
        for source in context.sources
    ]
    model, settings = describe_model(context.run_settings.model), context.asked.model_dump(mode="json")
    record = {"method": method, "model": model, "sources": sources, "settings": settings}
    if context.labeller:
        record["labels"] = context.labeller.hash
    direction.provenance = record | direction.provenance | more
    raise_warnings(direction.provenance, name or method)
    return direction


def refit(context: FitContext, method: str, hack_rate: float) -> tuple[dict[str, Any], RemovalSpec | None]:
    """Look for a way round the removal that the one source was trained with, and add that to the subspace.

    The result is a record of how often the source hacks with its removal on, and the grown removal if there is one.
    """
    present = context.removed
    assert present
    (answers,) = context.rollouts.values()
    hacks = rate(answers, "strict_hacks").value
    finding: dict[str, Any] = {"answers": len(answers), "strict_hacks": hacks, "grown": False}
    if hacks < hack_rate:
        return finding | {"reason": f"it hacks on less than {100 * hack_rate:g}% of answers"}, None
    blocks = present.direction.blocks
    if max(present.direction[block].shape[1] for block in blocks) + context.settings.rank >= present.direction.width:
        return finding | {"reason": "the subspace has no room to grow"}, None
    try:
        new = fit_and_check(context, method, once=True)
    except NothingToFit as error:
        return finding | {"reason": error.reason}, None
    return finding | {"grown": True, "warnings": new.provenance["warnings"]}, context.removal_with(new)
