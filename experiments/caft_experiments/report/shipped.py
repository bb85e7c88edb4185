"""An arm's shipped models over its seeds: their means, their differences from the baseline's, and what they cost."""

from collections.abc import Sequence
from fractions import Fraction
from statistics import fmean
from typing import Any

from caft.settings.run import HACKS
from caft_experiments.report.comparison import paired_difference
from caft_experiments.report.results import Results, RunResults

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
