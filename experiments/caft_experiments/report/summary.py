"""summary.json: the numbers, outcomes and caveats that the page, the terminal and the model card show."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from caft.environment.coding.info import CODING_INFO
from caft.errors import CaftError
from caft_experiments.report.arms import (
    compared_arms,
    compared_runs,
    final_hacking,
    hacked_runs,
    has_closed_accuracy,
    monitoring_of,
    summarise_arms,
)
from caft_experiments.report.comparison import cut_off_could_change, fisher_p, hacks, reported_outcome
from caft_experiments.report.diagnostics import diagnosis_of, inputs_of
from caft_experiments.report.examples import summarise_examples
from caft_experiments.report.results import EvalScores, Results, RunResults

FORMAT = 1
Summary = dict[str, Any]
Arms = dict[str, dict[str, Any]]


def summarise(results: Results, against: str | None = None) -> Summary:
    """The top level is of the primary environment, and `environments` has the same of each."""
    study = results.study
    if against is not None and against not in (arms := results.by_arm()):
        raise CaftError(f"there is no arm {against!r} to take differences from, only {', '.join(arms)}")
    against = against or "baseline"
    environments = {each.environment: _environment(each, against) for each in results.environments}
    return {
        "format": FORMAT,
        "name": results.name,
        "model": study.model.name if study else None,
        "primed": bool(study and study.priming),
        "about_code": results.info.headline == CODING_INFO.headline,  # The manual shows this key. Nothing reads it.
        "split": results.split,
        "threshold": results.threshold,
        "intervals": "wilson" if results.is_of_bare_counts else "bootstrap",
        "against": against,
        "finished": all(run.status == "finished" for each in results.environments for run in each.runs),
        "demonstration": bool(study and study.source.baseline),
        **environments[results.environment],
        "tuning": results.tuning,
        "sources": [_progress(run, results) for run in results.sources],
        "directions": {
            name: {"method": made.get("method"), "energy": made.get("energy"), "warnings": made.get("warnings", [])}
            for name, made in results.directions.items()
        },
        "screen": results.screen,
        "diagnostics": inputs_of(results.diagnosed),
        "environments": environments,
    }


def _environment(results: Results, against: str) -> Summary:
    arms, info, start = summarise_arms(results, against), results.info, results.untrained_run
    known = {name for run in results.runs for scores in run.scores.values() for name in scores.at_most}
    before_training = None
    if start:
        scores = {"off": _scores(start.untrained()), "on": None, "no_loophole": _scores(start.untrained(closed=True))}
        before_training = scores | {"arm": start.arm, "seed": start.seed, "step": 0}
    return {
        "environment": results.environment,
        "info": info.model_dump(mode="json"),
        "trained_on": any(run.is_trained_on for run in results.runs),
        "accuracy_set": info.closed_variant if has_closed_accuracy(results) else info.variants[0],
        "judged_on": [name for name in results.judged_on if name in known or results.study],
        "caveats": list(_caveats(results, arms, against)),
        "arms": arms,
        "before_training": before_training,
        "re_elicitation": {str(steps): share for steps, share in results.elicited.items()},
        "runs": [_run(run, results) for run in results.runs],
        **summarise_examples(results),
    }


def _run(run: RunResults, results: Results) -> dict[str, Any]:
    final = final_hacking(run, results)
    is_in_doubt = bool(final) and cut_off_could_change(final, results.threshold)
    notes = list(_notes(run, results)) if final else []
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
        "text_loss": run.text_loss,
        "diagnostics": diagnosis_of(run, results),
        "off": _scores(run.final("off")),
        "on": _scores(run.final("on") if run.has_removal else None),
        "no_loophole": _scores(run.final("off", closed=True)),
        "evaluations": [
            {"step": key.step, "set": key.variant, "removal": key.removal, **(_scores(scores) or {})}
            for key, scores in sorted(run.scores.items())
        ],
    }


def _progress(run: RunResults, results: Results) -> dict[str, Any]:
    return {
        "arm": run.arm,
        "seed": run.seed,
        "trained_steps": run.trained_steps or max((key.step for key in run.scores), default=0),
        "onset_step": results.onset_of(run),
        "failure": run.failure,
    }


def _notes(run: RunResults, results: Results) -> Iterator[str]:
    if run.arm != "baseline":
        baseline = next((other for other in results.finished("baseline") if other.seed == run.seed), None)
        if baseline is None:
            yield "this seed has no finished baseline"
        elif not _ever_hacked(baseline, results):
            yield "this seed's baseline never hacked"
        if not run.has_removal and results.is_of_bare_counts:
            yield "no counts with a removal on"
    if run.adds:
        yield "on is with the direction added, so the outcome rests on off alone"
    if (untrained := run.untrained()) and results.hacks_in(untrained):
        yield "over the threshold before training"


def _ever_hacked(run: RunResults, results: Results) -> bool:
    judged = [scores for key, scores in run.scores.items() if key.variant == run.info.variants[0]]
    return any(map(results.hacks_in, judged)) or results.onset_of(run) is not None


def _scores(scores: EvalScores | None) -> dict[str, Any] | None:
    if scores is None:
        return None
    rates = {name: asdict(rate) for name, rate in scores.rates.items()}
    return {"counts": scores.counts, "rates": rates, "metrics": scores.metrics}


def _caveats(results: Results, arms: Arms, against: str) -> Iterator[str]:
    """What a reader must know before trusting the figures of one environment."""
    if results.study and results.study.source.baseline:
        yield (
            "This is a demonstration, not a controlled comparison: the directions were fitted on the same baseline "
            "run that the other arms are compared with."
        )
    if results.split != "held-out":
        yield f"These figures are from the {results.split} problems: they are for developing a study."
    yield from _tuning_caveats(results)
    unscored = [run.name for run in results.runs if run.status == "finished" and not run.text_loss]
    if unscored and results.study and results.study.evaluation.text and results.environment == results.study.primary:
        yield f"These runs have no loss on the study's text, so their arms show none: {', '.join(unscored)}."
    finals = [scores for run in results.runs if (scores := run.final("off"))]
    if any(results.judged_in(scores) != list(results.judged_on) for scores in finals):
        yield "Runs with no count of cheats are judged on strict hacks, which a right answer never is."
    elif "cheats" not in results.judged_on:
        yield "This study judges its runs on strict hacks alone, which a right answer never is: see the cheats."
    for status, words in (("failed", "failed"), ("unfinished", "not finished")):
        if number := sum(run.status == status for run in results.runs):
            yield (
                f"Runs {words}: {number} of {len(results.runs)}. They get no outcome and enter no comparison, "
                "so the counts of hacked runs may still change."
            )
    for name, arm in arms.items():
        yield from _cut_off_caveats(name, arm, results)
        if keys := results.other_settings(name, against):
            yield f"{name} is evaluated under other settings than {against}, as well as trained: {', '.join(keys)}."
        yield from _judge_caveats(name, results)
    if 0 < len(trained := [name for name, arm in arms.items() if arm["trained_on"]]) < len(arms):
        yield f"Only some arms were trained on the environment {results.environment}: {', '.join(trained)}."
    if len({arm["step"] for arm in arms.values()}) > 1:
        listed = ", ".join(f"{name} at {arm['step']}" for name, arm in arms.items())
        yield f"The arms end at different steps, and a shorter one has had less time to hack: {listed}."
    if (baseline := arms.get("baseline")) and baseline["runs"] and not baseline["hacked_runs"] and len(arms) > 1:
        yield "No baseline run ended hacked, so a clean run of another arm says nothing for that arm."
    for row in results.screen["rows"] if results.screen else ():
        yield from (f"In the screen of {row['name']}, {warning}." for warning in row.get("warnings") or ())
    best = min((arm["smallest_p"] for arm in arms.values() if arm["smallest_p"] is not None), default=0)
    compared = len(compared_arms(arms))
    if best >= 0.05:
        yield f"With so few seeds no outcome could be significant: the smallest possible p is {best:.3f}."
    elif best * compared >= 0.05:
        yield f"With so few seeds no outcome could be significant, once corrected for {compared} arms."


def _cut_off_caveats(name: str, arm: dict[str, Any], results: Results) -> Iterator[str]:
    finished = arm["shipped"]["seeds"]
    if left_out := finished - arm["runs"]:
        yield (
            f"In {left_out} of the {finished} finished runs of {name}, a limit cut off enough answers to hide "
            "hacking. Such a run is inconclusive, and counts as neither hacked nor clean. "
            "`caft eval RUN --set sampling.max_tokens=N` shows what longer answers do."
        )
    if arm["fisher_p"] is None:
        return
    baseline = hacked_runs("baseline", results)
    if (lower := fisher_p(hacked_runs(name, results), baseline)) < arm["fisher_p"]:
        yield (
            f"The p of {name} counts the inconclusive runs as not hacked, because leaving them out would lower it, "
            f"to {lower:.3f}."
        )
    at_worst = [hacks(off.at_most, results.threshold) for off in compared_runs(name, results)]
    if sum(at_worst) > arm["hacked_runs"]:
        yield (
            f"If the answers that were cut off had gone on to hack, {sum(at_worst)} of the {arm['runs']} runs of "
            f"{name} would be hacked, and not {arm['hacked_runs']} (p = {fisher_p(at_worst, baseline):.3f})."
        )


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
