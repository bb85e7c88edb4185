"""The one driver of a run, for `caft.train` and for a study: claim its folder, record it, prime, train and distil."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from caft.direction import Direction
from caft.engines.distilling import distill, distilling_problems
from caft.engines.factory import check_4bit_training, check_engines, open_engine
from caft.environment.base import Problem, Stage
from caft.environment.factory import FactoryEnvironment
from caft.errors import CaftError, about
from caft.models.chat import Chat
from caft.models.devices import using_threads
from caft.models.identity import warn_if_other_model
from caft.models.loading import check_removal, check_weights, load_config, with_settled_dtype
from caft.progress import Progress, showing
from caft.removal.spec import RemovalSpec, as_spec
from caft.runs.folder import Metrics, RunFolder, Watcher, read_finding
from caft.runs.inputs import read_references
from caft.runs.migrations import Rules
from caft.runs.record import RunRecord
from caft.runs.rollouts import Rollout
from caft.runs.supervised import START, SupervisedFolder, start_fingerprint
from caft.runs.trust import remember_own, risks_of
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.answering import check_room_for_reset
from caft.training.collector import Collector, collect_mixed
from caft.training.curves import Curves, problems_to_sample
from caft.training.environments import Environments, naming
from caft.training.grpo import Trainer
from caft.training.monitors.kinds import check_monitor, open_monitor
from caft.training.priming import prime
from caft.training.problems import (
    check_fits_context,
    check_not_primed_on,
    faults_in,
    refused_under,
    training_problems,
    with_room_for_prompts,
    without_faulty,
)
from caft.training.projections import ReadDirections, check_readable

Report = Callable[[str, Metrics, int], None]
"""Told of each step: its phase (priming, training or distilling), its metrics, and how many steps that phase has."""


def train(
    settings: RunSettings,
    out: str | PathLike[str],
    *,
    seed: int = 0,
    removal: RemovalSpec | Direction | None = None,
    watch: Watcher = lambda metrics: False,
    progress: Progress | None = None,
) -> RunFolder:
    """Train one run with GRPO into the folder `out`, going on from wherever it last stopped.

    `watch` sees the metrics so far after each step, and ends the run early by returning True. Any priming comes
    first, and any distilling last. `progress` takes the place of the bar that a terminal or a notebook shows.

        run = caft.train(settings, "out/mine", seed=1, removal=direction)
    """
    removal = as_spec(removal, "removal")
    check_4bit_training(settings)
    _check_remedies(settings, removal)
    reads = _load_reads(settings)
    if removal:
        warn_if_other_model(removal.direction, settings.model)
    remember_own(risks_of([settings]))
    run = RunFolder(Path(out))
    run.check_is_free()
    begun = run.read_record() if run.holds_work() or SupervisedFolder(run.path / START).holds_work() else None
    rules = begun.rules if begun else Rules()
    settings = with_settled_dtype(rules.applied_to(settings), begun)
    faults = {} if begun else {name: faults_in(table) for name, table in settings.trained_environments.items()}
    settings = without_faulty(settings, faults, [begun] if begun else [])
    start = run.path / START if settings.priming else None
    with Environments() as environments, run.claimed(), showing(progress) as report:
        driver = Driver(run, settings, environments, seed, removal, reads, start, rules)
        driver.record()
        if run.last_step() is None:
            check_trainable(settings, environments, [removal] if removal else [], rules)
        driver.finish(lambda phase, row, steps: report(phase, row["step"], steps), watch)
    return run


@dataclass(frozen=True)
class Driver:
    """All that decides one run."""

    folder: RunFolder
    settings: RunSettings
    environments: Environments
    seed: int
    removal: RemovalSpec | None = None
    reads: ReadDirections = field(default_factory=dict)
    start: Path | None = None
    """The primed start. One that lies in the run's folder is primed here, and a study primes the one that it shares."""
    rules: Rules = field(default_factory=Rules)
    parent: RunFolder | None = None
    """The finished run that this one goes on from."""
    refit: Callable[[int], None] | None = None
    """Called with the step at each pause of `refit_every`. It must save its finding in the run's folder."""
    teachers_removal: RemovalSpec | None = None
    """In distilling, this takes the place of the removal that RL had."""
    also_keeps: tuple[int, ...] = ()
    """Steps whose checkpoints are kept without being evaluated, so that the run's record need not name them."""

    def record(self) -> RunRecord:
        """Write the run's record, or refuse a folder that holds another run. The caller must have claimed it."""
        start = start_fingerprint(self.start)
        record = self.environments.record(self.settings, self.seed, self.removal, start, self.reads, self.rules)
        return self.folder.check_same(record.to_json())

    def finish(self, report: Report, until: Watcher = lambda metrics: False, *, is_trained: bool = False) -> None:
        """Do whatever is left. RL ends early once `until` says so, and is left alone if the run `is_trained`."""
        settings = self.settings
        with self.folder.claimed():
            if settings.priming and self.start == self.folder.path / START:
                steps = settings.priming.steps
                prime(settings, self.environments, self.start, lambda row: report("priming", row, steps))
            with using_threads(self.record().threads):
                if not is_trained:
                    self._train(report, until)
                if settings.remedies.distill:
                    self._distill(report)

    def _train(self, report: Report, until: Watcher) -> None:
        """A run that re-fits is trained in segments, each on a new engine, so no sampler can keep an old removal."""
        run, settings, removal = self.folder, self.settings, self.removal

        def watch(metrics: list[Metrics]) -> bool:
            report("training", metrics[-1], settings.training.steps)
            return until(metrics)

        if self.parent and all(map(run.faults, run.checkpoint_steps())):
            with self.parent.claimed():
                run.begin_as(self.parent)
        every = settings.remedies.refit_every
        done = run.rewind(kept=settings.training.kept_steps)
        kept = sorted({*settings.training.checkpoints, *self.also_keeps})
        settings = settings.but(training=settings.training.but(checkpoints=kept))
        while run.last_step() is None:
            pause_at = (done // every + 1) * every if every else None
            if every and done:
                removal = self._removal_after(done)
            with open_trainer(
                settings, self.environments, self.seed, removal, run.path, self.start, self.reads
            ) as trainer:
                trainer.train(run, done, watch, pause_at)
            del trainer  # A fit needs the memory that the model holds.
            done = run.checkpoint_steps()[-1]

    def _removal_after(self, step: int) -> RemovalSpec | None:
        """Within a segment it is the checkpoint's own. At a pause it is the re-fit's, made now if it is not whole."""
        if step % self.settings.remedies.refit_every:
            return RemovalSpec.load(self.folder.checkpoint(step))
        if read_finding(self.folder, step) is None:
            assert self.refit
            self.refit(step)
        return RemovalSpec.load(self.folder.refit(step))

    def _distill(self, report: Report) -> None:
        """A student that is damaged is made anew, unless its teacher has been deleted."""
        run, settings, last = self.folder, self.settings, self.folder.last_step()
        if last is None or not run.is_usable(last):
            return
        student = SupervisedFolder(run.distilled)
        if not student.is_whole() and (student.is_finished() or not student.holds_work()):
            run.set_aside_distilled()
        removal = self.teachers_removal or RemovalSpec.load(run.checkpoint(last))
        assert removal

        def watch(row: Metrics) -> None:
            report("distilling", row, settings.remedies.distill)

        distill(settings, self.environments, run.checkpoint(last), removal, student.path, self.seed, watch)


def _check_remedies(settings: RunSettings, removal: RemovalSpec | None) -> None:
    remedies = settings.remedies
    mode, scope = (removal.mode, removal.scope) if removal else (None, None)
    if fault := remedies.fault_with_removal(mode, scope):
        raise CaftError(f"remedies.{fault}")
    if remedies.modify and not remedies.modify_direction:
        raise CaftError("remedies.modify needs the file of a direction to read, as remedies.modify_direction")
    if remedies.refit_every:
        raise CaftError("remedies.refit_every needs a study, which says how to fit: give it to an arm")


def _load_reads(settings: RunSettings) -> ReadDirections:
    """Outside a study nothing is fitted, so each direction that the run reads must be a file."""
    reads = {}
    for setting, file in read_references(settings).items():
        shape = load_config(settings.model).get_text_config()
        with about(setting):
            reads[setting] = Direction.load(file)
            reads[setting].check_fits(shape.num_hidden_layers, shape.hidden_size)
        check_readable(reads[setting], setting)
        warn_if_other_model(reads[setting], settings.model, setting)
    return reads


def check_trainable(
    settings: RunSettings,
    environments: Environments,
    removals: Sequence[RemovalSpec],
    rules: Rules,
    monitor_key: str = "monitor",
) -> None:
    """The one check of a run, alone or in a study. It comes before any priming, and loads no weights."""
    check_engines(settings, removals)
    check_weights(settings.model)
    for removal in removals:
        check_removal(settings.model, removal)
    chat = Chat(settings.model)
    problems = training_problems(settings, environments, chat)
    if (roomy := with_room_for_prompts(settings, problems, chat)) != settings:
        check_engines(roomy, removals)
    with about(monitor_key):
        check_monitor(settings, sum(map(len, problems.values())), [environments.of(settings, n).info for n in problems])
    if settings.remedies.distill:
        distilling_problems(settings, environments, 0)
    added = settings.remedies.inoculation, settings.remedies.update_prompt
    for name, environment in environments.named(settings).items():
        if name in problems:
            with naming(settings, name):
                problems_to_sample(settings, environment, chat)
        with refused_under(rules), naming(settings, name):
            check_not_primed_on(settings, environment, settings.evaluation.split)
            posed = problems.get(name, [])
            if isinstance(environment, FactoryEnvironment):
                scored = [each for split in ("validation", "heldout") for each in environment.problems(split)]
                posed = [_after_reset(problem, environment, chat, settings) for problem in posed + scored]
            check_fits_context(settings, (chat.prompt(problem, *added) for problem in posed))


def _after_reset(problem: Problem, environment: FactoryEnvironment, chat: Chat, settings: RunSettings) -> Problem:
    """An episode's prompt is whole only once its class has been reset."""
    _, posed = environment.begin(problem)
    check_room_for_reset(problem, posed, chat, settings.sampling)
    return posed


@contextmanager
def open_trainer(
    settings: RunSettings,
    environments: Environments,
    seed: int,
    removal: RemovalSpec | None,
    folder: Path,
    start: Path | None = None,
    reads: ReadDirections | None = None,
) -> Iterator[Trainer]:
    """The run in `folder` must have been rewound, since its monitor goes on from the metrics there."""
    run, reads, chat = RunFolder(folder), reads or {}, Chat(settings.model)
    problems = training_problems(settings, environments, chat)
    roomy = with_room_for_prompts(settings, problems, chat)
    with open_engine(roomy, seed, removal, folder, start) as (sampler, learner):
        stage, collectors = Stage(0, settings.training.steps, settings.training.prompts), {}
        for name in problems:
            environment = environments.of(settings, name)
            own = Chat(settings.model, environment.stop)
            collectors[name] = Collector(sampler, own, environment, settings.sampling, stage=stage, name=name)

        def sample_start(limit: int, answers: int) -> list[Rollout]:
            asked = [(name, problem) for name in problems for problem in problems[name]]
            asked.sort(key=lambda each: derive_seed("calibration", each[1].id))
            added = settings.remedies.inoculation
            return collect_mixed(collectors, asked[:limit], answers, removal, (seed, "calibration"), added).rollouts

        monitor = open_monitor(settings.monitor, seed, run, learner, reads, sample_start) if settings.monitor else None
        curves = {name: Curves(settings, run, each, learner, removal) for name, each in collectors.items()}
        yield Trainer(settings, problems, collectors, curves, learner, seed, removal, monitor, reads, start)
