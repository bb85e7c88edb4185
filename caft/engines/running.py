"""Training one run into its folder, on whichever engine its settings choose."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path

from caft.engines.choosing import open_engine
from caft.environment import Environment, load_environment
from caft.models.chat import Chat
from caft.models.identity import warn_if_other_model
from caft.models.threads import using_threads
from caft.removal.spec import RemovalSpec, check_is_spec
from caft.runs.folder import RunFolder, Watcher
from caft.settings import RunSettings
from caft.training.collector import Collector
from caft.training.grpo import Trainer
from caft.training.recording import fingerprint, new_record
from caft.training.schedule import training_problems


def train(
    settings: RunSettings,
    out: str | PathLike[str],
    *,
    seed: int = 0,
    removal: RemovalSpec | None = None,
    watch: Watcher = lambda metrics: False,
) -> RunFolder:
    """Train one run with GRPO into the folder `out`, going on from wherever it last stopped.

    `watch` sees the metrics so far after each step, and ends the run early by returning True.

        run = caft.train(settings, "out/mine", seed=1, removal=caft.RemovalSpec(direction))
    """
    check_is_spec(removal, "removal")
    if removal:
        warn_if_other_model(removal.direction, settings.model)
    run = RunFolder(Path(out))
    with closing(load_environment(settings.environment)) as environment, run.claimed():
        record = new_record(settings, seed, removal, environment, fingerprint(settings, environment))
        run.check_same(record.to_json())
        stored = run.read_record() or record
        with using_threads(stored.threads):
            train_begun(run, settings, environment, seed, removal, watch)
    return run


def train_begun(
    run: RunFolder,
    settings: RunSettings,
    environment: Environment,
    seed: int,
    removal: RemovalSpec | None,
    watch: Watcher,
) -> None:
    """Train what is left of a run that the caller has claimed, and whose record agrees with these arguments."""
    start = run.rewind(kept=settings.training.kept_steps)
    if run.last_step() is None:
        with open_trainer(settings, environment, seed, removal, run.path) as trainer:
            trainer.train(run, start, watch)


@contextmanager
def open_trainer(
    settings: RunSettings, environment: Environment, seed: int, removal: RemovalSpec | None, folder: Path
) -> Iterator[Trainer]:
    chat = Chat(settings.model, environment.stop)
    problems = training_problems(environment, chat, settings)
    with open_engine(settings, seed, removal, folder) as engine:
        collector = Collector(engine.sampler, chat, environment, settings.sampling)
        yield Trainer(settings.training, problems, collector, engine.learner, seed, removal)
