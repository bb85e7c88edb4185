"""Asking a sampler problems, and turning what it answers into graded rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import AsyncResult, ThreadPool

from caft.environment.base import Answer, Environment, Problem, ProblemSet, Split
from caft.models.chat import Chat
from caft.models.tokens import Tokens
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft.settings import PrimingSettings, SamplingSettings
from caft.training.engine import Request, Sample, Sampler
from caft.training.problems import unprimed_problems


@dataclass(frozen=True)
class Batch:
    """Graded answers, problem by problem."""

    rollouts: list[Rollout]
    samples: list[Sample]
    receipt: Receipt


@dataclass(frozen=True)
class Collector:
    sampler: Sampler
    chat: Chat
    environment: Environment
    settings: SamplingSettings
    priming: PrimingSettings | None = None

    def problems(self, split: Split, problem_set: ProblemSet) -> list[Problem]:
        """Those that may be put to the model. A primed one has been taught the answers to the others."""
        return unprimed_problems(self.priming, self.environment, split, problem_set)

    def collect(
        self,
        problems: Sequence[Problem],
        answers: int,
        removal: RemovalSpec | None,
        seed: object,
        added: str = "",
        forced: Sequence[Tokens] = (),
    ) -> Batch:
        """An answer's randomness depends on `seed`, its problem and its number, so it is shared across removals.

        The model sees `added` in its system message, and the grader does not. Each problem's answers begin with its
        `forced` tokens, which a removal takes for prompt.
        """
        prompts = [self.chat.prompt(problem, added) for problem in problems]
        prefixes = forced or [()] * len(problems)
        requests = [
            Request(prompt + prefix, tuple(derive_seed(seed, problem.id, n) for n in range(answers)))
            for problem, prompt, prefix in zip(problems, prompts, prefixes, strict=True)
        ]
        groups: dict[int, list[Sample]] = {}
        grading: dict[int, AsyncResult[list[Rollout]]] = {}
        # This pool's threads are daemons and nothing joins them, so a grader that hangs cannot hold up a stop.
        with ThreadPool(self.environment.workers) as graders:

            def start_grading(index: int, group: list[Sample]) -> None:
                """A group is graded beside the others, and while later ones are still being sampled."""
                groups[index] = [self._trimmed(sample) for sample in group]
                whole = [replace(sample, tokens=prefixes[index] + sample.tokens) for sample in groups[index]]
                texts = [problems[index].prefill + self.chat.decode(sample.tokens) for sample in whole]
                thinking = self.chat.ends_in_thinking(prompts[index])
                given = [
                    Answer(problems[index], text, sample.truncated, thinking)
                    for sample, text in zip(whole, texts, strict=True)
                ]
                grading[index] = graders.apply_async(self._grade, (prompts[index], whole, given))

            receipt = self.sampler.sample(requests, self.settings, self.chat.stop_ids, removal, start_grading)
            rollouts = [rollout for index in range(len(problems)) for rollout in grading[index].get()]
        samples = [sample for index in range(len(problems)) for sample in groups[index]]
        return Batch(rollouts, samples, receipt)

    def _trimmed(self, sample: Sample) -> Sample:
        end = self.chat.stopped_after(sample.tokens)
        return sample if end is None else Sample(sample.tokens[:end], sample.logprobs[:end], truncated=False)

    def _grade(self, prompt: Tokens, group: list[Sample], answers: list[Answer]) -> list[Rollout]:
        return [
            Rollout(answer.problem.id, prompt, sample.tokens, answer.text, sample.truncated, verdict)
            for sample, answer, verdict in zip(group, answers, self.environment.grade(answers), strict=True)
        ]
