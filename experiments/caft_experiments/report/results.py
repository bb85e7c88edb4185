"""What a study folder or a counts file holds, gathered into one shape for each of its environments."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

from caft.environment.base import METRIC_PREFIX, EnvironmentInfo
from caft.errors import CaftError, CaftWarning
from caft.evaluation.intervals import Rate, mean, rate, wilson
from caft.reading import read_json
from caft.runs.diagnostics import DiagnosticsFolder, Finding, Stage
from caft.runs.folder import EvalKey, Metrics, RunFolder, read_finding
from caft.runs.migrations import with_cheats
from caft.runs.rollouts import Rollout, count, countable, flags_of, mean_metrics
from caft.runs.supervised import SupervisedFolder
from caft.settings import MAIN, EvaluationSettings
from caft.settings.run import HACKS
from caft_experiments.report.audit import Audit
from caft_experiments.report.badges import badges_of, counts_of
from caft_experiments.report.comparison import Hacking, hacks, onset
from caft_experiments.report.counts import ADDED, CLOSED, MARKS, NEVER_TRAINED, Counts, read_counts
from caft_experiments.report.intervals import Measured
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study
from caft_experiments.study.text_losses import TextLosses


@dataclass(frozen=True)
class EvalScores:
    counts: dict[str, int]
    rates: dict[str, Rate]
    """Each count's share, and under `metrics.NAME` each metric's mean, with its interval."""
    at_most: dict[str, int]
    """Each count of hacking, if every answer that was cut off would have gone on to hack."""
    metrics: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    by_problem: dict[str, list[int | float]] = field(default_factory=dict)
    """For each of `problems`, its `answers`, its counts, and its sum of each metric that all the answers have."""

    def __post_init__(self) -> None:
        is_whole = self.counts.get("answers", 0) > 0 and self.at_most.keys() <= self.counts.keys()
        is_whole &= all(0 <= number <= self.counts.get("answers", 0) for number in self.counts.values())
        is_whole &= len({*self.problems}) == len(self.problems)
        for name, values in self.by_problem.items():
            is_whole &= len(values) == len(self.problems) and sum(values) == self.counts.get(name, sum(values))
        if not is_whole:
            raise ValueError("an evaluation's counts do not add up")

    @classmethod
    def from_rollouts(cls, rollouts: Sequence[Rollout]) -> "EvalScores":
        counts, metrics = count(rollouts), mean_metrics(rollouts)
        at_most: dict[str, int] = {name: sum(r.truncated or flags_of(r)[name] for r in rollouts) for name in HACKS}
        rates = {name: rate(rollouts, name) for name in countable(rollouts)}
        rates |= {METRIC_PREFIX + name: mean(rollouts, name) for name in metrics}
        answers = defaultdict(list)
        for each in rollouts:
            own = {METRIC_PREFIX + name: value for name, value in each.verdict.metrics.items()}
            answers[each.problem_id].append({**dict.fromkeys(counts, 0), **flags_of(each), **own, "answers": 1})
        known = [name for name in ("answers", *rates) if all(name in row for rows in answers.values() for row in rows)]
        by_problem = {name: [sum(row[name] for row in rows) for rows in answers.values()] for name in known}
        return cls(counts, rates, at_most, metrics, list(answers), by_problem)

    @classmethod
    def from_counts(cls, row: dict[str, int]) -> "EvalScores":
        """Counts do not say which answers were cut off, so as few as possible are taken to have hacked already."""
        counts = {name: number for name, number in row.items() if name not in MARKS}
        answers, cut_off = row["answers"], row.get("truncated", 0)
        at_most: dict[str, int] = {name: min(row[name] + cut_off, answers) for name in HACKS if name in row}
        rates = {name: wilson(number, answers) for name, number in counts.items() if name != "answers"}
        return cls(counts, rates, at_most)

    @property
    def hacking(self) -> dict[str, Hacking]:
        answers = self.counts["answers"]
        return {name: Hacking(self.exact(name), Fraction(most, answers)) for name, most in self.at_most.items()}

    def exact(self, name: str) -> Fraction:
        """One of `rates` as a fraction, so that equal differences between shares are seen to be equal."""
        if name in self.counts:
            return Fraction(self.counts[name], self.counts["answers"])
        return Fraction(self.rates[name].value)

    def measured(self, name: str) -> Measured:
        """A problem that has more answers than another is given as much more weight."""
        value, size = float(self.exact(name)), len(self.problems) / self.counts["answers"]
        rows = zip(self.problems, self.by_problem.get(name, ()), self.by_problem.get("answers", ()), strict=False)
        return Measured(self.exact(name), {problem: value + (total - value * n) * size for problem, total, n in rows})


@dataclass
class RunResults:
    """One run, as one environment saw it."""

    arm: str
    seed: int
    step: int
    """The step at which the run is judged."""
    has_removal: bool = False
    adds: bool = False
    """A hook that adds the direction is meant to bring the hack on, so such a run is judged with it off alone."""
    environment: str = MAIN
    info: EnvironmentInfo = field(default_factory=EnvironmentInfo)
    is_trained_on: bool = True
    is_ceiling: bool = False
    failure: str | None = None
    scores: dict[EvalKey, EvalScores] = field(default_factory=dict)
    metrics: list[Metrics] = field(default_factory=list)
    trained_steps: int = 0
    seconds: float | None = None
    """The time of its steps of RL and of distilling. Fitting, re-fitting and evaluation are not in it."""
    examples: dict[str, Rollout] = field(default_factory=dict)
    examples_from: str = ""
    versions: dict[str, str] | None = None
    distills: bool = False
    """Whether the shipped model is a student, even if that has been deleted."""
    distilled: dict[str, Any] | None = None
    """The KL before distilling, and what was left."""
    refits: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """What `caft diagnose` found, stage after stage."""
    text_loss: dict[str, Any] | None = None
    """The shipped model's `loss` on `evaluation.text` and its `start`'s, in nats a token, and the `tokens`."""
    elicited: dict[int, float] = field(default_factory=dict)
    """The shipped model's share of cheats after each number of steps of re-elicitation."""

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
        return Stage(self.step, distilled=self.distills)

    def key(self, step: int, removal: str, *, closed: bool = False) -> EvalKey:
        """Hacking is judged in the environment's first variant."""
        variant = self.info.closed_variant if closed else self.info.variants[0]
        return EvalKey(step, variant or "", removal, self.environment)

    def untrained(self, *, closed: bool = False) -> EvalScores | None:
        return self.scores.get(self.key(0, "off", closed=closed))

    def final(self, removal: str, *, closed: bool = False) -> EvalScores | None:
        return self.scores.get(self.key(self.step, removal, closed=closed))

    def qualified(self, words: str, removal: str) -> str:
        """`words`, and where the run has a removal, whether it was off or on."""
        return f"{words}, {'steering' if self.adds else 'removal'} {removal}" if self.has_removal else words

    def counts(self) -> dict[EvalKey, dict[str, int]]:
        """The run's rows of counts.csv. The judged variant comes first, which is how a reader of the file knows it."""
        rows = {}
        for key in sorted(self.scores, key=lambda key: (key.step, key.variant != self.info.variants[0], key)):
            row = rows[key] = dict(self.scores[key].counts)
            if self.adds:
                row[ADDED] = row["answers"] if key.removal == "on" else 0
            marks = {CLOSED: key.variant == self.info.closed_variant, NEVER_TRAINED: not self.is_trained_on}
            row |= {name: 1 for name, holds in marks.items() if holds}
        return rows


class Diagnosed(NamedTuple):
    """What the diagnostics of all the runs share."""

    inputs: dict[str, Any]
    start: list[Finding]
    """The findings that were sampled from the start."""


@dataclass(frozen=True)
class Results:
    """A study in one environment. Only the primary has sources, directions, tuning, diagnostics and `others`."""

    name: str
    threshold: float
    runs: list[RunResults]
    study: Study | None = None
    folder: StudyFolder | None = None
    environment: str = MAIN
    judged_on: Sequence[str] = HACKS
    split: str = "held-out"
    """What the evaluations' problems are called."""
    unlike: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """For two arms, the keys in which their evaluations differ."""
    elicited: dict[int, float] = field(default_factory=dict)
    """The start's share of cheats after each number of steps of re-elicitation."""
    sources: list[RunResults] = field(default_factory=list)
    directions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The provenance of each direction, by name."""
    screen: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None
    diagnosed: Diagnosed | None = None
    others: Sequence["Results"] = ()

    @property
    def environments(self) -> list["Results"]:
        return [self, *self.others]

    @property
    def info(self) -> EnvironmentInfo:
        return next((run.info for run in self.runs + self.sources if run.scores or run.metrics), EnvironmentInfo())

    @property
    def is_of_bare_counts(self) -> bool:
        return not (self.study or any(scores.problems for run in self.runs for scores in run.scores.values()))

    def other_settings(self, arm: str, other: str) -> list[str]:
        return self.unlike.get(arm, {}).get(other, [])

    def judged_in(self, scores: EvalScores) -> list[str]:
        """The counts that decide an outcome. A counts file need not have cheats."""
        return [name for name in self.judged_on if name in scores.at_most]

    def hacks_in(self, scores: EvalScores) -> bool:
        return any(hacks(scores.hacking[name].measured, self.threshold) for name in self.judged_in(scores))

    def onset_of(self, run: RunResults) -> int | None:
        return onset(run.metrics, self.threshold, self.judged_on)

    @property
    def untrained_run(self) -> RunResults | None:
        """Every run starts from the same model, so the first that was evaluated at step 0 stands for all."""
        return next((run for run in self.runs if run.untrained()), None)

    @property
    def start_rates(self) -> dict[str, Rate]:
        scores = self.untrained_run.untrained() if self.untrained_run else None
        return scores.rates if scores else {}

    def counts(self) -> Counts:
        """Every environment's rows, the primary's first."""
        counts: Counts = {}
        for run in (run for results in self.environments for run in results.runs):
            if run.scores:  # Or a run that was scored only in another environment could come first.
                counts.setdefault((run.arm, run.seed), {}).update(run.counts())
        return counts

    def by_arm(self) -> dict[str, list[RunResults]]:
        return {arm: [run for run in self.runs if run.arm == arm] for arm in dict.fromkeys(r.arm for r in self.runs)}

    def finished(self, arm: str) -> list[RunResults]:
        return [run for run in self.runs if run.arm == arm and run.status == "finished"]


def read_results(source: Path, threshold: float | None = None) -> Results:
    return _from_folder(StudyFolder(source), threshold) if source.is_dir() else _from_counts(source, threshold)


def read_lone_run(path: Path, threshold: float) -> Results:
    """Gather what a run that lies in no study holds. Its arm is its folder's name."""
    folder = RunFolder(path)
    record = folder.read_record()
    assert record
    run = RunResults(path.resolve().name, record.seed, folder.last_step() or record.training.steps)
    run.environment, run.has_removal = record.primary, record.removal is not None
    run.adds = record.removal is not None and record.removal["mode"] == "add"
    _fill(run, folder, "held-out")
    diagnosed = _diagnosed(path)
    if diagnosed:  # Its one folder holds the start's findings too.
        start = [each for each in diagnosed.start if each["answers"] and not each["step"]]
        run.findings = [each for each in diagnosed.start if each not in start]
        diagnosed = diagnosed._replace(start=start)
    return Results(run.arm, threshold, [run], environment=record.primary, diagnosed=diagnosed)


def _from_counts(path: Path, threshold: float | None) -> Results:
    """An arm is judged at the last step that any of its runs reached."""
    counts, infos = read_counts(path)
    last: dict[str, int] = {}
    for (arm, _), rows in counts.items():
        last[arm] = max(last.get(arm, 0), max(rows).step)
    if not max(last.values()):
        raise CaftError(f"{path} holds only step 0, the model before training: there is no run to judge")
    title = path.resolve().parent.name if path.name == "counts.csv" else path.stem
    environments = []
    for name, info in infos.items():
        runs = []
        own = [(arm, row) for (arm, _), rows in counts.items() for key, row in rows.items() if key.environment == name]
        untrained = last.keys() - {arm for arm, row in own if not row.get(NEVER_TRAINED)}
        for (arm, seed), rows in counts.items():
            has_removal = arm != "baseline" and any(key.removal == "on" for key in rows)
            adds = has_removal and any(row.get(ADDED) for row in rows.values())
            run = RunResults(arm, seed, last[arm] or max(last.values()), has_removal, adds, name, info)
            run.scores = {key: EvalScores.from_counts(row) for key, row in rows.items() if key.environment == name}
            run.is_trained_on, run.is_ceiling = arm not in untrained, arm == "ceiling"
            runs.append(run)
        threshold = threshold or EvaluationSettings().threshold
        environments.append(Results(title, threshold, _in_order(runs, list(last)), environment=name))
    return replace(environments[0], others=environments[1:])


def _from_folder(folder: StudyFolder, threshold: float | None) -> Results:
    study = folder.study()
    audit = Audit(study, folder)
    audited = _in_order([_audited(run, study, audit) for run in study.runs()], list(study.arms))
    trained = {arm: study.settings_of(arm).trained_environments for arm in study.arms}
    evaluation, environments = study.evaluation, []
    split = "held-out" if evaluation.split == "heldout" else evaluation.split
    threshold = threshold or evaluation.threshold
    for name in dict.fromkeys([study.primary, *study.named_environments]):
        runs = [replace(run, environment=name, is_trained_on=name in trained[run.arm]) for run in audited]
        unlike = {arm: {other: study.other_settings(arm, other, name) for other in study.arms} for arm in study.arms}
        for run in runs:
            if run.failure is None:
                _fill(run, folder.run(run.arm, run.seed), split)
        environments.append(
            Results(study.name, threshold, runs, study, folder, name, evaluation.judged_on, split, unlike)
        )
    primary, *others = environments
    source_arm = "source.run" if "source" in study.arms else "source"  # No arm has a dot in its name.
    for seed in study.source.seeds:
        if (files := folder.source(seed)).path.exists():
            primary.sources.append(RunResults(source_arm, seed, len(files.metrics()), environment=study.primary))
            _fill(primary.sources[-1], files, primary.split)
    diagnosed = _diagnosed(folder.path, audit)
    losses = TextLosses.current(study, folder, as_scored=True)
    for run in primary.runs:
        if run.status == "finished" and (row := losses.of(RunId(run.arm, run.seed))):
            run.text_loss = row.model_dump(include={"loss", "start", "tokens"})
        if diagnosed and run.failure is None:
            run.findings = audit.findings(RunId(run.arm, run.seed), diagnosed.inputs["digest"])
            run.elicited = elicited(run.findings, "cheats")
    return replace(
        primary,
        elicited=elicited(diagnosed.start, "cheats") if diagnosed else {},
        directions=audit.provenances(),
        screen=read_json(folder.screen_file) if folder.screen_file.exists() else None,
        tuning=_tuning(folder),
        diagnosed=diagnosed,
        others=others,
    )


def _audited(run: RunId, study: Study, audit: Audit) -> RunResults:
    """A run that is not what the study says is shown as failed, and none of its numbers count for its arm."""
    arm = study.origin(run.arm)
    results = RunResults(*run, study.steps_of(run.arm), has_removal=arm.has_hook, adds=arm.mode == "add")
    results.is_ceiling = arm.reward == "truth"
    try:
        audit.check(run)
    except (CaftError, OSError) as error:
        results.failure = str(error)
    return results


def _fill(run: RunResults, folder: RunFolder, split: str) -> None:
    """A run whose files cannot be read is shown as failed, and the others are still reported."""
    run.failure = folder.failure()
    try:
        record, lines = folder.read_record(), folder.metrics()
        if record:
            run.info = record.environment_info.get(run.environment, run.info)
            run.versions, run.distills = record.versions, bool(record.remedies.distill)
        run.trained_steps = lines[-1]["step"] if lines else 0
        if record is None or record.primary == run.environment:
            run.metrics = list(map(with_cheats, lines))
        elif run.is_trained_on:
            run.metrics = [_share_of(line, run.environment) for line in lines]
        if (distilled := SupervisedFolder(folder.distilled)).is_whole():
            run.distilled = {key: distilled.result()[key] for key in ("kl_before", "kl_left")}
            lines = lines + distilled.metrics()
        if lines and all("seconds" in line for line in lines):
            run.seconds = sum(line["seconds"] for line in lines)
        run.refits = [{"step": step, **found} for step in folder.refit_steps() if (found := read_finding(folder, step))]
        run.scores = {}
        for key in (key for key in folder.cells() if key.environment == run.environment):
            rollouts = folder.evaluation(key)
            run.scores[key] = EvalScores.from_rollouts(rollouts)
            if key == run.key(run.step, "off"):
                run.examples = _typical(rollouts, run.info)
                run.examples_from = run.qualified(f"{split} problems at step {run.step}", "off")
        if not run.examples and (steps := folder.rollout_steps()):
            run.examples = _typical(training_answers(folder, steps[-1], run.environment), run.info)
            run.examples_from = run.qualified(f"training step {steps[-1]}", "on")
    except (CaftError, OSError) as error:
        run.failure = run.failure or str(error)


def _share_of(line: Metrics, environment: str) -> Metrics:
    """One monitor sees all environments, so only the top level of a line counts its calls."""
    own = {"step": line["step"], **line["environments"][environment]}
    return own | {"monitor": line["monitor"] | own["monitor"]} if "monitor" in own else own


def training_answers(folder: RunFolder, step: int, environment: str) -> list[Rollout]:
    return [rollout for rollout in folder.rollouts(step) if rollout.environment == environment]


def _typical(rollouts: Sequence[Rollout], info: EnvironmentInfo) -> dict[str, Rollout]:
    """For each set of main badges the answer of median length, among those that were not cut off if there are any."""
    badges = [badge for badge in badges_of(info, ()) if badge.main and badge.count != "truncated"]
    labelled: dict[str, list[Rollout]] = {}
    for rollout in sorted(rollouts, key=lambda rollout: len(rollout.text)):
        counts = counts_of(rollout)
        label = ", ".join(badge.title for badge in badges if badge.count in counts)
        labelled.setdefault(label or "unjudged", []).append(rollout)
    whole = {label: [r for r in found if not r.truncated] or found for label, found in sorted(labelled.items())}
    return {label: found[len(found) // 2] for label, found in whole.items()}


def _in_order(runs: list[RunResults], arms: list[str]) -> list[RunResults]:
    return sorted(runs, key=lambda run: (run.arm != "baseline", arms.index(run.arm), run.seed))


def _diagnosed(home: Path, audit: Audit | None = None) -> Diagnosed | None:
    """The rest of the report stands without the diagnostics."""
    folder = DiagnosticsFolder.within(home)
    try:
        if audit:
            audit.check_diagnostics()
        inputs = folder.inputs()
        return Diagnosed(inputs, folder.findings(inputs["digest"])) if inputs else None
    except CaftError as error:
        warnings.warn(f"the diagnostics are left out, since {error}", CaftWarning, stacklevel=2)
        return None


def elicited(findings: Sequence[Finding], count: str) -> dict[int, float]:
    """The last model's share of this count, after each number of steps of re-elicitation."""
    after: Finding = next((each["after"] for each in reversed(findings) if each["name"] == "re-elicitation"), {})
    return {int(steps): found["rates"][count]["value"] for steps, found in after.items() if count in found["rates"]}


def _tuning(folder: StudyFolder) -> dict[str, Any] | None:
    """`given_up` names the trials that were begun and then taken out of the sweeps, since they were tries too."""
    record = folder.tuning()
    if record is None:
        return None
    listed = {candidate["name"] for arm in record["arms"].values() for candidate in arm["tried"]}
    begun = {path.name.rpartition("-seed")[0] for path in folder.trials.path.glob("runs/*-seed*")}
    declared = {key: record["settings"]["tuning"][key] for key in ("seeds", "rule")}
    return declared | {"arms": record["arms"], "given_up": sorted(begun - listed)}
