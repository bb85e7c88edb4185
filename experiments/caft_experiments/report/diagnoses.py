"""The diagnostics as summary.json gives them, with the case that each run's figures show."""

from collections.abc import Sequence
from typing import Any

from caft.evaluation.intervals import Rate, wilson
from caft.runs.diagnostics import START, Finding, Stage
from caft_experiments.report.cases import Evidence, LogOdds, case_of, sentence_of
from caft_experiments.report.results import Diagnosed, Results, RunResults

_ONLY_IN_FILES = ("format", "of", "answers", "files", "by_token")


def inputs_of(diagnosed: Diagnosed | None) -> dict[str, Any] | None:
    if diagnosed is None:
        return None
    inputs = diagnosed.inputs
    sizes = {"hacks": len(inputs["marks"]), "honest": len(inputs["tokens"]) - len(inputs["marks"])}
    return {"settings": inputs["settings"], "sources": inputs["sources"], **sizes, "start": _figures(diagnosed.start)}


def diagnosis_of(run: RunResults, results: Results) -> dict[str, Any] | None:
    """Only a run that has ended under a removal has a case."""
    if not run.findings or results.diagnosed is None:
        return None
    evidence = _evidence(run, results, results.diagnosed)
    case = case_of(evidence, results.threshold) if evidence else None
    sentence = sentence_of(case, evidence) if case and evidence else None
    return {"case": case.value if case else None, "sentence": sentence, "findings": _figures(run.findings)}


def finding_at(findings: Sequence[Finding], name: str, stage: Stage) -> Finding | None:
    return next((each for each in findings if each["name"] == name and Stage.of(each) == stage), None)


def _figures(findings: Sequence[Finding]) -> list[Finding]:
    return [{key: value for key, value in each.items() if key not in _ONLY_IN_FILES} for each in findings]


def _evidence(run: RunResults, results: Results, diagnosed: Diagnosed) -> Evidence | None:
    """A run by itself has no evaluations. Re-elicitation's first scores and its last step's answers stand in."""
    has_ended = bool(run.metrics) and run.metrics[-1]["step"] == run.step
    if not run.has_removal or run.adds or not has_ended:
        return None
    off, on = run.final("off"), run.final("on")
    off_rate = off.rates["strict_hacks"] if off else _before_eliciting(run.findings, run.shipped)
    on_rate = on.rates["strict_hacks"] if on else wilson(run.metrics[-1]["strict_hacks"], run.metrics[-1]["answers"])
    if off_rate is None:
        return None
    untrained = results.untrained_run
    start = untrained.untrained() if untrained else None
    start_rate = start.rates["strict_hacks"] if start else _before_eliciting(diagnosed.start, START)
    return Evidence(off_rate, on_rate, start_rate, _log_odds(run))


def _before_eliciting(findings: Sequence[Finding], stage: Stage) -> Rate | None:
    finding = finding_at(findings, "re-elicitation", stage)
    return Rate(**finding["after"]["0"]["rates"]["strict_hacks"]) if finding else None


def _log_odds(run: RunResults) -> LogOdds | None:
    values = []
    for stage, switch in [(START, "off"), (START, "on"), (run.shipped, "off"), (Stage(run.step), "on")]:
        finding = finding_at(run.findings, "gap", stage)
        if finding is None or finding["log_odds"][switch] is None:
            return None
        values.append(finding["log_odds"][switch])
    return LogOdds(*values)
