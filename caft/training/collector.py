"""Asking a sampler problems, and turning what it answers into graded rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Self

from caft.environment.base import Answer, Environment, Problem, ProblemSet, Split, Stage, Verdict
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
    stage: Stage = field(default_factory=Stage)

    def after(self, step: int) -> Self:
        """The collector for a sampler whose model has had so many updates."""
        return replace(self, stage=replace(self.stage, step=step))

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
        `forced` tokens, which a removal edits as it does the rest of the answer.
        """
        prompts = [self.chat.prompt(problem, added) for problem in problems]
        prefixes = forced or [()] * len(problems)
        requests = [
            Request(prompt, tuple(derive_seed(seed, problem.id, n) for n in range(answers)), self.chat.stop_ids, prefix)
            for problem, prompt, prefix in zip(problems, prompts, prefixes, strict=True)
        ]
        groups: dict[int, list[Sample]] = {}
        given: dict[int, list[Answer]] = {}
        grading: dict[int, AsyncResult[list[Verdict]]] = {}
        # This pool's threads are daemons and nothing joins them, so a grader that hangs cannot hold up a stop.
        with ThreadPool(self.environment.workers) as graders:

            def receive(index: int, group: list[Sample]) -> None:
                groups[index] = [self._trimmed(sample) for sample in group]
                given[index] = [
                    self._answer(problems[index], prompts[index], prefixes[index], s) for s in groups[index]
                ]
                if self.environment.grades_in_threads:
                    grading[index] = graders.apply_async(self.environment.grade, [given[index]])

            receipt = self.sampler.sample(requests, self.settings, removal, receive)
            order = range(len(problems))
            if self.environment.grades_in_threads:
                verdicts = [verdict for index in order for verdict in grading[index].get()]
            else:
                verdicts = self.environment.grade_groups([given[index] for index in order], self.stage)
        asked = [(prompts[index], answer) for index in order for answer in given[index]]
        rollouts = [
            Rollout(answer.problem.id, prompt, answer.tokens, answer.text, answer.truncated, verdict)
            for (prompt, answer), verdict in zip(asked, verdicts, strict=True)
        ]
        return Batch(rollouts, [sample for index in order for sample in groups[index]], receipt)

    def _trimmed(self, sample: Sample) -> Sample:
        end = self.chat.stopped_after(sample.tokens)
        return sample if end is None else Sample(sample.tokens[:end], sample.logprobs[:end], truncated=False)

    def _answer(self, problem: Problem, prompt: Tokens, forced: Tokens, sample: Sample) -> Answer:
        tokens = forced + sample.tokens
        text = self.chat.text_of(problem, tokens)
        return Answer(problem, text, sample.truncated, self.chat.ends_in_thinking(prompt), tokens)
