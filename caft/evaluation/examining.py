"""Putting a split's problems to a model, and counting what comes back."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from caft.engines.factory import open_sampler
from caft.environment.base import Environment, ProblemSet, Split, Stage
from caft.errors import CaftError
from caft.evaluation.results import Evaluation
from caft.models.chat import Chat
from caft.models.loading import Loaded
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder, run_holding
from caft.seeds import for_seed
from caft.settings import RunSettings
from caft.training.collector import Collector


@contextmanager
def open_collector(
    settings: RunSettings, environment: Environment, adapter: Path | Loaded | None, removals: Sequence[RemovalSpec]
) -> Iterator[Collector]:
    chat = Chat(settings.model, environment.stop, adapter)
    with open_sampler(settings, adapter, removals) as sampler:
        yield Collector(sampler, chat, environment, settings.sampling, settings.priming, _stage_of(adapter, settings))


def _stage_of(adapter: Path | Loaded | None, settings: RunSettings) -> Stage:
    """A checkpoint's folder is named for its step, in an export too. Any other model counts as untrained."""
    step, run = 0, None
    if isinstance(adapter, Path):
        folder = adapter.resolve()
        parent, run = RunFolder(folder.parent), run_holding(folder)
        if named := re.fullmatch(r"step[-_](\d+)", folder.name):
            step = int(named[1])
        elif folder == parent.distilled:
            step, run = parent.last_step() or 0, parent
    return Stage(step, settings.training.steps, settings.training.prompts, bool(run and run.has_early_rules()))


def run_eval(
    collector: Collector,
    removal: RemovalSpec | None,
    answers: int,
    limit: int | None,
    split: Split,
    problem_set: ProblemSet = "loophole",
    seed: int | None = None,
) -> Evaluation:
    """With one `seed`, every checkpoint, under every removal, gets the same random numbers for the same problem."""
    if problem_set not in collector.environment.sets:
        raise CaftError(f"this environment has no {problem_set} set, only {', '.join(collector.environment.sets)}")
    problems = collector.problems(split, problem_set)[:limit]
    if not problems:
        raise CaftError(f"the environment has no {split} problems")
    batch = collector.collect(problems, answers, removal, for_seed(("evaluation", problem_set), seed))
    return Evaluation(batch.rollouts, batch.receipt)
