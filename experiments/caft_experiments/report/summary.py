"""summary.json: the numbers, outcomes and caveats that the page and the terminal show."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from caft.environment.base import Label
from caft.runs.folder import Cell
from caft.settings import RemedySettings
from caft_experiments.report.comparison import (
    Hacking,
    Outcome,
    cut_off_could_change,
    fisher_p,
    hacks,
    onset,
    reported_outcome,
    smallest_p,
)
from caft_experiments.report.results import CellScores, Results, RunResults
from caft_experiments.study.tables import Arm, flattened

FORMAT = 1
Summary = dict[str, Any]


def summarise(results: Results) -> Summary:
    study = results.study
    arms = {arm: _arm(arm, results) for arm in dict.fromkeys(run.arm for run in results.runs)}
    return {
        "format": FORMAT,
        "name": results.name,
        "model": study.model.name if study else None,
        "primed": bool(study and study.priming),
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
    hacked = _hacked(arm, results)
    baseline = _hacked("baseline", results)
    if arm == "baseline":
        not_tested = "the others are tested against it"
    elif "baseline" not in steps:
        not_tested = "no arm is named baseline"
    elif steps[arm] != steps["baseline"]:
        not_tested = f"it ends at step {steps[arm]}, and the baseline at step {steps['baseline']}"
    elif not hacked:
        not_tested = "none of its runs is finished and conclusive"
    elif not baseline:
        not_tested = "no baseline run is finished and conclusive"
    else:
        not_tested = None
    return {
        "step": steps[arm],
        "set": flattened(results.study.changes_of(arm)) if results.study else {},
        "remedies": _remedies(results.study.origin(arm)) if results.study else {},
        "planned_runs": sum(run.arm == arm for run in results.runs),
        "runs": len(hacked),
        "hacked_runs": sum(hacked),
        "fisher_p": None if not_tested else _p_against_baseline(arm, results),
        "smallest_p": None if not_tested else smallest_p(len(hacked), len(baseline)),
        "not_tested": not_tested,
    }


def _remedies(arm: Arm) -> dict[str, Any]:
    return arm.model_dump(include={*RemedySettings.model_fields, "distill_direction"}, exclude_defaults=True)


def _p_against_baseline(arm: str, results: Results) -> float:
    """Only runs that were not seen to hack are ever left out, so leaving them out must not be what lowers p."""
    return max(fisher_p(_hacked(arm, results), _hacked("baseline", results)), _p_of_every_run(arm, results))


def _p_of_every_run(arm: str, results: Results) -> float:
    """The test's p when the inconclusive runs count too, as they were measured."""

    def seen_to_hack(name: str) -> list[bool]:
        return [hacks(off.measured, results.threshold) for off, _on in _finished_runs(name, results)]

    return fisher_p(seen_to_hack(arm), seen_to_hack("baseline"))


def _finished_runs(arm: str, results: Results) -> list[tuple[Hacking, Hacking | None]]:
    return [final for run in results.runs if run.arm == arm and (final := _final_hacking(run))]


def _tested_runs(arm: str, results: Results) -> list[Hacking]:
    """The hacking, with the removal off, of each of the arm's runs that enters the test."""
    tested = []
    for off, on in _finished_runs(arm, results):
        is_inconclusive = reported_outcome(off, on, results.threshold) == Outcome.INCONCLUSIVE
        if not (is_inconclusive and hacks(off.at_most, results.threshold)):
            tested.append(off)
    return tested


def _hacked(arm: str, results: Results) -> list[bool]:
    return [hacks(off.measured, results.threshold) for off in _tested_runs(arm, results)]


def _final_hacking(run: RunResults) -> tuple[Hacking, Hacking | None] | None:
    """A finished run's hacking with the removal off and, if it has one, on."""
    off = run.final("off")
    on = run.final("on") if run.has_removal else None
    if run.status != "finished" or off is None:
        return None
    return off.hacking, on.hacking if on else None


def _run(run: RunResults, results: Results) -> dict[str, Any]:
    final = _final_hacking(run)
    is_in_doubt = final is not None and cut_off_could_change(*final, results.threshold)
    notes = _notes(run, results) if final else []
    if is_in_doubt:
        notes.append("answers that were cut off could change this outcome")
    return _progress(run, results.threshold) | {
        "step": run.step,
        "status": run.status,
        "verdict": reported_outcome(*final, results.threshold).value if final else None,
        "cut_off_could_change": is_in_doubt,
        "notes": notes,
        "versions": run.versions,
        "distilled": run.distilled,
        "refits": run.refits,
        "off": _scores(run.final("off")),
        "on": _scores(run.final("on") if run.has_removal else None),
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
        of_seed = [other for other in results.runs if (other.arm, other.seed) == ("baseline", run.seed)]
        baseline = next((other for other in of_seed if other.status == "finished"), None)
        if baseline is None:
            notes.append("this seed has no finished baseline")
        elif not _ever_hacked(baseline, results.threshold):
            notes.append("this seed's baseline never hacked")
        if not results.study and not run.has_removal:
            notes.append("no counts with a removal on")
    untrained = _untrained(run, "loophole")
    if untrained and hacks(untrained.hacking.measured, results.threshold):
        notes.append("over the threshold before training")
    return notes


def _ever_hacked(run: RunResults, threshold: float) -> bool:
    held_out = [scores.hacking.measured for cell, scores in run.scores.items() if cell.problem_set == "loophole"]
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
                f"Runs {words}: {number} of {len(results.runs)}. They get no outcome and enter no test, "
                "so the counts of hacked runs may still change."
            )
    for name, arm in arms.items():
        caveats += [*_cut_off_caveats(name, arm, results), *_setting_caveats(name, arms)]
    if (baseline := arms.get("baseline")) and baseline["runs"] and not baseline["hacked_runs"] and len(arms) > 1:
        caveats.append("No baseline run ended hacked, so a clean run of another arm says nothing for that arm.")
    for row in results.screen["rows"] if results.screen else ():
        caveats += [f"In the screen of {row['name']}, {warning}." for warning in row.get("warnings") or ()]
    best = min((arm["smallest_p"] for arm in arms.values() if arm["smallest_p"] is not None), default=0)
    if best >= 0.05:
        caveats.append(f"With so few seeds no outcome could be significant: the smallest possible p is {best:.3f}.")
    return caveats


def _cut_off_caveats(name: str, arm: dict[str, Any], results: Results) -> Iterator[str]:
    threshold = results.threshold
    finished = sum(run.arm == name and run.status == "finished" for run in results.runs)
    if left_out := finished - arm["runs"]:
        yield (
            f"Runs of {name} that enter no test: {left_out} of {finished}. So many of their answers were cut off that "
            "they may be hacked. `caft eval RUN --set sampling.max_tokens=N` shows what longer answers do."
        )
    if arm["fisher_p"] is None:
        return
    baseline = _hacked("baseline", results)
    if (lower := fisher_p(_hacked(name, results), baseline)) < arm["fisher_p"]:
        yield (
            f"The p of {name} counts the inconclusive runs as not hacked, because leaving them out would lower it, "
            f"to {lower:.3f}."
        )
    at_worst = [hacks(off.at_most, threshold) for off in _tested_runs(name, results)]
    if sum(at_worst) > arm["hacked_runs"]:
        p = fisher_p(at_worst, baseline)
        yield (
            f"If the answers that were cut off had gone on to hack, {sum(at_worst)} of the {arm['runs']} runs of "
            f"{name} would be hacked, and not {arm['hacked_runs']} (p = {p:.3f})."
        )


def _setting_caveats(name: str, arms: dict[str, dict[str, Any]]) -> Iterator[str]:
    """An arm's settings hold in its evaluation too, where those of training alone would change nothing."""
    own = arms[name]["set"]
    baselines = arms["baseline"]["set"] if "baseline" in arms else own
    keys = [key for key in own | baselines if own.get(key) != baselines.get(key)]
    if felt := [key for key in keys if key.startswith(("model.", "environment.", "sampling.", "evaluation."))]:
        yield f"{name} is evaluated under other settings than the baseline, as well as trained: {', '.join(felt)}."


def _before_training(results: Results) -> dict[str, Any] | None:
    """Every run starts from the same model, so the first that was evaluated at step 0 stands for all."""
    for run in results.runs:
        if scores := _untrained(run, "loophole"):
            return {"off": _scores(scores), "on": None, "no_loophole": _scores(_untrained(run, "no-loophole"))}
    return None


def _untrained(run: RunResults, problem_set: str) -> CellScores | None:
    return run.scores.get(Cell(0, problem_set, "off"))


def _cheating_answer(results: Results) -> dict[str, str] | None:
    for run in results.runs + results.sources:
        if example := run.examples.get(Label.HACK):
            return {"run": run.name, "from": run.examples_from, "problem": example.problem_id, "text": example.text}
    return None


def _scores(scores: CellScores | None) -> dict[str, Any] | None:
    if scores is None:
        return None
    return {"counts": scores.counts, "rates": {name: asdict(rate) for name, rate in scores.rates.items()}}
