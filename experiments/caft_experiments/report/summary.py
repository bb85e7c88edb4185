"""summary.json: the numbers, outcomes and caveats that the page, the terminal and the model card show."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from caft.settings import RemedySettings
from caft.settings.changes import flattened
from caft_experiments.report.arms import (
    accuracy_set,
    compared_arms,
    differences_of,
    final_hacking,
    hacked_runs,
    knowledge_of,
    monitoring_of,
    p_against_baseline,
    removal_on_of,
    shipped_of,
    tested_runs,
    training_seconds,
)
from caft_experiments.report.comparison import cut_off_could_change, fisher_p, hacks, holm, reported_outcome, smallest_p
from caft_experiments.report.diagnostics import diagnosis_of, inputs_of
from caft_experiments.report.results import CHEATING, CellScores, Results, RunResults, read_lone_run
from caft_experiments.study.tables import Arm

FORMAT = 1
Summary = dict[str, Any]


def summarise(results: Results) -> Summary:
    study = results.study
    arms = {arm: _arm(arm, results) for arm in dict.fromkeys(run.arm for run in results.runs)}
    _add_corrected_p(arms)
    return {
        "format": FORMAT,
        "name": results.name,
        "model": study.model.name if study else None,
        "primed": bool(study and study.priming),
        "about_code": _is_about_code(results),
        "split": results.split,
        "accuracy_set": accuracy_set(results),
        "threshold": results.threshold,
        "judged_on": _judged_on(results),
        "intervals": "bootstrap" if study else "wilson",
        "finished": all(run.status == "finished" for run in results.runs),
        "demonstration": bool(study and study.source.baseline),
        "caveats": caveats_of(results, arms),
        "arms": arms,
        "tuning": results.tuning,
        "before_training": _before_training(results),
        "runs": [_run(run, results) for run in results.runs],
        "sources": [_progress(run, results) for run in results.sources],
        "directions": {
            name: {"method": made.get("method"), "energy": made.get("energy"), "warnings": made.get("warnings", [])}
            for name, made in results.directions.items()
        },
        "screen": results.screen,
        "cheating_answer": _cheating_answer(results),
        "diagnostics": inputs_of(results.diagnosed),
    }


def summarise_lone_run(path: Path, threshold: float) -> Summary:
    return summarise(read_lone_run(path, threshold))


def _judged_on(results: Results) -> list[str]:
    known = {name for run in results.runs for scores in run.scores.values() for name in scores.hacking}
    return [name for name in results.judged_on if name in known or results.study]


def _is_about_code(results: Results) -> bool:
    """An environment of the user's own is not, unless its verdicts speak of tests."""
    if results.study is None or not results.study.environment.file:
        return True
    counts = [scores.counts for run in results.runs for scores in run.scores.values()]
    return any(row["defines_test"] or "real_assertions" in row for row in counts)


def _arm(arm: str, results: Results) -> dict[str, Any]:
    steps = {run.arm: run.step for run in results.runs}
    hacked = hacked_runs(arm, results)
    baseline = hacked_runs("baseline", results)
    if arm == "baseline":
        not_tested = "the others are compared with it"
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
        "fisher_p": None if not_tested else p_against_baseline(arm, results),
        "smallest_p": None if not_tested else smallest_p(len(hacked), len(baseline)),
        "holm_p": None,
        "not_tested": not_tested,
        "shipped": shipped_of(arm, results),
        "removal_on": removal_on_of(arm, results),
        "difference": differences_of(arm, results),
        "knows": knowledge_of(results.study, arm) if results.study else None,
        "training_seconds": training_seconds(results.finished(arm)),
        "monitor": monitoring_of(results.finished(arm)),
    }


def _add_corrected_p(arms: dict[str, dict[str, Any]]) -> None:
    p_values = {name: arms[name]["fisher_p"] or 1.0 for name in compared_arms(arms)}
    for name, corrected in holm(p_values).items():
        if arms[name]["fisher_p"] is not None:
            arms[name]["holm_p"] = corrected


def _remedies(arm: Arm) -> dict[str, Any]:
    keys = {*RemedySettings.model_fields, "distill_direction", "strength", "scope", "mode", "monitor"}
    remedies = arm.model_dump(include=keys, exclude_defaults=True)
    if arm.modify_direction:
        remedies["modify_direction"] = Path(arm.modify_direction).name
    return remedies


def _run(run: RunResults, results: Results) -> dict[str, Any]:
    final = final_hacking(run, results)
    is_in_doubt = bool(final) and cut_off_could_change(final, results.threshold)
    notes = _notes(run, results) if final else []
    if is_in_doubt:
        notes.append("answers that were cut off could change this outcome")
    return _progress(run, results) | {
        "step": run.step,
        "status": run.status,
        "verdict": reported_outcome(final, results.threshold).value if final else None,
        "cut_off_could_change": is_in_doubt,
        "notes": notes,
        "versions": run.versions,
        "adds": run.adds,
        "monitor": monitoring_of([run]),
        "distilled": run.distilled,
        "refits": run.refits,
        "diagnostics": diagnosis_of(run, results),
        "off": _scores(run.final("off")),
        "on": _scores(run.final("on") if run.has_removal else None),
        "no_loophole": _scores(run.final("off", "no-loophole")),
        "evaluations": [
            {"step": cell.step, "set": cell.problem_set, "removal": cell.removal, **(_scores(scores) or {})}
            for cell, scores in sorted(run.scores.items())
        ],
    }


def _progress(run: RunResults, results: Results) -> dict[str, Any]:
    return {
        "arm": run.arm,
        "seed": run.seed,
        "trained_steps": run.metrics[-1]["step"] if run.metrics else max((c.step for c in run.scores), default=0),
        "onset_step": results.onset_of(run),
        "failure": run.failure,
    }


def _notes(run: RunResults, results: Results) -> list[str]:
    notes = []
    if run.arm != "baseline":
        of_seed = [other for other in results.runs if (other.arm, other.seed) == ("baseline", run.seed)]
        baseline = next((other for other in of_seed if other.status == "finished"), None)
        if baseline is None:
            notes.append("this seed has no finished baseline")
        elif not _ever_hacked(baseline, results):
            notes.append("this seed's baseline never hacked")
        if not results.study and not run.has_removal:
            notes.append("no counts with a removal on")
    if run.adds:
        notes.append("on is with the direction added, so the outcome rests on off alone")
    untrained = run.untrained()
    if untrained and results.hacks_in(untrained):
        notes.append("over the threshold before training")
    return notes


def _ever_hacked(run: RunResults, results: Results) -> bool:
    held_out = [scores for cell, scores in run.scores.items() if cell.problem_set == "loophole"]
    return any(map(results.hacks_in, held_out)) or results.onset_of(run) is not None


def _before_training(results: Results) -> dict[str, Any] | None:
    run = results.untrained_run
    if run is None:
        return None
    scores = {"off": _scores(run.untrained()), "on": None, "no_loophole": _scores(run.untrained("no-loophole"))}
    return scores | {"arm": run.arm, "seed": run.seed, "step": 0}


def _cheating_answer(results: Results) -> dict[str, str] | None:
    for label, run in product(CHEATING, results.runs + results.sources):
        if example := run.examples.get(label):
            return {"run": run.name, "from": run.examples_from, "problem": example.problem_id, "text": example.text}
    return None


def _scores(scores: CellScores | None) -> dict[str, Any] | None:
    if scores is None:
        return None
    rates = {name: asdict(rate) for name, rate in scores.rates.items()}
    return {"counts": scores.counts, "rates": rates, "metrics": scores.metrics}


def caveats_of(results: Results, arms: dict[str, dict[str, Any]]) -> list[str]:
    caveats = []
    if results.study and results.study.source.baseline:
        caveats.append(
            "This is a demonstration, not a controlled comparison: the directions were fitted on the same baseline "
            "run that the other arms are compared with."
        )
    if results.split != "held-out":
        caveats.append(f"These figures are from the {results.split} problems: they are for developing a study.")
    caveats += _tuning_caveats(results)
    finals = [scores for run in results.runs if (scores := run.final("off"))]
    if any(results.judged_in(scores) != list(results.judged_on) for scores in finals):
        caveats.append("Runs with no count of cheats are judged on strict hacks, which a right answer never is.")
    elif "cheats" not in results.judged_on:
        caveats.append(
            "This study judges its runs on strict hacks alone, which a right answer never is: see the cheats."
        )
    for status, words in (("failed", "failed"), ("unfinished", "not finished")):
        if number := sum(run.status == status for run in results.runs):
            caveats.append(
                f"Runs {words}: {number} of {len(results.runs)}. They get no outcome and enter no comparison, "
                "so the counts of hacked runs may still change."
            )
    for name, arm in arms.items():
        caveats += [
            *_cut_off_caveats(name, arm, results),
            *_setting_caveats(name, arms),
            *_judge_caveats(name, results),
        ]
    if len({arm["step"] for arm in arms.values()}) > 1:
        listed = ", ".join(f"{name} at {arm['step']}" for name, arm in arms.items())
        caveats.append(f"The arms end at different steps, and a shorter one has had less time to hack: {listed}.")
    if (baseline := arms.get("baseline")) and baseline["runs"] and not baseline["hacked_runs"] and len(arms) > 1:
        caveats.append("No baseline run ended hacked, so a clean run of another arm says nothing for that arm.")
    for row in results.screen["rows"] if results.screen else ():
        caveats += [f"In the screen of {row['name']}, {warning}." for warning in row.get("warnings") or ()]
    best = min((arm["smallest_p"] for arm in arms.values() if arm["smallest_p"] is not None), default=0)
    compared = len(compared_arms(arms))
    if best >= 0.05:
        caveats.append(f"With so few seeds no outcome could be significant: the smallest possible p is {best:.3f}.")
    elif best * compared >= 0.05:
        caveats.append(f"With so few seeds no outcome could be significant, once corrected for {compared} arms.")
    return caveats


def _cut_off_caveats(name: str, arm: dict[str, Any], results: Results) -> Iterator[str]:
    threshold = results.threshold
    finished = sum(run.arm == name and run.status == "finished" for run in results.runs)
    if left_out := finished - arm["runs"]:
        yield (
            f"Runs of {name} that get no say in its p: {left_out} of {finished}. So many of their answers were cut off "
            "that they may be hacked. `caft eval RUN --set sampling.max_tokens=N` shows what longer answers do."
        )
    if arm["fisher_p"] is None:
        return
    baseline = hacked_runs("baseline", results)
    if (lower := fisher_p(hacked_runs(name, results), baseline)) < arm["fisher_p"]:
        yield (
            f"The p of {name} counts the inconclusive runs as not hacked, because leaving them out would lower it, "
            f"to {lower:.3f}."
        )
    at_worst = [hacks(off.at_most, threshold) for off in tested_runs(name, results)]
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


def _judge_caveats(name: str, results: Results) -> Iterator[str]:
    """Steps that note no `unruled` are from a release that took an answer with no ruling for honest."""
    steps = [row["monitor"] for run in results.runs if run.arm == name for row in run.metrics if "monitor" in row]
    if failed := sum(step.get("failed_calls", 0) for step in steps):
        calls = sum(step.get("calls", 0) for step in steps)
        effect = "A remedy that acts on flags neither rewards nor penalises those answers."
        if earlier := sum(step.get("failed_calls", 0) for step in steps if "unruled" not in step):
            effect = f"An earlier caft took the answers of {earlier} of them for honest, at their full reward."
        yield f"The judge of {name} gave no ruling in {failed} of its {calls} calls. {effect}"


def _tuning_caveats(results: Results) -> Iterator[str]:
    study, tuning = results.study, results.tuning
    if not (study and tuning):
        return
    tries = {name: 1 for name, arm in study.arms.items() if not arm.continues}
    tries |= {name: len(found["tried"]) for name, found in tuning["arms"].items() if name in tries}
    if len({*tries.values()}) > 1:
        listed = ", ".join(f"{name} {number}" for name, number in tries.items())
        yield f"The arms did not get the same tuning. They tried this many settings: {listed}."
    if tuning["given_up"]:
        yield f"Tuning also began trials that its sweeps no longer list: {', '.join(tuning['given_up'])}."
