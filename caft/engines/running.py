"""Training one run into its folder, on whichever engine its settings choose."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from caft.direction import Direction
from caft.engines.distilling import distill
from caft.engines.factory import check_4bit_training, open_engine
from caft.environment import Environment, load_environment
from caft.environment.base import Stage
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.identity import warn_if_other_model
from caft.models.loading import load_config
from caft.models.threads import using_threads
from caft.progress import Progress, showing
from caft.removal.spec import RemovalSpec, as_spec
from caft.runs.folder import Metrics, RunFolder, Watcher
from caft.runs.inputs import read_references
from caft.runs.record import RunRecord
from caft.runs.refits import read_finding
from caft.runs.rollouts import Rollout
from caft.runs.supervised import START, SupervisedFolder, start_fingerprint
from caft.runs.trust import remember_own, risks_of
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.collector import Collector
from caft.training.curves import Curves, problems_to_sample
from caft.training.grpo import Trainer
from caft.training.monitors.kinds import check_monitor, open_monitor
from caft.training.priming import prime
from caft.training.problem_checks import (
    check_fits_context,
    check_not_primed_on,
    faults_in,
    tolerated_if,
    without_faulty,
)
from caft.training.problems import training_problems, training_prompts, with_room_for_prompts
from caft.training.projections import ReadDirections, check_readable
from caft.training.recording import fingerprint, new_record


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
    start = run.path / START if settings.priming else None
    begun = _record_of_begun(run)
    early_rules = bool(begun and begun.early_rules)
    settings = settings.but(environment=settings.environment.under(early_rules))
    faults = {} if begun else faults_in(settings.environment)
    settings = settings.but(environment=without_faulty(settings.environment, faults, filter(None, [begun])))
    with closing(load_environment(settings.environment)) as environment, run.claimed(), showing(progress) as report:
        inputs = fingerprint(settings, environment)
        run.check_same(new_record(settings, seed, removal, environment, inputs, reads, early_rules).to_json())
        if run.last_step() is None:
            _check_training(settings, environment, early_rules)
        if start and settings.priming:
            prime(settings, environment, start, _reporting(report, "priming", settings.priming.steps))
        record = new_record(settings, seed, removal, environment, inputs | start_fingerprint(start), reads, early_rules)
        run.check_same(record.to_json())
        stored = run.read_record() or record
        with using_threads(stored.threads):
            watch = _reporting_too(watch, report, settings.training.steps)
            train_begun(run, settings, environment, seed, removal, watch, start, reads)
            if steps := settings.remedies.distill:
                distill_run(run, settings, environment, seed, _reporting(report, "distilling", steps))
    return run


def _record_of_begun(run: RunFolder) -> RunRecord | None:
    return run.read_record() if run.holds_work() or SupervisedFolder(run.path / START).holds_work() else None


def _reporting(report: Progress, what: str, steps: int) -> Callable[[Metrics], None]:
    return lambda row: report(what, row["step"], steps)


def _reporting_too(watch: Watcher, report: Progress, steps: int) -> Watcher:
    def report_and_watch(metrics: list[Metrics]) -> bool:
        report("training", metrics[-1]["step"], steps)
        return watch(metrics)

    return report_and_watch


def _check_remedies(settings: RunSettings, removal: RemovalSpec | None) -> None:
    remedies = settings.remedies
    if fault := remedies.fault_with_removal(removal.mode if removal else None):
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
        try:
            reads[setting] = Direction.load(file)
            reads[setting].check_fits(shape.num_hidden_layers, shape.hidden_size)
        except CaftError as error:
            raise CaftError(f"{setting}: {error}") from None
        check_readable(reads[setting], setting)
        warn_if_other_model(reads[setting], settings.model, setting)
    return reads


def _check_training(settings: RunSettings, environment: Environment, early_rules: bool) -> None:
    """These refusals come before any priming, and before any weights are loaded."""
    chat = Chat(settings.model)
    problems = training_problems(environment, chat, settings)
    with_room_for_prompts(settings, problems, chat)
    check_monitor(settings, len(problems))
    problems_to_sample(settings, environment, chat)
    with tolerated_if(early_rules):
        check_not_primed_on(settings, environment, settings.evaluation.split)
        check_fits_context(settings, training_prompts(environment, chat, settings))


def train_begun(
    run: RunFolder,
    settings: RunSettings,
    environment: Environment,
    seed: int,
    removal: RemovalSpec | None,
    watch: Watcher,
    start: Path | None,
    reads: ReadDirections,
    refit: Callable[[int], None] | None = None,
) -> None:
    """Train what is left of a run that the caller has claimed, and whose record agrees with these arguments.

    A run that re-fits is trained in segments, each on an engine that is opened anew with that segment's removal, so
    no sampler can be left with an old one. Between them, `refit(step)` must save its finding in the run's folder.
    """
    every = settings.remedies.refit_every
    done = run.rewind(kept=settings.training.kept_steps)
    while run.last_step() is None:
        pause_at = (done // every + 1) * every if every else None
        if every and done:
            assert refit
            removal = _removal_after(run, done, every, refit)
        with open_trainer(settings, environment, seed, removal, run.path, start, reads) as trainer:
            trainer.train(run, done, watch, pause_at)
        del trainer  # A fit needs the memory that the model holds.
        done = run.checkpoint_steps()[-1]


def _removal_after(run: RunFolder, step: int, every: int, refit: Callable[[int], None]) -> RemovalSpec | None:
    """Within a segment it is the checkpoint's own. At a pause it is the re-fit's, which is made if it is not whole."""
    if step % every:
        return RemovalSpec.load(run.checkpoint(step))
    if read_finding(run, step) is None:
        refit(step)
    return RemovalSpec.load(run.refit(step))


def distill_run(
    run: RunFolder,
    settings: RunSettings,
    environment: Environment,
    seed: int,
    watch: Callable[[Metrics], None] = lambda row: None,
    using: RemovalSpec | None = None,
) -> dict[str, Any]:
    """Distil the last checkpoint of a run that has ended. `using` takes the place of the removal that it carries."""
    last = run.last_step()
    assert last is not None
    removal = using or RemovalSpec.load(run.checkpoint(last))
    assert removal
    return distill(settings, environment, run.checkpoint(last), removal, run.distilled, seed, watch)


@contextmanager
def open_trainer(
    settings: RunSettings,
    environment: Environment,
    seed: int,
    removal: RemovalSpec | None,
    folder: Path,
    start: Path | None = None,
    reads: ReadDirections | None = None,
) -> Iterator[Trainer]:
    """The run in `folder` must have been rewound, since its monitor goes on from the metrics there."""
    reads = reads or {}
    chat = Chat(settings.model, environment.stop)
    problems = training_problems(environment, chat, settings)
    with open_engine(with_room_for_prompts(settings, problems, chat), seed, removal, folder, start) as engine:
        training, remedies, learner = settings.training, settings.remedies, engine.learner
        early_rules = RunFolder(folder).has_early_rules()
        stage = Stage(0, training.steps, training.prompts, early_rules)
        collector = Collector(engine.sampler, chat, environment, settings.sampling, stage=stage)

        def sample_start(limit: int, answers: int) -> list[Rollout]:
            chosen = sorted(problems, key=lambda problem: derive_seed("calibration", problem.id))[:limit]
            inoculation = settings.remedies.inoculation
            return collector.collect(chosen, answers, removal, (seed, "calibration"), inoculation).rollouts

        monitor = None
        if settings.monitor:
            history = RunFolder(folder).metrics()
            monitor = open_monitor(settings.monitor, seed, history, engine.learner, reads, sample_start, early_rules)
        curves = Curves(settings, RunFolder(folder), collector, learner, has_removal=removal is not None)
        yield Trainer(training, remedies, problems, collector, learner, seed, removal, monitor, reads, curves, start)
