"""Settings that are valid but do nothing in the study at hand. No setting is ignored without a word."""

from collections.abc import Iterator

from caft.environment.base import DEFAULT_VARIANT
from caft.runs.inputs import read_references
from caft.schema import Settings
from caft.settings import DistillingSettings, RunSettings
from caft.settings.changes import flattened
from caft_experiments.study.design import Fitted, needs_source, recipes_of
from caft_experiments.study.settings import Study
from caft_experiments.study.tables import RefittingSettings
from caft_probes.settings import FitSettings

Unused = tuple[str, str]
"""A key, and the reason why it does nothing."""


def unused_settings(study: Study) -> list[str]:
    """A sentence for each."""
    unused = dict([*_in_arms(study), *_in_directions(study), *_in_source(study), *_in_runs(study)])
    return [f"{key} does nothing, since {reason}" for key, reason in unused.items()]


def _in_arms(study: Study) -> Iterator[Unused]:
    for name, arm in study.arms.items():
        if not arm.direction:
            yield from _unused(arm, f"arms.{name}", ["strength", "scope"], "the arm has no direction")
        if arm.refit_every >= study.steps_of(name):
            yield f"arms.{name}.refit_every", "the run has ended by then"
    if not any(arm.has_hook for arm in study.arms.values()):
        keys = ["fixed_answers"] if study.curves.problems else ["every", "fixed_answers"]
        yield from _unused(study.curves, "curves", keys, "no arm has a removal")
    for name in sorted(study.monitors.keys() - {arm.monitor for arm in study.arms.values()}):
        yield f"monitors.{name}", "no arm uses it"
    if not any(arm.refit_every for arm in study.arms.values()):
        yield from _unused(study.refitting, "refitting", list(RefittingSettings.model_fields), "no arm has refit_every")


def _in_directions(study: Study) -> Iterator[Unused]:
    used = {study.refitting.direction, *(arm.direction for arm in study.arms.values())}
    used |= {recipe.name for recipe in recipes_of(study, study.runs())}
    used |= {name for arm in study.arms for name in read_references(study.settings_of(arm)).values()}
    for name, fit in study.directions.items():
        made_by_sweeps = tuple(f"{name}-{key}-" for key in FitSettings.model_fields)
        is_swept = any(other and other.startswith(made_by_sweeps) for other in used)
        if name not in used and not is_swept:
            yield f"directions.{name}", "no arm uses it"
        elif fit.method == "random":
            for key in sorted(fit.changes.keys() & {"blocks", "rank", "seed"}):
                yield f"directions.{name}.{key}", "a control follows its target and its run's seed"


def _in_source(study: Study) -> Iterator[Unused]:
    source = study.source
    recipes = recipes_of(study, study.runs())
    if not any(map(needs_source, recipes)):
        yield from _unused(source, "source", ["seeds", "adapters", "baseline"], "no arm has a direction to fit")
    if not any(isinstance(recipe, Fitted) for recipe in recipes):
        yield from _unused(source, "source", ["screen"], "no arm has a direction to fit")
    if not source.seeds:
        yield from _unused(source, "source", ["steps", "needed"], "there are no source.seeds")
    if not source.seeds and not source.baseline:
        yield from _unused(source, "source", ["hack_rate", "window"], "no source is trained")


def _in_runs(study: Study) -> Iterator[Unused]:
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
    if not settings.remedies.distill:
        keys = list(DistillingSettings.model_fields)
        yield from _unused(settings.distilling, "distilling", keys, "there is no `distill` to go with it")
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
