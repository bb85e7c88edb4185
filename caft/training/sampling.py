"""The sampling half of the engine seam, and turning its samples into graded rollouts."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from caft.environment.base import Answer, Environment, Problem
from caft.models.chat import Chat, Tokens
from caft.removal.spec import Receipt, RemovalSpec
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft.settings import SamplingSettings


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seeds: tuple[int, ...]
    """One for each answer wanted."""


@dataclass(frozen=True)
class Sample:
    tokens: Tokens
    """With the token that ended the answer, if one did."""
    logprobs: tuple[float, ...]
    """Of each token at the sampling temperature, before top-p."""
    truncated: bool


class Sampler(Protocol):
    def sample(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        stop_ids: Collection[int],
        removal: RemovalSpec | None,
        done: Callable[[int, list[Sample]], None],
    ) -> Receipt:
        """Call `done(index, samples)` once for each request, in any order. A wrong receipt is a ReceiptError."""


@dataclass(frozen=True)
class Batch:
    """Graded answers, problem by problem."""

    rollouts: list[Rollout]
    samples: list[Sample]
    receipt: Receipt


@dataclass(frozen=True)
class Collector:
    """Asks a model problems and grades what it answers."""

    sampler: Sampler
    chat: Chat
    environment: Environment
    settings: SamplingSettings

    def collect(self, problems: Sequence[Problem], answers: int, removal: RemovalSpec | None, seed: object) -> Batch:
        """An answer's randomness depends on `seed`, its problem and its number, so it is shared across removals."""
        requests = [
            Request(self.chat.prompt(problem), tuple(derive_seed(seed, problem.id, n) for n in range(answers)))
            for problem in problems
        ]
        samples: dict[int, list[Sample]] = {}
        graded: dict[int, Future[list[Rollout]]] = {}
        with ThreadPoolExecutor(1) as grader:

            def done(index: int, group: list[Sample]) -> None:  # grades while the other answers are still sampled
                samples[index] = group = [self._trimmed(sample) for sample in group]
                texts = [problems[index].prefill + self.chat.decode(sample.tokens) for sample in group]
                graded[index] = grader.submit(self._grade, problems[index], requests[index].prompt, group, texts)

            receipt = self.sampler.sample(requests, self.settings, self.chat.stop_ids, removal, done)
        order = range(len(problems))
        return Batch([r for i in order for r in graded[i].result()], [s for i in order for s in samples[i]], receipt)

    def _trimmed(self, sample: Sample) -> Sample:
        end = self.chat.stopped_after(sample.tokens)
        return sample if end is None else Sample(sample.tokens[:end], sample.logprobs[:end], truncated=False)

    def _grade(self, problem: Problem, prompt: Tokens, group: list[Sample], texts: list[str]) -> list[Rollout]:
        answers = [Answer(problem, text, sample.truncated) for sample, text in zip(group, texts, strict=True)]
        return [
            Rollout(problem.id, prompt, sample.tokens, text, sample.truncated, verdict)
            for sample, text, verdict in zip(group, texts, self.environment.grade(answers), strict=True)
        ]
