"""What tuning has chosen in a study's folder, and choosing by the declared rule."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from caft.environment.base import EnvironmentInfo
from caft.errors import CaftError
from caft.runs.folder import EvalKey, RunFolder
from caft.runs.matching import Mismatch, require_same
from caft.runs.rollouts import measures
from caft.schema import unknown_key
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study, tuned_arms
from caft_experiments.study.sweeps import Candidate, candidates_of

Findings = dict[str, dict[str, Any]]
"""For each arm, what it `tried` and the place of the one that was `chosen`, as tuning.json has them."""


def check_rule(study: Study, info: EnvironmentInfo) -> None:
    assert study.tuning
    if (known := info.measures) is not None:
        for name in study.tuning.rule:
            if name not in known:
                raise CaftError(f"tuning.rule: {unknown_key(name, known)}")


def check_keeps_tuning(study: Study, folder: StudyFolder) -> None:
    """Otherwise the report would tell of choices that the runs never used."""
    if study.tuning is None and folder.tuning_file.exists():
        raise Mismatch(f"{folder.path} holds a tuned study: put [tuning] back, or give another --out")


def settled(study: Study, folder: StudyFolder) -> Findings:
    """The findings of the arms that have begun on the real seeds. Whatever could change their choices is refused."""
    real = folder.stored_study()
    begun = {run.arm for run in real.runs() if folder.run(*run).has_begun()} if real else set()
    stored = folder.tuning()
    findings: Findings = {arm: found for arm, found in stored["arms"].items() if arm in begun} if stored else {}
    if untuned := [arm for arm in tuned_arms(study) if arm in begun and arm not in findings]:
        raise Mismatch(f"arms.{untuned[0]} has begun in {folder.path} without tuning: give another --out")
    if findings:
        tried = {arm: found["tried"] for arm, found in findings.items()}
        was = _identity(folder.declared_study(), tried)
        kept = [arm for arm in findings if arm in study.arms]
        declared = {arm: [_entry(candidate) for candidate in candidates_of(study, arm)] for arm in kept}
        require_same(was, _identity(study, tried | declared), f"{folder.path} was tuned with")
    return findings


def _identity(study: Study, tried: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    assert study.tuning
    arms = {arm: {each["name"]: _wherever_it_lies(each["values"]) for each in own} for arm, own in tried.items()}
    order = {arm: list(own) for arm, own in arms.items()}
    return {
        "tuning": study.tuning.model_dump(mode="json", exclude={"sweep"}),
        "arms": arms,
        "order of the candidates": order,
    }


def _wherever_it_lies(values: dict[str, Any]) -> dict[str, Any]:
    """A swept file counts by its name, since its project may move. The chosen one's runs have recorded its hash."""
    plain = json.loads(json.dumps(values))
    return {key: Path(v).name if isinstance(v, str) and Path(v).is_absolute() else v for key, v in plain.items()}


def _entry(candidate: Candidate) -> dict[str, Any]:
    return {"name": candidate.name, "values": candidate.values}


def choices_in(study: Study, findings: Findings) -> dict[str, Candidate]:
    return {arm: candidates_of(study, arm)[found["chosen"]] for arm, found in findings.items() if arm in study.arms}


def choose(study: Study, arm: str, trials: Study, folder: StudyFolder) -> dict[str, Any]:
    """Score the arm's candidates on their finished `trials`, which lie in `folder`. Of equal scores the first wins."""
    assert study.tuning
    tried: list[dict[str, Any]] = []
    for candidate in candidates_of(study, arm):
        step, rule = trials.steps_of(candidate.name), study.tuning.rule
        by_seed = [
            _measures(folder.run(candidate.name, seed), step, study.primary, rule) for seed in study.tuning.seeds
        ]
        in_all = [name for name in by_seed[0] if all(name in found for found in by_seed)]
        shares = {name: fmean(found[name] for found in by_seed) for name in in_all}
        if unknown := [name for name in study.tuning.rule if name not in shares]:
            raise CaftError(f"tuning.rule: {unknown_key(unknown[0], shares)}")
        score = round(sum(weight * shares[name] for name, weight in study.tuning.rule.items()), 12)
        tried.append(_entry(candidate) | {"shares": shares, "score": score})
    scores = [entry["score"] for entry in tried]
    return {"tried": tried, "chosen": scores.index(max(scores))}


def _measures(run: RunFolder, step: int, primary: str, rule: Iterable[str]) -> dict[str, float]:
    record = run.read_record()
    assert record
    key = EvalKey(step, record.environment_info[primary].variants[0], "off", primary)
    return measures(run.evaluation(key), rule, metrics_first=not run.rules().counts_first)
