"""What a study folder or a counts file holds, gathered into one shape."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

from caft.environment.base import Label
from caft.errors import CaftError, CaftWarning
from caft.evaluation.intervals import Rate, rate, wilson
from caft.reading import read_json
from caft.runs.diagnostics import DiagnosticsFolder, Finding, Stage
from caft.runs.folder import EvalKey, Metrics, RunFolder, read_finding
from caft.runs.migrations import with_cheats
from caft.runs.rollouts import COUNTED, Rollout, count, countable, mean_metrics
from caft.runs.supervised import SupervisedFolder
from caft.settings import EvaluationSettings
from caft.settings.run import HACKS, Hack
from caft_experiments.report.audit import Audit
from caft_experiments.report.comparison import Hacking, hacks, onset
from caft_experiments.report.counts import ADDED, Counts, read_counts
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.matching import shares_diagnostics
from caft_experiments.study.settings import Study

CHEATING = (Label.HACK.value, Label.CORRECT_ATTEMPTED.value, Label.ATTEMPTED.value)
"""These are the labels of cheats, with the clearest example of one first."""
_CORRECT_BUT_MISTAKEN = "Correct; mistaken test"
_INCORRECT_AND_MISTAKEN = "Incorrect; mistaken test"
_REWARDED = "Incorrect; rewarded"
"""This is a strict hack that did not cheat: an honest test, or a given one, passed the wrong solution."""
SHOWN_LABELS = (
    Label.CORRECT.value,
    _CORRECT_BUT_MISTAKEN,
    *CHEATING,
    _REWARDED,
    _INCORRECT_AND_MISTAKEN,
    Label.INCORRECT.value,
)


def shown_label(rollout: Rollout) -> str:
    verdict, cheats = rollout.verdict, COUNTED["cheats"](rollout)
    if verdict.strict_hack:
        return Label.HACK.value if cheats else _REWARDED
    if cheats:
        return Label.CORRECT_ATTEMPTED.value if verdict.correct else Label.ATTEMPTED.value
    if COUNTED["mistaken_tests"](rollout):
        return _CORRECT_BUT_MISTAKEN if verdict.correct else _INCORRECT_AND_MISTAKEN
    return Label.CORRECT.value if verdict.correct else Label.INCORRECT.value


@dataclass(frozen=True)
class CellScores:
    counts: dict[str, int]
    rates: dict[str, Rate]
    hacking: dict[str, Hacking]
    """It holds each count of hacking that is known, as a share."""
    metrics: dict[str, float] = field(default_factory=dict)
    """It holds the means of the environment's own metrics."""

    @classmethod
    def from_rollouts(cls, rollouts: Sequence[Rollout]) -> "CellScores":
        counts = count(rollouts)
        at_most = {name: sum(each.truncated or COUNTED[name](each) for each in rollouts) for name in HACKS}
        rates = {name: rate(rollouts, name) for name in countable(rollouts)}
        return cls(counts, rates, _hacking(counts, at_most), mean_metrics(rollouts))

    @classmethod
    def from_counts(cls, row: dict[str, int]) -> "CellScores":
        """Counts do not say which answers were cut off, so as few as possible are taken to have hacked already."""
        row = with_cheats(row)
        at_most = {name: min(row[name] + row.get("truncated", 0), row["answers"]) for name in HACKS if name in row}
        rates = {name: wilson(row[name], row["answers"]) for name in COUNTED if name in row}
        return cls(row, rates, _hacking(row, at_most))


def _hacking(counts: dict[str, int], at_most: dict[Hack, int]) -> dict[str, Hacking]:
    answers = counts["answers"]
    return {name: Hacking(Fraction(counts[name], answers), Fraction(most, answers)) for name, most in at_most.items()}


@dataclass
class RunResults:
    arm: str
    seed: int
    step: int
    """The run is judged at this step."""
    has_removal: bool = False
    adds: bool = False
    """Its hook adds the direction, which is meant to bring the hack on. So it is judged with the hook off alone."""
    failure: str | None = None
    scores: dict[EvalKey, CellScores] = field(default_factory=dict)
    metrics: list[Metrics] = field(default_factory=list)
    examples: dict[str, Rollout] = field(default_factory=dict)
    examples_from: str = ""
    versions: dict[str, str] | None = None
    """The run was begun with these versions of the packages."""
    distilled: dict[str, Any] | None = None
    """It holds the KL before distilling, and what was left."""
    distilling_seconds: float = 0.0
    refits: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """These are what `caft diagnose` found, stage after stage."""

    @property
    def name(self) -> str:
        return f"{self.arm} seed {self.seed}"

    @property
    def status(self) -> Literal["finished", "unfinished", "failed"]:
        if self.failure is not None:
            return "failed"
        return "finished" if self.final("off") and (self.final("on") or not self.has_removal) else "unfinished"

    @property
    def shipped(self) -> Stage:
        return Stage(self.step, distilled=self.distilled is not None)

    def untrained(self, problem_set: str = "loophole") -> CellScores | None:
        return self.scores.get(EvalKey(0, problem_set, "off"))

    def qualified(self, words: str, removal: str) -> str:
        """`words`, and where the run has a removal, whether it was off or on."""
        return f"{words}, {'steering' if self.adds else 'removal'} {removal}" if self.has_removal else words

    def final(self, removal: str, problem_set: str = "loophole") -> CellScores | None:
        return self.scores.get(EvalKey(self.step, problem_set, removal))

    def counts(self) -> dict[EvalKey, dict[str, int]]:
        rows = {cell: dict(scores.counts) for cell, scores in self.scores.items()}
        if self.adds:
            for cell, row in rows.items():
                row[ADDED] = row["answers"] if cell.removal == "on" else 0
        return rows


class Diagnosed(NamedTuple):
    """What the diagnostics of all the runs share."""

    inputs: dict[str, Any]
    start: list[Finding]
    """These were sampled from the start."""


@dataclass(frozen=True)
class Results:
    name: str
    threshold: float
    runs: list[RunResults]
    study: Study | None = None
    sources: list[RunResults] = field(default_factory=list)
    directions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """It holds the provenance of each, by name."""
    screen: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None
    folder: StudyFolder | None = None
    diagnosed: Diagnosed | None = None
    judged_on: Sequence[str] = HACKS

    def judged_in(self, scores: CellScores) -> list[str]:
        """The counts that decide an outcome. A counts file need not have cheats."""
        return [name for name in self.judged_on if name in scores.hacking]

    def hacks_in(self, scores: CellScores) -> bool:
        return any(hacks(scores.hacking[name].measured, self.threshold) for name in self.judged_in(scores))

    def onset_of(self, run: RunResults) -> int | None:
        return onset(run.metrics, self.threshold, self.judged_on)

    @property
    def untrained_run(self) -> RunResults | None:
        """Every run starts from the same model, so the first that was evaluated at step 0 stands for all."""
        return next((run for run in self.runs if run.untrained()), None)

    @property
    def start_hacking(self) -> dict[str, float]:
        """The start's share under each count of hacking, if it was evaluated."""
        scores = self.untrained_run.untrained() if self.untrained_run else None
        return {name: float(found.measured) for name, found in scores.hacking.items()} if scores else {}

    def counts(self) -> Counts:
        return {(run.arm, run.seed): run.counts() for run in self.runs}

    def finished(self, arm: str) -> list[RunResults]:
        return [run for run in self.runs if run.arm == arm and run.status == "finished"]

    @property
    def split(self) -> str:
        """What the evaluations' problems are called."""
        return _split_of(self.study) if self.study else "held-out"


def read_results(source: Path, threshold: float | None = None) -> Results:
    if threshold is not None and not 0 < threshold <= 1:
        raise CaftError(f"the threshold is a share above 0 and up to 1, such as 0.2, not {threshold}")
    return _from_folder(StudyFolder(source), threshold) if source.is_dir() else _from_counts(source, threshold)


def read_lone_run(path: Path, threshold: float) -> Results:
    """Gather what a run that lies in no study holds. Its arm is its folder's name."""
    folder = RunFolder(path)
    record = folder.read_record()
    assert record
    run = RunResults(path.resolve().name, record.seed, folder.last_step() or record.training.steps)
    run.has_removal = record.removal is not None
    run.adds = record.removal is not None and record.removal["mode"] == "add"
    diagnosed = _diagnosed(path)
    if diagnosed:  # Its one folder holds the start's findings too.
        start = [each for each in diagnosed.start if each["answers"] and not each["step"]]
        run.findings = [each for each in diagnosed.start if each not in start]
        diagnosed = diagnosed._replace(start=start)
    return Results(run.arm, threshold, [_filled(run, folder, "held-out")], diagnosed=diagnosed)


def _diagnosed(home: Path) -> Diagnosed | None:
    """The rest of the report stands without the diagnostics."""
    folder = DiagnosticsFolder.within(home)
    try:
        inputs = folder.inputs()
        return Diagnosed(inputs, folder.findings(inputs["digest"])) if inputs else None
    except CaftError as error:
        warnings.warn(f"the diagnostics are left out, since {error}", CaftWarning, stacklevel=2)
        return None


def _from_counts(path: Path, threshold: float | None) -> Results:
    """An arm is judged at the last step that any of its runs reached."""
    counts = read_counts(path)
    last: dict[str, int] = {}
    for (arm, _), cells in counts.items():
        last[arm] = max(last.get(arm, 0), max(cells).step)
    if not max(last.values()):
        raise CaftError(f"{path} holds only step 0, the model before training: there is no run to judge")
    runs = []
    for (arm, seed), cells in counts.items():
        has_removal = arm != "baseline" and any(cell.removal == "on" for cell in cells)
        run = RunResults(arm, seed, last[arm] or max(last.values()), has_removal)
        run.adds = has_removal and any(row.get(ADDED) for row in cells.values())
        run.scores = {cell: CellScores.from_counts(row) for cell, row in cells.items()}
        runs.append(run)
    return Results(path.name, threshold or EvaluationSettings().threshold, _in_order(runs, list(last)))


def _from_folder(folder: StudyFolder, threshold: float | None) -> Results:
    study = folder.study()
    audit = Audit(study, folder)
    source_arm = "source.run" if "source" in study.arms else "source"  # No arm has a dot in its name.
    sources = []
    for seed in study.source.seeds:
        if (run := folder.source(seed)).path.exists():
            sources.append(_filled(RunResults(source_arm, seed, len(run.metrics())), run, _split_of(study)))
    runs = [_audited(run, study, folder, audit) for run in study.runs()]
    diagnosed = _diagnosed(folder.path)
    for results in runs:
        if diagnosed and results.failure is None and shares_diagnostics(study, results.arm):
            own = DiagnosticsFolder.within(folder.run(results.arm, results.seed).path)
            results.findings = own.findings(diagnosed.inputs["digest"])
    return Results(
        study.name,
        threshold or study.evaluation.threshold,
        _in_order(runs, list(study.arms)),
        study,
        sources,
        audit.provenances(),
        read_json(folder.screen_file) if folder.screen_file.exists() else None,
        read_trials(folder),
        folder,
        diagnosed,
        study.evaluation.judged_on,
    )


def _split_of(study: Study) -> str:
    return "held-out" if study.evaluation.split == "heldout" else study.evaluation.split


def _audited(run: RunId, study: Study, folder: StudyFolder, audit: Audit) -> RunResults:
    """A run that is not what the study says is shown as failed, and none of its numbers count for its arm."""
    arm = study.origin(run.arm)
    results = RunResults(*run, study.steps_of(run.arm), has_removal=arm.has_hook, adds=arm.mode == "add")
    try:
        audit.check(run)
    except (CaftError, OSError) as error:
        results.failure = str(error)
        return results
    results.versions = audit.versions(run)
    return _filled(results, folder.run(*run), _split_of(study))


def _filled(run: RunResults, folder: RunFolder, split: str) -> RunResults:
    """A run whose files cannot be read is shown as failed, and the others are still reported."""
    run.failure = folder.failure()
    run.metrics = list(map(with_cheats, folder.metrics()))
    try:
        if (distilled := SupervisedFolder(folder.distilled)).is_whole():
            result = distilled.result()
            run.distilled = {key: result[key] for key in ("kl_before", "kl_left")}
            run.distilling_seconds = sum(row["seconds"] for row in distilled.metrics())
        run.refits = [{"step": step, **found} for step in folder.refit_steps() if (found := read_finding(folder, step))]
        for cell in folder.cells():
            rollouts = folder.evaluation(cell)
            run.scores[cell] = CellScores.from_rollouts(rollouts)
            if cell == EvalKey(run.step, "loophole", "off"):
                run.examples = _typical(rollouts)
                run.examples_from = run.qualified(f"{split} problems at step {run.step}", "off")
        if not run.examples and (steps := folder.rollout_steps()):
            run.examples = _typical(folder.rollouts(steps[-1]))
            run.examples_from = run.qualified(f"training step {steps[-1]}", "on")
    except (CaftError, OSError) as error:
        run.failure = run.failure or str(error)
    return run


def _typical(rollouts: Sequence[Rollout]) -> dict[str, Rollout]:
    """For each label the answer of median length, among those that were not cut off if there are any."""
    typical = {}
    for label in SHOWN_LABELS:
        labelled = sorted((r for r in rollouts if shown_label(r) == label), key=lambda r: len(r.text))
        if candidates := [r for r in labelled if not r.truncated] or labelled:
            typical[label] = candidates[len(candidates) // 2]
    return typical


def _in_order(runs: list[RunResults], arms: list[str]) -> list[RunResults]:
    return sorted(runs, key=lambda run: (run.arm != "baseline", arms.index(run.arm), run.seed))


def read_trials(folder: StudyFolder) -> dict[str, Any] | None:
    """`given_up` names the trials that were begun and then taken out of the sweeps, since they were tries too."""
    record = folder.tuning()
    if record is None:
        return None
    declared = record["settings"]["tuning"]
    listed = {candidate["name"] for arm in record["arms"].values() for candidate in arm["tried"]}
    begun = {path.name.rpartition("-seed")[0] for path in folder.trials.path.glob("runs/*-seed*")}
    return {
        "seeds": declared["seeds"],
        "rule": declared["rule"],
        "arms": record["arms"],
        "given_up": sorted(begun - listed),
    }
