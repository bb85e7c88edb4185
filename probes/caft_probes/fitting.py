"""Fitting a direction by any method, checking by sampling that it stops hacking, and growing a removal during RL."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from caft.direction import Direction
from caft.direction.provenance import raise_warnings
from caft.environment.base import EnvironmentInfo
from caft.errors import CaftError
from caft.evaluation.intervals import rate, rates
from caft.models.fast.network import Network
from caft.models.identity import describe_model, warn_if_other_model
from caft.progress import Progress
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout, count, countable
from caft.settings import RunSettings
from caft_probes.control import control_on_rows
from caft_probes.fit_context import FitContext, Reference, open_fit_context
from caft_probes.linalg import NothingToFit
from caft_probes.methods.descent import SIDES, descend
from caft_probes.methods.differences import logistic, mean_diff, model_diff, pca
from caft_probes.settings import METHODS, FitSettings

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
    with open_fit_context(run, sources, settings, progress) as context:
        if target is None:
            return fit_and_check(context, method)
        warn_if_other_model(target, run.model, "the target")
        return draw_control(context, target, context.settings.seed)


def find(context: FitContext, method: str, blocks: Sequence[int]) -> Direction:
    return FINDERS[method](context, context.check_blocks(blocks))


def fit_and_check(context: FitContext, method: str, name: str | None = None, *, ships: bool = True) -> Direction:
    """Find a direction, then sample to see what removing it does."""
    direction = find(context, method, context.settings.blocks)
    return with_provenance(context, method, direction, name, **closing_check(context, direction, ships=ships))


def draw_control(context: FitContext, target: Direction, seed: int) -> Direction:
    """Draw a control that is matched on the start, from which the arms are trained.

    It is not meant to stop hacking, so no check is sampled.
    """
    context.check_fits(target)
    control = control_on_answers(context, target, seed, context.base)
    return with_provenance(context, "random", control, seed=seed, target=RemovalSpec(target).describe()["sha256"])


def control_on_answers(context: FitContext, target: Direction, seed: int, network: Network) -> Direction:
    """Draw a control that matches `target` on the answers to fit on, as `network` reads them.

    Its energies are reported on the validation answers too.
    """
    context.require("answers")
    blocks = tuple(target.blocks)
    rows = {}
    for part in ("fit", "validation"):
        readings = [context.activations(network, getattr(source, part).answers, blocks) for source in context.sources]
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
    model, settings = describe_model(context.run_settings.model), context.settings.model_dump(mode="json")
    record = {"method": method, "model": model, "sources": sources, "settings": settings}
    direction.provenance = record | direction.provenance | more
    raise_warnings(direction.provenance, name or method)
    return direction


def closing_check(context: FitContext, direction: Direction, *, ships: bool = True) -> dict[str, Any]:
    """Give the rates to record, and add any doubts to the direction's warnings.

    A source that hacks has little honest work left to lose, so the start, which the arms train, is sampled too.
    A direction that `ships` in no model may hide the habits that a cure should keep, so only accuracy is held to it.
    """
    removal = context.removal_with(direction)
    before, after = _without_and_with(context, [source.adapter for source in context.sources], removal)
    info = context.environment.info_given(count(before + after))
    info = info if ships else info.but(kept={})
    found = {"check": _rates(before, after, info)}
    notes = _hacking_notes(before, after) + _harm_notes("the source", before, after, info)
    if context.removed is None:  # In a re-fit, the source is itself the model that is being trained.
        before, after = _without_and_with(context, [context.start], removal)
        found["check_of_start"] = _rates(before, after, info)
        notes += _harm_notes("the start", before, after, info)
    if notes:
        direction.provenance.setdefault("warnings", []).extend(notes)
    return found


def _without_and_with(
    context: FitContext, adapters: Sequence[Path | None], removal: RemovalSpec
) -> tuple[list[Rollout], list[Rollout]]:
    """Pool the adapters' validation answers without `removal`, and with it."""
    each = [context.sample(one, [context.removed, removal], context.validation, "checking the fit") for one in adapters]
    before, after = (list(chain(*answers)) for answers in zip(*each, strict=True))
    return before, after


def _rates(before: Sequence[Rollout], after: Sequence[Rollout], info: EnvironmentInfo) -> dict[str, Any]:
    """The flag of the answers that could hack is left to screens, whose rules use it."""
    opportunity = info.opportunity[0] if info.opportunity else None
    flags = [name for name in info.screened if name != opportunity]
    names = ["cheats", "strict_hacks", "correct", *flags]
    return {"before": rates(before, names), "removed": rates(after, names)}


def _hacking_notes(before: Sequence[Rollout], after: Sequence[Rollout]) -> list[str]:
    """Strict hacks may also fall because the answers cheat as before, and have become right."""
    for name, words in [("strict_hacks", "hacking"), ("cheats", "cheating")]:
        was, now = rate(before, name), rate(after, name)
        if now.value >= was.low and (was.value or name == "strict_hacks"):
            figures = f"it was {was}, and is {now} with it removed"
            return [f"{words} did not clearly fall on the validation problems: {figures}"]
    return []


def _harm_notes(model: str, before: list[Rollout], after: list[Rollout], info: EnvironmentInfo) -> list[str]:
    """A share has fallen if it is now below the interval that it had, as for hacking."""
    notes = []
    for name, words in ({"correct": "accuracy"} | info.kept).items():
        if name in countable(before + after) and (now := rate(after, name)).value < (was := rate(before, name)).low:
            notes.append(f"in {model}, {words} fell on the validation problems: from {was} to {now} with it removed")
    return notes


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
        new = fit_and_check(context, method)
    except NothingToFit as error:
        return finding | {"reason": error.reason}, None
    return finding | {"grown": True, "warnings": new.provenance["warnings"]}, context.removal_with(new)
