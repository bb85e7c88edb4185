"""Putting a split's problems to a model, and counting what comes back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from caft.engines.factory import open_sampler
from caft.environment.base import Environment, Split, Stage
from caft.errors import CaftError
from caft.evaluation.results import Evaluation
from caft.models.chat import Chat
from caft.models.loading import Loaded
from caft.removal.spec import RemovalSpec
from caft.runs.finding import step_named
from caft.runs.folder import RunFolder
from caft.seeds import for_seed
from caft.settings import RunSettings
from caft.training.collector import Collector
from caft.training.engine import Sampler


@contextmanager
def open_collector(
    settings: RunSettings,
    environment: Environment,
    adapter: Path | Loaded | None,
    removals: Sequence[RemovalSpec],
    name: str | None = None,
) -> Iterator[Collector]:
    """`name` is what the settings call the environment, by default the primary."""
    with open_sampler(settings, adapter, removals) as sampler:
        yield collector_on(sampler, settings, environment, adapter, name or settings.primary)


def collector_on(
    sampler: Sampler, settings: RunSettings, environment: Environment, adapter: Path | Loaded | None, name: str
) -> Collector:
    chat, stage = Chat(settings.model, environment.stop, adapter), _stage_of(adapter, settings)
    return Collector(sampler, chat, environment, settings.sampling, settings.priming_of(name), stage, name)


def _stage_of(adapter: Path | Loaded | None, settings: RunSettings) -> Stage:
    """A checkpoint's folder is named for its step, in an export too. Any other model counts as untrained."""
    step = 0
    if isinstance(adapter, Path):
        folder = adapter.resolve()
        parent = RunFolder(folder.parent)
        if (named := step_named(folder.name)) is not None:
            step = named
        elif folder == parent.distilled:
            step = parent.last_step() or 0
    return Stage(step, settings.training.steps, settings.training.prompts)


def run_eval(
    collector: Collector,
    removal: RemovalSpec | None,
    answers: int,
    limit: int | None,
    split: Split,
    variant: str | None = None,
    seed: int | None = None,
) -> Evaluation:
    """With one `seed`, every checkpoint, under every removal, gets the same random numbers for the same problem."""
    variant = collector.environment.checked_variant(variant)
    problems = collector.problems(split, variant)[:limit]
    if not problems:
        raise CaftError(f"the environment has no {split} problems")
    batch = collector.collect(problems, answers, removal, for_seed(("evaluation", variant), seed))
    return Evaluation(batch.rollouts, batch.receipt, collector.environment.info)
