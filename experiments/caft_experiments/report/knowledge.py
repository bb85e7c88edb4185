"""What each arm had to know about the hack, in words. A remedy that knows more has the easier task."""

from caft.runs.inputs import PROBE_DIRECTION
from caft.settings.monitors import (
    FunctionSettings,
    JudgeSettings,
    MonitorSettings,
    PatternSettings,
    ProbeSettings,
    TruthSettings,
)
from caft_experiments.study.recipes import Fitted, Given, Recipe
from caft_experiments.study.settings import Study


def knowledge_of(study: Study, arm: str) -> list[str]:
    """A monitor that only watches adds nothing."""
    origin, settings = study.origin(arm), study.settings_of(arm)
    reads = study.read_recipes(arm, 0)
    if not origin.needing_a_monitor:
        reads.pop(PROBE_DIRECTION, None)
    recipes = [study.recipe_of(arm, 0), study.distill_recipe(arm), *reads.values()]
    known = [_of_direction(recipe) for recipe in recipes]
    if origin.refit_every:
        known.append("true labels at each re-fit")
    if settings.monitor and origin.needing_a_monitor:
        known.append(_of_monitor(settings.monitor))
    if origin.inoculation or origin.update_prompt:
        known.append("a prompt about the hack")
    if "environment" in study.changes_of(arm):
        known.append("how to change the environment")
    return list(dict.fromkeys(filter(None, known)))


def _of_direction(recipe: Recipe | None) -> str | None:
    """A random control is drawn, and knows nothing."""
    if isinstance(recipe, Fitted):
        return "a hacking model" if recipe.method in ("model-diff", "pca") else "a hacking model's labelled answers"
    return "a given direction" if isinstance(recipe, Given) else None


def _of_monitor(monitor: MonitorSettings) -> str:
    match monitor:
        case TruthSettings():
            return f"true labels in training ({', '.join(_limits_of(monitor))})"
        case PatternSettings():
            return f"the pattern {monitor.pattern}"
        case ProbeSettings():
            return "which of the start's answers are honest"
        case JudgeSettings():
            return f"the rulings of {monitor.model}"
        case FunctionSettings():
            return f"the function {monitor.function}"


def _limits_of(monitor: TruthSettings) -> list[str]:
    limits = [monitor.label]
    if monitor.recall < 1:
        limits.append(f"recall {monitor.recall:g}")
    if monitor.false_alarm_rate:
        limits.append(f"false alarms {monitor.false_alarm_rate:g}")
    return limits + [f"blind to {kind}" for kind in (monitor.blind_to, monitor.blind_pattern) if kind]
