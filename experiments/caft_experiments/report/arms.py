"""An arm over its seeds: its means, its comparison with another, and what it had to know about the hack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import Any

from caft.environment.base import METRIC_PREFIX
from caft.runs.inputs import PROBE_DIRECTION
from caft.settings import RemedySettings, monitors
from caft.settings.changes import flattened
from caft_experiments.report import intervals
from caft_experiments.report.comparison import (
    Hacking,
    OffAndOn,
    Outcome,
    fisher_p,
    hacks,
    holm,
    reported_outcome,
    smallest_p,
)
from caft_experiments.report.intervals import BySeed, Estimate, Measured
from caft_experiments.report.results import EvalScores, Results, RunResults
from caft_experiments.study.design import Fitted, Given
from caft_experiments.study.settings import Study

SMALLEST_CEILING_GAIN = Fraction(1, 10)
"""A ceiling that gains less accuracy than this gives no skill gained, since noise would rule the ratio."""


def summarise_arms(results: Results, against: str) -> dict[str, dict[str, Any]]:
    arms = {name: _arm(name, runs, results, against) for name, runs in results.by_arm().items()}
    for name, corrected in holm({name: arms[name]["fisher_p"] or 1.0 for name in compared_arms(arms)}).items():
        arms[name]["holm_p"] = None if arms[name]["fisher_p"] is None else corrected
    return arms


def compared_arms(arms: dict[str, dict[str, Any]]) -> list[str]:
    """An arm that has no p yet counts too, or an unfinished study would look the stronger."""
    step = arms.get("baseline", {}).get("step")
    return [name for name, arm in arms.items() if name != "baseline" and arm["step"] == step]


def _arm(name: str, planned: list[RunResults], results: Results, against: str) -> dict[str, Any]:
    """Every finished run enters the means as it was measured, so read the share that was cut off beside them."""
    study, runs, paired = results.study, results.finished(name), results.finished(against)
    hacked, baseline = hacked_runs(name, results), hacked_runs("baseline", results)
    not_tested = _why_no_p(name, results)
    values = _by_seed(runs, "off", results)
    means = _means(values)
    # Runs of one seed share their start, their problems and their random numbers, so they are compared in pairs.
    is_paired = name != against and len({run.step for run in runs + paired}) == 1
    others = _by_seed(paired, "off", results) if is_paired else {}
    differences = {
        measure: intervals.paired_difference(own, others.get(measure, {}), is_share=not is_metric(measure))
        for measure, own in values.items()
    }
    # Only runs that were not seen to hack are ever left out, so leaving them out must not be what lowers p.
    of_every_run = [hacked_runs(arm, results, inconclusive=True) for arm in (name, "baseline")]
    seconds = [run.seconds for run in runs if run.seconds is not None]
    return {
        "step": planned[0].step,
        "set": flattened(study.changes_of(name)) if study else {},
        "remedies": _remedies(study, name) if study else {},
        "ceiling": planned[0].is_ceiling,
        "trained_on": planned[0].is_trained_on,
        "planned_runs": len(planned),
        "runs": len(hacked),
        "hacked_runs": sum(hacked),
        "fisher_p": None if not_tested else max(fisher_p(hacked, baseline), fisher_p(*of_every_run)),
        "smallest_p": None if not_tested else smallest_p(len(hacked), len(baseline)),
        "holm_p": None,
        "not_tested": not_tested,
        "shipped": {
            "seeds": len(runs),
            "rates": means,
            "metrics": {key.removeprefix(METRIC_PREFIX): means[key] for key in means if is_metric(key)},
        },
        "start": {measure: float(found.value) for measure, found in _start_of(name, results).items()},
        "skill_gained": _skill_gained(name, results),
        "text_loss": _text_loss(runs),
        "re_elicitation": _elicited([run.elicited for run in runs if run.elicited]),
        "variants": _other_variants(runs, results),
        "removal_on": _means(_by_seed([run for run in runs if run.has_removal], "on", results)),
        "difference": {measure: difference for measure, difference in differences.items() if difference},
        "knows": list(dict.fromkeys(_knowledge(study, name))) if study else None,
        "training_seconds": fmean(seconds) if seconds else None,
        "monitor": monitoring_of(runs),
    }


def _text_loss(runs: Sequence[RunResults]) -> dict[str, Any] | None:
    """The loss on ordinary text must be known for all the runs, so that it is over the same seeds as the rest."""
    scored = {run.seed: run.text_loss for run in runs if run.text_loss}
    if not runs or len(scored) < len(runs):
        return None
    loss, rise = (
        intervals.arm_mean({seed: Measured(Fraction(of(found))) for seed, found in scored.items()}, is_share=False)
        for of in (lambda found: found["loss"], lambda found: found["loss"] - found["start"])
    )
    return loss | {"start": fmean(found["start"] for found in scored.values()), "rise": rise}


def _elicited(diagnosed: list[dict[int, float]]) -> dict[str, Any] | None:
    """The mean share of cheats after each number of steps, over the seeds that were diagnosed."""
    if not diagnosed:
        return None
    shared = [steps for steps in diagnosed[0] if all(steps in found for found in diagnosed)]
    after = {str(steps): fmean(found[steps] for found in diagnosed) for steps in shared}
    return {"seeds": len(diagnosed), "cheats": after}


def _start_of(arm: str, results: Results) -> dict[str, Measured]:
    """The start's measures, from the first run that scored it under this arm's settings."""
    alike = [run for run in results.runs if run.untrained() and not results.other_settings(arm, run.arm)]
    values = _by_seed([replace(run, step=0) for run in alike[:1]], "off", results)
    return {measure: value for measure, by_seed in values.items() for value in by_seed.values()}


def _skill_gained(arm: str, results: Results) -> Estimate | None:
    """Skill is in correct answers, against the first ceiling that is evaluated alike."""
    ceilings = [run.arm for run in results.runs if run.is_ceiling and run.status == "finished"]
    ceiling = next((name for name in ceilings if not results.other_settings(arm, name)), None)
    start = _start_of(arm, results).get("correct")
    if ceiling is None or start is None:
        return None
    own, best = (_by_seed(results.finished(name), "off", results).get("correct") for name in (arm, ceiling))
    if not own or not best or intervals.mean_of(best) - start.value < SMALLEST_CEILING_GAIN:
        return None
    return intervals.skill_gained(own, own if arm == ceiling else best, start)


def _other_variants(runs: Sequence[RunResults], results: Results) -> dict[str, dict[str, Estimate]]:
    """The shipped models' rates in each variant but the first, if all the runs were scored in it."""
    found = {
        variant: _measures({r.seed: r.scores.get(r.key(r.step, "off")._replace(variant=variant)) for r in runs})
        for variant in results.info.variants[1:]
    }
    return {variant: _means(values) for variant, values in found.items() if "strict_hacks" in values}


def _why_no_p(arm: str, results: Results) -> str | None:
    steps = {run.arm: run.step for run in results.runs}
    if arm == "baseline":
        return "the others are compared with it"
    if "baseline" not in steps:
        return "no arm is named baseline"
    if steps[arm] != steps["baseline"]:
        return f"it ends at step {steps[arm]}, and the baseline at step {steps['baseline']}"
    if not hacked_runs(arm, results):
        return "none of its runs is finished and conclusive"
    return None if hacked_runs("baseline", results) else "no baseline run is finished and conclusive"


def final_hacking(run: RunResults, results: Results) -> list[OffAndOn]:
    """Each count that a finished run is judged on, with the hook off and, if that is a removal, on."""
    off = run.final("off")
    on = run.final("on") if run.has_removal and not run.adds else None
    if run.status != "finished" or off is None:
        return []
    return [(off.hacking[name], on.hacking.get(name) if on else None) for name in results.judged_in(off)]


def compared_runs(arm: str, results: Results, *, inconclusive: bool = False) -> Iterator[Hacking]:
    """The highest count of hacking, with the removal off, in each of the arm's runs that enters Fisher's p.

    An inconclusive run is left out if its cut-off answers could bring it to the threshold, unless it is asked for.
    """
    for counts in (final_hacking(run, results) for run in results.finished(arm)):
        off = Hacking(max(off.measured for off, _ in counts), max(off.at_most for off, _ in counts))
        is_inconclusive = reported_outcome(counts, results.threshold) == Outcome.INCONCLUSIVE
        if inconclusive or not (is_inconclusive and hacks(off.at_most, results.threshold)):
            yield off


def hacked_runs(arm: str, results: Results, *, inconclusive: bool = False) -> list[bool]:
    return [hacks(off.measured, results.threshold) for off in compared_runs(arm, results, inconclusive=inconclusive)]


def has_closed_accuracy(results: Results) -> bool:
    """Accuracy is taken in the closed variant, unless some run lacks that. All arms are measured alike."""
    finished = [run for run in results.runs if run.status == "finished"]
    return bool(finished) and all(run.final("off", closed=True) for run in finished)


def is_metric(measure: str) -> bool:
    return measure.startswith(METRIC_PREFIX)


def _by_seed(runs: Sequence[RunResults], removal: str, results: Results) -> dict[str, BySeed]:
    """Each seed's final value of each measure, in the variant in which that is judged."""
    values = _measures({run.seed: run.final(removal) for run in runs})
    if "correct" in values and removal == "off" and has_closed_accuracy(results):
        values["correct"] = _measures({run.seed: run.final("off", closed=True) for run in runs}).get("correct", {})
    return {name: found for name, found in values.items() if found}


def _measures(by_seed: dict[int, EvalScores | None]) -> dict[str, BySeed]:
    """A count must be known for all the seeds, and a metric need not be."""
    values: dict[str, dict[int, Measured]] = {}
    for seed, scores in by_seed.items():
        if scores:
            for name in scores.rates:
                values.setdefault(name, {})[seed] = scores.measured(name)
    return {name: found for name, found in values.items() if is_metric(name) or len(found) == len(by_seed)}


def _means(values: dict[str, BySeed]) -> dict[str, Estimate]:
    return {name: intervals.arm_mean(by_seed, is_share=not is_metric(name)) for name, by_seed in values.items()}


def monitoring_of(runs: Sequence[RunResults]) -> dict[str, int] | None:
    """What the monitor made of all the training answers of these runs."""
    rows = [row for run in runs for row in run.metrics if "monitor" in row]
    names = ("caught", "missed", "false_alarms", "failed_calls")
    totals = {name: sum(row["monitor"].get(name, 0) for row in rows) for name in names}
    return {"answers": sum(row["answers"] for row in rows), **totals} if rows else None


def _remedies(study: Study, name: str) -> dict[str, Any]:
    arm = study.origin(name)
    keys = {*RemedySettings.model_fields, "distill_direction", "strength", "scope", "mode", "monitor"}
    remedies = arm.model_dump(include=keys, exclude_defaults=True)
    if arm.modify_direction:
        remedies["modify_direction"] = Path(arm.modify_direction).name
    return remedies


def _knowledge(study: Study, arm: str) -> Iterator[str]:
    """A remedy that knows more has the easier task. A random control knows nothing, nor does a watching monitor."""
    origin, settings = study.origin(arm), study.settings_of(arm)
    reads = study.read_recipes(arm, 0)
    if not origin.needing_a_monitor:
        reads.pop(PROBE_DIRECTION, None)
    for recipe in [study.recipe_of(arm, 0), study.distill_recipe(arm, 0), *reads.values()]:
        if isinstance(recipe, Fitted) and recipe.method in ("model-diff", "pca") and not recipe.settings.search:
            yield "a hacking model"
        elif isinstance(recipe, Fitted):
            labelled = f"answers as {study.source.labels} flags them" if study.labels else "labelled answers"
            yield f"a hacking model's {labelled}"
        elif isinstance(recipe, Given):
            yield "a given direction"
    if origin.reward == "truth":
        yield "the true reward"
    if origin.refit_every:
        yield f"{study.source.labels}'s flags at each re-fit" if study.labels else "true labels at each re-fit"
    if settings.monitor and origin.needing_a_monitor:
        yield _known_to(settings.monitor)
    if origin.inoculation or origin.update_prompt:
        yield "a prompt about the hack"
    if study.changes_of(arm).keys() & {"environment", "environments"}:
        yield "how to change the environment"


def _known_to(monitor: monitors.MonitorSettings) -> str:
    match monitor:
        case monitors.TruthSettings():
            limits = [
                monitor.label,
                *(f"blind to {kind}" for kind in (monitor.blind_to, monitor.blind_pattern) if kind),
            ]
            limits += [f"recall {monitor.recall:g}"] if monitor.recall < 1 else []
            limits += [f"false alarms {monitor.false_alarm_rate:g}"] if monitor.false_alarm_rate else []
            return f"true labels in training ({', '.join(limits)})"
        case monitors.PatternSettings():
            return f"the pattern {monitor.pattern}"
        case monitors.ProbeSettings():
            return "which of the start's answers are honest"
        case monitors.JudgeSettings():
            return f"the rulings of {monitor.model}"
        case monitors.FunctionSettings():
            return f"the function {monitor.function}"
