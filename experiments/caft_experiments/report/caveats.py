"""What a reader must know before trusting a study's figures. `arms` is that part of the summary."""

from collections.abc import Iterator
from typing import Any

from caft_experiments.report.comparison import fisher_p, hacks
from caft_experiments.report.results import Results
from caft_experiments.report.significance import compared_arms, hacked_runs, tested_runs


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
