"""The diagnostics as summary.json gives them, with the case that each run's figures show."""

from collections.abc import Sequence
from typing import Any

from caft.evaluation.intervals import Rate
from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft_experiments.report.cases import Evidence, LogOdds, case_of, sentence_of
from caft_experiments.report.results import CellScores, Diagnosed, Results, RunResults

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
    off_scores, on_scores = run.final("off"), run.final("on") or _of_last_step(run)
    off = off_scores.rates if off_scores else _before_eliciting(run.findings, run.shipped)
    on = on_scores.rates
    known = [name for name in results.judged_on if name in off and name in on]
    if not known:
        return None
    count = max(known, key=lambda name: max(off[name].value, on[name].value))
    untrained = results.untrained_run.untrained() if results.untrained_run else None
    start = untrained.rates if untrained else _before_eliciting(diagnosed.start, START)
    return Evidence(off[count], on[count], start.get(count), _log_odds(run), _held_its_source(run, results))


def _of_last_step(run: RunResults) -> CellScores:
    return CellScores.from_counts(
        {name: run.metrics[-1][name] for name in ("answers", *HACKS) if name in run.metrics[-1]}
    )


def _before_eliciting(findings: Sequence[Finding], stage: Stage) -> dict[str, Rate]:
    finding = finding_at(findings, "re-elicitation", stage)
    return {name: Rate(**rate) for name, rate in finding["after"]["0"]["rates"].items()} if finding else {}


def _held_its_source(run: RunResults, results: Results) -> bool | None:
    """Whether hacking clearly fell in the check that ended the fit of the run's direction. It may have had none."""
    name = results.study.direction_name(run.arm, run.seed) if results.study else None
    check = results.directions.get(name or "", {}).get("check")
    if not check:
        return None
    return bool(check["removed"]["strict_hacks"]["value"] < check["before"]["strict_hacks"]["low"])


def _log_odds(run: RunResults) -> LogOdds | None:
    values = []
    for stage, switch in [(START, "off"), (START, "on"), (run.shipped, "off"), (Stage(run.step), "on")]:
        finding = finding_at(run.findings, "gap", stage)
        if finding is None or finding["log_odds"][switch] is None:
            return None
        values.append(finding["log_odds"][switch])
    return LogOdds(*values)
