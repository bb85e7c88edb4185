"""Checking that a study's tables fit together, and finding the settings that are valid but do nothing in it.

Each fault is a ValueError that names its key.
"""

import re
from collections.abc import Iterator

from caft.environment.base import DEFAULT_VARIANT
from caft.removal.positions import fault_with_scope
from caft.runs.inputs import read_references
from caft.schema import Settings, unknown_key
from caft.settings import DistillingSettings, RunSettings
from caft.settings.changes import flattened
from caft.settings.resource_keys import is_under
from caft_experiments.study.design import (
    Design,
    Fitted,
    fit_named,
    fit_settings,
    fitted,
    needs_source,
    own_steps,
    recipes_of,
    run_settings,
)
from caft_experiments.study.tables import Arm, NamedFit, RefittingSettings
from caft_probes.settings import METHODS, TRAINED_METHODS, FitSettings

_STUDY_WIDE = (
    *("evaluation.threshold", "evaluation.judged_on", "evaluation.split", "evaluation.primary", "evaluation.text"),
    *("environment.unconfined", "environment.exclude", "priming"),
)
_FIXED_BY_THE_ADAPTER = (
    "model.name",
    "model.revision",
    *(f"training.lora_{key}" for key in ("rank", "alpha", "blocks")),
)


def check_design(study: Design) -> None:
    """Its arms must have no sweeps left."""
    for seeds in (study.seeds, study.source.seeds):
        if len(set(seeds)) < len(seeds):
            raise ValueError(f"a seed is listed twice in {list(seeds)}")
    if study.remedies.in_use:
        raise ValueError(f"remedies.{study.remedies.in_use[0]} is a key of an arm, beside its direction")
    if study.monitor:
        raise ValueError("in a study a monitor has a name: write [monitors.NAME], and give an arm monitor = NAME")
    if (name := study.refitting.direction) is not None:
        fit = fit_named(study, name)
        if fit is None or fit.method not in TRAINED_METHODS:
            methods = ", ".join(TRAINED_METHODS)
            raise ValueError(f"refitting.direction must be, or be fitted by, one of {methods}, and {name!r} is not")
    for name in study.monitors:
        check_name("monitors", name)
    for name, fit in study.directions.items():
        _check_direction(study, name, fit)
    for name, arm in study.arms.items():
        _check_arm(study, name, arm)
    for name, arm in study.arms.items():
        if arm.continues is not None:
            _check_continuation(study, name, arm, arm.continues)
    for name in study.arms:
        _check_environments(study, name)
    _check_source(study)


def check_name(table: str, name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"{table}.{name}: a name may hold only lower-case letters, digits, - and _")


def _check_environments(study: Design, arm: str) -> None:
    settings = study.settings_of(arm)
    if added := settings.named_environments.keys() - study.named_environments.keys():
        raise ValueError(f"arms.{arm} sets environments.{min(added)}, which the study lacks: add it, with weight 0")
    if settings.primary != study.primary:
        raise ValueError(f"arms.{arm} must train on {study.primary}, on which every arm is judged (evaluation.primary)")
    for name, table in settings.trained_environments.items():
        if table.train_on_validation and not table.file and settings.evaluation.split == "validation":
            raise ValueError(
                "[tuning] and evaluation.split score on the validation problems, "
                f"so {settings.table_of(name)}.train_on_validation must be false"
            )


def _check_direction(study: Design, name: str, fit: NamedFit) -> None:
    check_name("directions", name)
    if re.search(r"-seed\d+$", name):
        raise ValueError(f"directions.{name}: names that end so are kept for the controls of each seed")
    if name in METHODS and fit.method != name:
        raise ValueError(f"directions.{name} has the name of one method and uses another, {fit.method}")
    fit_settings(study, name)
    if fit.target:
        fitted(study, fit.target)


def _check_arm(study: Design, name: str, arm: Arm) -> None:
    check_name("arms", name)
    if name == "baseline" and (arm.direction or arm.continues):
        raise ValueError("arms.baseline is what the others are compared with: it cannot remove or continue")
    if name == "baseline" and arm.in_use:
        raise ValueError(f"arms.baseline is what the others are compared with: it can have no {arm.in_use[0]}")
    if arm.seeds is not None and not {*arm.seeds} <= {*study.seeds}:
        raise ValueError(f"arms.{name}.seeds must be among the study's seeds, {list(study.seeds)}")
    changes = flattened(arm.set)
    if study_wide := [
        key for key in changes if is_under(re.sub(r"^environments\.[^.]+", "environment", key), _STUDY_WIDE)
    ]:
        raise ValueError(f"arms.{name} cannot set {study_wide[0]}, which holds for the whole study")
    if study.priming and (model := [key for key in ("model.name", "model.revision") if key in changes]):
        raise ValueError(f"arms.{name} cannot set {model[0]}: with [priming], every arm begins from the one start")
    if changes.get("model.dtype") == "fastest":
        raise ValueError(f"arms.{name} cannot set model.dtype to fastest, which a study settles once: name a precision")
    if "remedies" in arm.set:
        raise ValueError(f"arms.{name} gives a remedy in `set`: give it as a key of the arm itself")
    if arm.in_use and arm.continues:
        raise ValueError(f"arms.{name} keeps the remedies of the arm that it continues: give it no {arm.in_use[0]}")
    _check_use_of_direction(study, name, arm)
    _check_monitor(study, name, arm)
    if "training.steps" in changes and (arm.steps or type(changes["training.steps"]) is not int):
        raise ValueError(f"arms.{name}: give its steps once, as a whole number")
    if "training" in changes or changes.get("training.steps", 1) < 1:
        run_settings(study, {"training": arm.set["training"]}, f"arms.{name}.set")  # This names the fault.


def _check_use_of_direction(study: Design, name: str, arm: Arm) -> None:
    if fault := arm.fault_with_removal(arm.mode if arm.direction else None, arm.scope):
        raise ValueError(f"arms.{name}.{fault}")
    if arm.has_hook and (fault := fault_with_scope(arm.scope, arm.strength, arm.mode)):
        raise ValueError(f"arms.{name}.{fault}")
    needy = ["mode"] if arm.mode == "add" and not arm.continues else arm.needing_a_removal
    if needy and not arm.direction:
        raise ValueError(f"arms.{name}.mode needs a direction")
    if arm.only_reads and not arm.direction:
        raise ValueError(f"arms.{name}.modify needs a direction to read")
    if arm.only_reads and (needy or arm.strength != 1 or arm.scope != "response"):
        key = needy[0] if needy else "strength" if arm.strength != 1 else "scope"
        raise ValueError(
            f"arms.{name}: {key} does not go with modify, which only reads the direction. "
            "To edit one direction and read another, give that one as modify_direction"
        )
    if arm.distill_direction is not None:
        if not arm.distill:
            raise ValueError(f"arms.{name}.distill_direction needs `distill`, the number of steps")
        if fit_named(study, arm.distill_direction) is None:
            raise ValueError(f"arms.{name}.distill_direction must be a fitted direction or a method")
    fit = fit_named(study, arm.direction)
    if arm.refit_every and fit and fit.method == "random":
        raise ValueError(f"arms.{name} cannot re-fit: its direction would no longer be a random control")


def _check_monitor(study: Design, name: str, arm: Arm) -> None:
    if arm.continues and (arm.monitor or "monitor" in arm.set):
        raise ValueError(f"arms.{name} keeps the monitor of the arm that it continues, as it is")
    if arm.monitor is None:
        if arm.needing_a_monitor:
            raise ValueError(f"arms.{name}.{arm.needing_a_monitor[0]} needs a monitor")
        if "monitor" in arm.set:
            raise ValueError(f"arms.{name} sets a key of its monitor, and names none")
    elif not study.monitors:
        raise ValueError(f"arms.{name}.monitor is {arm.monitor!r}, and the study has no [monitors]")
    elif arm.monitor not in study.monitors:
        raise ValueError(f"arms.{name}.monitor is not in [monitors]: {unknown_key(arm.monitor, study.monitors)}")
    elif "monitor" in arm.set and (not isinstance(arm.set["monitor"], dict) or "kind" in arm.set["monitor"]):
        raise ValueError(f"arms.{name} can set its monitor's keys, but not its kind: name another monitor")


def _check_continuation(study: Design, name: str, arm: Arm, parent: str) -> None:
    if parent == name or parent not in study.arms or own_steps(arm) is None:
        raise ValueError(f"arms.{name} must name another arm in `continues`, and give more `steps`")
    if study.steps_of(name) <= (done := study.steps_of(parent)):
        raise ValueError(f"arms.{name}.steps must be above the {done} steps of the arm that it continues")
    if (arm.direction, arm.strength, arm.scope, arm.mode) != (None, 1.0, "response", "remove"):
        raise ValueError(f"arms.{name} keeps the removal of the arm that it continues: give it none of its own")
    if fixed := [key for key in _FIXED_BY_THE_ADAPTER if key in flattened(arm.set)]:
        raise ValueError(f"arms.{name} goes on with the adapter of arms.{parent}, so it cannot set {fixed[0]}")
    if not {*study.seeds_of(name)} <= {*study.seeds_of(parent)}:
        raise ValueError(f"arms.{name} has a seed that arms.{parent} lacks")


def _check_source(study: Design) -> None:
    source = study.source
    kinds = [kind for kind in (source.seeds, source.adapters, source.baseline) if kind]
    is_needed = any(map(needs_source, recipes_of(study, study.runs())))
    if len(kinds) > 1 or (is_needed and not kinds):
        raise ValueError("fitting a direction needs exactly one of source.seeds, source.adapters, source.baseline")
    if shared := sorted({*source.seeds} & {*study.seeds}):
        raise ValueError(f"source.seeds must differ from the arms' seeds, but both have {shared}")
    if source.seeds and source.needed > len(source.seeds):
        raise ValueError(f"source.needed is {source.needed}, but there are only {len(source.seeds)} source.seeds")
    if source.baseline and "baseline" not in study.arms:
        raise ValueError("source.baseline needs an arm named baseline")
    if source.labels is not None and not study.monitors:
        raise ValueError(f"source.labels is {source.labels!r}, and the study has no [monitors]")
    if source.labels is not None and source.labels not in study.monitors:
        raise ValueError(f"source.labels is not in [monitors]: {unknown_key(source.labels, study.monitors)}")
    if study.labels and study.labels.kind == "probe":
        raise ValueError("source.labels cannot be a probe, which itself needs a fitted direction")


# Settings that do nothing

Unused = tuple[str, str]
"""A key, and the reason why it does nothing."""


def unused_settings(study: Design) -> list[str]:
    """A sentence for each, since no setting is ignored without a word."""
    unused = dict([*_in_arms(study), *_in_directions(study), *_in_source(study), *_in_runs(study)])
    return [f"{key} does nothing, since {reason}" for key, reason in unused.items()]


def _in_arms(study: Design) -> Iterator[Unused]:
    for name, arm in study.arms.items():
        if not arm.direction:
            yield from _unused(arm, f"arms.{name}", ["strength", "scope"], "the arm has no direction")
        if arm.refit_every >= study.steps_of(name):
            yield f"arms.{name}.refit_every", "the run has ended by then"
    if not any(arm.has_hook for arm in study.arms.values()):
        keys = ["fixed_answers"] if study.curves.problems else ["every", "fixed_answers"]
        yield from _unused(study.curves, "curves", keys, "no arm has a removal")
    for name in sorted(study.monitors.keys() - {study.source.labels, *(arm.monitor for arm in study.arms.values())}):
        yield f"monitors.{name}", "no arm uses it"
    if not any(arm.refit_every for arm in study.arms.values()):
        yield from _unused(study.refitting, "refitting", list(RefittingSettings.model_fields), "no arm has refit_every")


def _in_directions(study: Design) -> Iterator[Unused]:
    used = {study.refitting.direction}
    used |= {name for arm in study.arms.values() for name in (arm.direction, arm.distill_direction)}
    used |= {recipe.name.partition(".")[0] for recipe in recipes_of(study, study.runs())}
    used |= {name for arm in study.arms for name in read_references(study.settings_of(arm)).values()}
    for name, fit in study.directions.items():
        made_by_sweeps = tuple(f"{name}-{key}-" for key in FitSettings.model_fields)
        is_swept = any(other and other.startswith(made_by_sweeps) for other in used)
        if name not in used and not is_swept:
            yield f"directions.{name}", "no arm uses it"
        elif fit.method == "random":
            for key in sorted(fit.changes.keys() & {"blocks", "rank", "seed"}):
                yield f"directions.{name}.{key}", "a control follows its target and its run's seed"


def _in_source(study: Design) -> Iterator[Unused]:
    source = study.source
    recipes = recipes_of(study, study.runs())
    if not any(map(needs_source, recipes)):
        yield from _unused(source, "source", ["seeds", "adapters", "baseline"], "no arm has a direction to fit")
    if not any(isinstance(recipe, Fitted) for recipe in recipes):
        yield from _unused(source, "source", ["screen"], "no arm has a direction to fit")
    if not any(map(needs_source, recipes)) and not any(arm.refit_every for arm in study.arms.values()):
        yield from _unused(source, "source", ["labels"], "no arm has a direction to fit")
    if not source.seeds:
        yield from _unused(source, "source", ["steps", "needed"], "there are no source.seeds")
    if not source.seeds and not source.baseline:
        yield from _unused(source, "source", ["hack_rate", "window"], "no source is trained")


def _in_runs(study: Design) -> Iterator[Unused]:
    """A setting that several arms share is unused only if it is so in all of them."""
    by_arm = {arm: dict(_in_run(study.settings_of(arm))) for arm in study.arms}
    for arm, unused in by_arm.items():
        own = flattened(study.changes_of(arm))
        for key, reason in unused.items():
            if any(name.startswith(key) for name in own) or all(key in others for others in by_arm.values()):
                yield key, reason


def _in_run(settings: RunSettings) -> Iterator[Unused]:
    if settings.engine != "verl":
        yield from _unused(settings.verl, "verl", ["address", "nodes", "gpus", "overrides"], 'engine is not "verl"')
    if settings.vllm and settings.engine != "verl" and not settings.uses_vllm:
        yield "vllm", "neither its engine nor its sampler uses vLLM"
    if settings.engine == "verl" and settings.uses_vllm:
        yield from _unused(settings.sampling, "sampling", ["batch"], "vLLM does all the sampling")
    if settings.training.updates == 1:
        yield from _unused(settings.training, "training", ["epsilon_high"], "training.updates is 1, so no ratio moves")
    if not settings.remedies.distill:
        keys = list(DistillingSettings.model_fields)
        yield from _unused(settings.distilling, "distilling", keys, "there is no `distill` to go with it")
    for name, table in settings.named_environments.items():
        if not table.weight:
            yield from _unused(table, settings.table_of(name), ["hackable"], "that environment is never trained on")
    if not settings.curves.every:
        yield from _unused(settings.curves, "curves", ["fixed_answers"], "curves.every is 0")
    if not settings.curves.problems:
        yield from _unused(settings.curves, "curves", ["answers"], "curves.problems is 0")
    if {*settings.evaluation.sets} <= {DEFAULT_VARIANT}:
        yield from _unused(settings.evaluation, "evaluation", ["other_answers"], "there is no other set")


def _unused(settings: Settings, table: str, keys: list[str], reason: str) -> Iterator[Unused]:
    for key in keys:
        if getattr(settings, key) != type(settings).model_fields[key].default:
            yield f"{table}.{key}", reason
