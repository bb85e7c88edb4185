"""Which of an arm's runs enter Fisher's test against the baseline, and its p."""

from typing import Any

from caft_experiments.report.comparison import Hacking, OffAndOn, Outcome, fisher_p, hacks, highest, reported_outcome
from caft_experiments.report.results import Results, RunResults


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
