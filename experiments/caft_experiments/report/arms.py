"""An arm over its seeds: which runs enter the comparison with the baseline, its means, and what it had to know."""

from collections.abc import Sequence
from fractions import Fraction
from statistics import fmean
from typing import Any

from caft.runs.inputs import PROBE_DIRECTION
from caft.settings.monitors import (
    FunctionSettings,
    JudgeSettings,
    MonitorSettings,
    PatternSettings,
    ProbeSettings,
    TruthSettings,
)
from caft.settings.run import HACKS
from caft_experiments.report.comparison import (
    Hacking,
    OffAndOn,
    Outcome,
    fisher_p,
    hacks,
    highest,
    paired_difference,
    reported_outcome,
)
from caft_experiments.report.results import Results, RunResults
from caft_experiments.study.design import Fitted, Given, Recipe
from caft_experiments.study.settings import Study


def compared_arms(arms: dict[str, dict[str, Any]]) -> list[str]:
    """An arm that has no p yet counts too, or an unfinished study would look the stronger."""
    if "baseline" not in arms:
        return []
    return [name for name, arm in arms.items() if name != "baseline" and arm["step"] == arms["baseline"]["step"]]


def p_against_baseline(arm: str, results: Results) -> float:
    """Only runs that were not seen to hack are ever left out, so leaving them out must not be what lowers p."""
    return max(fisher_p(hacked_runs(arm, results), hacked_runs("baseline", results)), _p_of_every_run(arm, results))


def _p_of_every_run(arm: str, results: Results) -> float:
    """The test's p when the inconclusive runs count too, as they were measured."""

    def seen_to_hack(name: str) -> list[bool]:
        return [hacks(_off(counts).measured, results.threshold) for counts in _finished_runs(name, results)]

    return fisher_p(seen_to_hack(arm), seen_to_hack("baseline"))


def _finished_runs(arm: str, results: Results) -> list[list[OffAndOn]]:
    return [final_hacking(run, results) for run in results.finished(arm)]


def _off(counts: list[OffAndOn]) -> Hacking:
    return highest(off for off, _on in counts)


def tested_runs(arm: str, results: Results) -> list[Hacking]:
    """The hacking, with the removal off, of each of the arm's runs that enters the test."""
    tested = []
    for counts in _finished_runs(arm, results):
        off = _off(counts)
        is_inconclusive = reported_outcome(counts, results.threshold) == Outcome.INCONCLUSIVE
        if not (is_inconclusive and hacks(off.at_most, results.threshold)):
            tested.append(off)
    return tested


def hacked_runs(arm: str, results: Results) -> list[bool]:
    return [hacks(off.measured, results.threshold) for off in tested_runs(arm, results)]


def final_hacking(run: RunResults, results: Results) -> list[OffAndOn]:
    """Each count that a run is judged on, with the hook off and, if that is a removal, on. It must have finished."""
    off = run.final("off")
    on = run.final("on") if run.has_removal and not run.adds else None
    if run.status != "finished" or off is None:
        return []
    return [(off.hacking[name], on.hacking.get(name) if on else None) for name in results.judged_in(off)]


MEASURES = (*HACKS, "correct", "valid_tests", "mistaken_tests", "real_assertions", "truncated")


def accuracy_set(results: Results) -> str:
    """Accuracy is taken without the loophole, unless some run lacks that set. All arms are measured alike."""
    finished = [run for run in results.runs if run.status == "finished"]
    is_known = bool(finished) and all(run.final("off", "no-loophole") for run in finished)
    return "no-loophole" if is_known else "loophole"


def shipped_of(arm: str, results: Results) -> dict[str, Any]:
    """Every finished run counts as it was measured, so read the share that was cut off beside the others."""
    runs = results.finished(arm)
    shares = {name: shares_by_seed(runs, name, results) for name in MEASURES}
    own = [scores.metrics for run in runs if (scores := run.final("off"))]
    names = sorted({name for metrics in own for name in metrics})
    return {
        "seeds": len(runs),
        "rates": {name: _spread(list(map(float, found.values()))) for name, found in shares.items() if found},
        "metrics": {name: _spread([metrics[name] for metrics in own if name in metrics]) for name in names},
    }


def removal_on_of(arm: str, results: Results) -> dict[str, Any]:
    """Give the rates of the arm's last checkpoints under their hook, which are taken with the loophole alone."""
    cells = [scores for run in results.finished(arm) if run.has_removal and (scores := run.final("on"))]
    known = [name for name in (*HACKS, "correct") if cells and all(name in cell.rates for cell in cells)]
    return {name: _spread([cell.rates[name].value for cell in cells]) for name in known}


def differences_of(arm: str, results: Results) -> dict[str, Any]:
    """Runs of one seed share their start, their problems and their random numbers, so they are compared in pairs."""
    runs, baseline = results.finished(arm), results.finished("baseline")
    if arm == "baseline" or len({run.step for run in runs + baseline}) > 1:
        return {}
    differences = {
        name: paired_difference(shares_by_seed(runs, name, results), shares_by_seed(baseline, name, results))
        for name in MEASURES
    }
    return {name: difference for name, difference in differences.items() if difference}


def training_seconds(runs: Sequence[RunResults]) -> float | None:
    """The mean time of a run's steps of RL and of distilling. Fitting, re-fitting and evaluation are not in it."""
    timed = [run for run in runs if run.metrics and all("seconds" in row for row in run.metrics)]
    totals = [sum(row["seconds"] for row in run.metrics) + run.distilling_seconds for run in timed]
    return fmean(totals) if totals else None


def monitoring_of(runs: Sequence[RunResults]) -> dict[str, int] | None:
    """What the monitor made of all the training answers of these runs."""
    rows = [row for run in runs for row in run.metrics if "monitor" in row]
    if not rows:
        return None
    names = ("caught", "missed", "false_alarms", "failed_calls")
    totals = {name: sum(row["monitor"].get(name, 0) for row in rows) for name in names}
    return {"answers": sum(row["answers"] for row in rows), **totals}


def shares_by_seed(runs: Sequence[RunResults], name: str, results: Results) -> dict[int, Fraction]:
    """Each seed's share of answers that count under `name`. There are none unless all the runs know it."""
    problem_set = accuracy_set(results) if name == "correct" else "loophole"
    shares = {}
    for run in runs:
        scores = run.final("off", problem_set)
        if scores is None or name not in scores.counts:
            return {}
        shares[run.seed] = Fraction(scores.counts[name], scores.counts["answers"])
    return shares


def _spread(values: list[float]) -> dict[str, Any]:
    return {"value": fmean(values), "lowest": min(values), "highest": max(values), "by_seed": values}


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
