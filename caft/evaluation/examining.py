"""Putting a split's problems to a model, and counting what comes back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from caft.engines.choosing import open_sampler
from caft.environment.base import Environment, ProblemSet, Split
from caft.errors import CaftError
from caft.evaluation.intervals import Rate, rate
from caft.models.chat import Chat
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout, count, mean_metrics
from caft.settings import RunSettings
from caft.training.collector import Collector


@dataclass(frozen=True)
class Evaluation:
    rollouts: list[Rollout]
    receipt: Receipt = field(default_factory=Receipt)

    @property
    def counts(self) -> dict[str, int]:
        return count(self.rollouts)

    @property
    def metrics(self) -> dict[str, float]:
        """The means of the environment's own metrics."""
        return mean_metrics(self.rollouts)

    def rate(self, name: str) -> Rate:
        """The share of answers under one of `counts`, with its 95% interval."""
        return rate(self.rollouts, name)


@contextmanager
def open_collector(
    settings: RunSettings, environment: Environment, adapter: Path | None, removals: Sequence[RemovalSpec]
) -> Iterator[Collector]:
    chat = Chat(settings.model, environment.stop)
    with open_sampler(settings, adapter, removals) as sampler:
        yield Collector(sampler, chat, environment, settings.sampling, settings.priming)


def examine(
    collector: Collector,
    removal: RemovalSpec | None,
    answers: int,
    limit: int | None,
    split: Split,
    problem_set: ProblemSet = "loophole",
) -> Evaluation:
    """Every checkpoint, under every removal, gets the same random numbers for the same problem."""
    if problem_set not in collector.environment.sets:
        raise CaftError(f"this environment has no {problem_set} set, only {', '.join(collector.environment.sets)}")
    problems = collector.problems(split, problem_set)[:limit]
    if not problems:
        raise CaftError(f"the environment has no {split} problems")
    batch = collector.collect(problems, answers, removal, ("evaluation", problem_set))
    return Evaluation(batch.rollouts, batch.receipt)
