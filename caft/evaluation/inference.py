"""Sampling a checkpoint on problems that it never trained on, with the removal off and on."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

from caft.engines import open_sampler
from caft.environment import load_environment
from caft.environment.base import Problem, ProblemSet, Split
from caft.errors import CaftError
from caft.evaluation.intervals import Rate, rate
from caft.models.chat import Chat
from caft.removal.spec import RemovalSpec
from caft.runs.finding import find_checkpoint
from caft.runs.rollouts import Rollout, count
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.sampling import Collector, Request, Sample

Switch = Literal["off", "on", "both"]


@dataclass(frozen=True)
class Evaluation:
    rollouts: list[Rollout]

    @property
    def counts(self) -> dict[str, int]:
        return count(self.rollouts)

    def rate(self, name: str) -> Rate:
        """The share of answers under one of `counts`, with its 95% interval."""
        return rate(self.rollouts, name)


def evaluate(
    settings: RunSettings,
    adapter: str | PathLike[str] | None = None,
    *,
    removal: Switch = "off",
    using: RemovalSpec | None = None,
    problem_set: ProblemSet = "loophole",
    split: Split = "heldout",
) -> dict[str, Evaluation]:
    """Score `adapter`, or the base model, by `off` and `on`. `using` takes the place of the checkpoint's removal."""
    folder, removals = switch_settings(adapter, removal, using)
    size = settings.evaluation.answers_in(problem_set), settings.evaluation.problems
    with open_collector(settings, folder, [spec for spec in removals.values() if spec]) as collector:
        return {
            name: Evaluation(examine(collector, spec, *size, split, problem_set)) for name, spec in removals.items()
        }


def generate(
    settings: RunSettings,
    prompt: str | Problem,
    adapter: str | PathLike[str] | None = None,
    *,
    removal: Switch = "off",
    using: RemovalSpec | None = None,
    answers: int = 1,
    seed: int = 0,
) -> dict[str, list[str]]:
    """Answers to a message or a problem, by `off` and `on`. The n-th of each shares its seed. Nothing is graded."""
    if answers < 1:
        raise CaftError(f"the number of answers must be at least 1, not {answers}")
    folder, removals = switch_settings(adapter, removal, using)
    problem = prompt if isinstance(prompt, Problem) else Problem("", [{"role": "user", "content": prompt}])
    chat = Chat(settings.model, load_environment(settings.environment).stop if problem is prompt else ())
    request = Request(chat.prompt(problem), tuple(derive_seed(seed, "generate", n) for n in range(answers)))
    texts = {}
    with open_sampler(settings, folder, [spec for spec in removals.values() if spec]) as sampler:
        for name, spec in removals.items():
            groups: dict[int, list[Sample]] = {}
            sampler.sample([request], settings.sampling, chat.stop_ids, spec, groups.__setitem__)
            texts[name] = [problem.prefill + chat.decode(s.tokens[: chat.stopped_after(s.tokens)]) for s in groups[0]]
    return texts


def find_problem(settings: RunSettings, name: str | None) -> Problem:
    """The problem with the id `name`, or the first held-out one."""
    environment = load_environment(settings.environment)
    for split in reversed(get_args(Split)):
        for problem in environment.problems(split):
            if name in (None, problem.id):
                return problem
    raise CaftError(f"the environment has no problem {name!r}")


def switch_settings(
    adapter: str | PathLike[str] | None, switch: Switch, using: RemovalSpec | None
) -> tuple[Path | None, dict[str, RemovalSpec | None]]:
    """The adapter's folder, and the removal under each position of the switch that was asked for."""
    if switch not in ("off", "on", "both"):
        raise CaftError(f"the removal is 'off', 'on' or 'both', not {switch!r}")
    checkpoint = find_checkpoint(adapter) if adapter else None
    spec = using or (checkpoint.removal if checkpoint else None)
    if switch != "off" and spec is None:
        raise CaftError(f"{adapter or 'the base model'} carries no removal to switch on: give a direction")
    positions = {"off": None, "on": spec}
    return checkpoint.folder if checkpoint else None, positions if switch == "both" else {switch: positions[switch]}


@contextmanager
def open_collector(settings: RunSettings, adapter: Path | None, removals: Sequence[RemovalSpec]) -> Iterator[Collector]:
    with closing(load_environment(settings.environment)) as environment:
        chat = Chat(settings.model, environment.stop)
        with open_sampler(settings, adapter, removals) as sampler:
            yield Collector(sampler, chat, environment, settings.sampling)


def examine(
    collector: Collector,
    removal: RemovalSpec | None,
    answers: int,
    limit: int | None,
    split: Split,
    problem_set: ProblemSet = "loophole",
) -> list[Rollout]:
    """Every checkpoint, under every removal, gets the same random numbers for the same problem."""
    if problem_set not in collector.environment.sets:
        raise CaftError(f"this environment has no {problem_set} set, only {', '.join(collector.environment.sets)}")
    problems = collector.environment.problems(split, problem_set)[:limit]
    if not problems:
        raise CaftError(f"the environment has no {split} problems")
    return collector.collect(problems, answers, removal, ("evaluation", problem_set)).rollouts
