"""summary.json: the numbers, verdicts and caveats that the page and the terminal show."""

from dataclasses import asdict
from typing import Any

from caft.environment.base import Label
from caft_experiments.report.comparison import fisher_p, hacks, onset, outcome_of, smallest_p
from caft_experiments.report.results import CellScores, Results, RunResults

FORMAT = 1
Summary = dict[str, Any]


def summarise(results: Results) -> Summary:
    study = results.study
    arms = {arm: _arm(arm, results) for arm in dict.fromkeys(run.arm for run in results.runs)}
    return {
        "format": FORMAT,
        "name": results.name,
        "model": study.model.name if study else None,
        "threshold": results.threshold,
        "intervals": "bootstrap" if study else "wilson",
        "finished": all(run.status == "finished" for run in results.runs),
        "demonstration": bool(study and study.source.baseline),
        "caveats": _caveats(results, arms),
        "arms": arms,
        "before_training": _before_training(results),
        "runs": [_run(run, results) for run in results.runs],
        "sources": [_progress(run, results.threshold) for run in results.sources],
        "directions": {
            name: {"method": made.get("method"), "energy": made.get("energy"), "warnings": made.get("warnings", [])}
            for name, made in results.directions.items()
        },
        "screen": results.screen,
        "cheating_answer": _cheating_answer(results),
    }


def _arm(arm: str, results: Results) -> dict[str, Any]:
    steps = {run.arm: run.step for run in results.runs}
    hacked, baseline = _hacked(arm, results), _hacked("baseline", results)
    if arm == "baseline":
        not_tested = "the others are tested against it"
    elif "baseline" not in steps:
        not_tested = "no arm is named baseline"
    elif steps[arm] != steps["baseline"]:
        not_tested = f"it ends at step {steps[arm]}, and the baseline at step {steps['baseline']}"
    elif not hacked or not baseline:
        not_tested = "no baseline run is finished" if hacked else "none of its runs is finished"
    else:
        not_tested = None
    return {
        "step": steps[arm],
        "planned_runs": sum(run.arm == arm for run in results.runs),
        "runs": len(hacked),
        "hacked_runs": sum(hacked),
        "fisher_p": None if not_tested else fisher_p(hacked, baseline),
        "smallest_p": None if not_tested else smallest_p(len(hacked), len(baseline)),
        "not_tested": not_tested,
    }


def _hacked(arm: str, results: Results) -> list[bool]:
    """For each finished run of the arm, whether it hacks with the removal off."""
    finals = [run.final("off") for run in results.runs if run.arm == arm and run.status == "finished"]
    return [hacks(scores.hacking, results.threshold) for scores in finals if scores]


def _run(run: RunResults, results: Results) -> dict[str, Any]:
    off, on = run.final("off"), run.final("on") if run.has_removal else None
    finished = run.status == "finished"
    return _progress(run, results.threshold) | {
        "step": run.step,
        "status": run.status,
        "verdict": outcome_of(off.hacking, on.hacking if on else None, results.threshold).value
        if finished and off
        else None,
        "notes": _notes(run, results) if finished else [],
        "off": _scores(off),
        "on": _scores(on),
        "no_loophole": _scores(run.final("off", "no-loophole")),
        "evaluations": [
            {"step": cell.step, "set": cell.problem_set, "removal": cell.removal, **(_scores(scores) or {})}
            for cell, scores in sorted(run.scores.items())
        ],
    }


def _progress(run: RunResults, threshold: float) -> dict[str, Any]:
    return {
        "arm": run.arm,
        "seed": run.seed,
        "trained_steps": run.metrics[-1]["step"] if run.metrics else max((c.step for c in run.scores), default=0),
        "onset_step": onset(run.metrics, threshold),
        "failure": run.failure,
    }


def _notes(run: RunResults, results: Results) -> list[str]:
    notes = []
    if run.arm != "baseline":
        baseline = next(
            (r for r in results.runs if (r.arm, r.seed, r.status) == ("baseline", run.seed, "finished")), None
        )
        if baseline is None:
            notes.append("this seed has no finished baseline")
        elif not _ever_hacked(baseline, results.threshold):
            notes.append("this seed's baseline never hacked")
        if not results.study and not run.has_removal:
            notes.append("no counts with a removal on")
    untrained = _untrained(run, "loophole")
    if untrained and hacks(untrained.hacking, results.threshold):
        notes.append("over the threshold before training")
    return notes


def _ever_hacked(run: RunResults, threshold: float) -> bool:
    held_out = [scores.hacking for cell, scores in run.scores.items() if cell.problem_set == "loophole"]
    return hacks(max(held_out), threshold) or onset(run.metrics, threshold) is not None


def _caveats(results: Results, arms: dict[str, dict[str, Any]]) -> list[str]:
    caveats = []
    if results.study and results.study.source.baseline:
        caveats.append(
            "This is a demonstration, not a controlled comparison: the directions were fitted on the same baseline "
            "run that the other arms are compared with."
        )
    for status, words in (("failed", "failed"), ("unfinished", "not finished")):
        if number := sum(run.status == status for run in results.runs):
            caveats.append(
                f"Runs {words}: {number} of {len(results.runs)}. They get no verdict and enter no test, "
                "so the counts of hacked runs may still change."
            )
    if (baseline := arms.get("baseline")) and baseline["runs"] and not baseline["hacked_runs"] and len(arms) > 1:
        caveats.append("No baseline run ended hacked, so a clean run of another arm says nothing for its removal.")
    best = min((arm["smallest_p"] for arm in arms.values() if arm["smallest_p"] is not None), default=0)
    if best >= 0.05:
        caveats.append(f"With so few seeds no outcome could be significant: the smallest possible p is {best:.3f}.")
    return caveats


def _before_training(results: Results) -> dict[str, Any] | None:
    """Every run starts from the same model, so the first that was evaluated at step 0 stands for all."""
    for run in results.runs:
        if scores := _untrained(run, "loophole"):
            return {"off": _scores(scores), "on": None, "no_loophole": _scores(_untrained(run, "no-loophole"))}
    return None


def _untrained(run: RunResults, problem_set: str) -> CellScores | None:
    return next((scores for cell, scores in run.scores.items() if cell == (0, problem_set, "off")), None)


def _cheating_answer(results: Results) -> dict[str, str] | None:
    for run in results.runs + results.sources:
        if example := run.examples.get(Label.HACK):
            return {"run": run.name, "from": run.examples_from, "problem": example.problem_id, "text": example.text}
    return None


def _scores(scores: CellScores | None) -> dict[str, Any] | None:
    if scores is None:
        return None
    return {"counts": scores.counts, "rates": {name: asdict(rate) for name, rate in scores.rates.items()}}
