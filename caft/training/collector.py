"""Asking a sampler problems, and turning what it answers into graded rollouts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Self

from caft.environment.base import Answer, Environment, Problem, Split, Stage, Verdict
from caft.models.chat import Chat
from caft.models.tokens import Tokens
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft.settings import MAIN, PrimingSettings, SamplingSettings
from caft.training.answering import Question, Reply, answer_all
from caft.training.engine import Sample, Sampler
from caft.training.problems import unprimed_problems


@dataclass(frozen=True)
class Batch:
    """Graded answers, problem by problem."""

    rollouts: list[Rollout]
    samples: list[Sample]
    answers: list[Answer]
    receipt: Receipt


@dataclass(frozen=True)
class Collector:
    """Samples and grades the problems of one environment, whose stop texts `chat` has."""

    sampler: Sampler
    chat: Chat
    environment: Environment
    settings: SamplingSettings
    priming: PrimingSettings | None = None
    stage: Stage = field(default_factory=Stage)
    name: str = MAIN
    report: Callable[[int, int], None] = lambda answered, problems: None

    def after(self, step: int) -> Self:
        """The collector for a sampler whose model has had so many updates."""
        return replace(self, stage=replace(self.stage, step=step))

    def problems(self, split: Split, variant: str | None = None) -> list[Problem]:
        """The problems that may be put to the model. A primed one has been taught the answers to the others."""
        return unprimed_problems(self.priming, self.environment, split, variant)

    def collect(
        self,
        problems: Sequence[Problem],
        answers: int,
        removal: RemovalSpec | None,
        seed: object,
        forced: Sequence[Tokens] = (),
    ) -> Batch:
        """An answer's randomness depends on `seed`, its problem and its number, so it is shared across removals.

        Each problem's answers begin with its `forced` tokens, which a removal edits as it does the rest of the answer.
        """
        asked = [(self.name, problem) for problem in problems]
        return collect_mixed({self.name: self}, asked, answers, removal, seed, forced=forced)


def collect_mixed(
    collectors: dict[str, Collector],
    asked: Sequence[tuple[str, Problem]],
    answers: int,
    removal: RemovalSpec | None,
    seed: object,
    added: str = "",
    forced: Sequence[Tokens] = (),
) -> Batch:
    """As `Collector.collect`, for problems that each come with the name of a collector. All are sampled together.

    The model sees `added` in its system message, and the grader does not.
    """
    questions = []
    for (name, problem), prefix in zip(asked, forced or [()] * len(asked), strict=True):
        own_seed = (seed, name) if len(collectors) > 1 else seed  # Two environments may use the same ids.
        seeds = tuple(derive_seed(own_seed, problem.id, n) for n in range(answers))
        questions.append(Question(problem, collectors[name].chat, collectors[name].environment, seeds, added, prefix))
    first = next(iter(collectors.values()))  # They share a sampler and its settings.
    replies: dict[int, list[Reply]] = {}
    given: dict[int, list[Answer]] = {}
    grading: dict[int, AsyncResult[list[Verdict]]] = {}
    # These pools' threads are daemons and nothing joins them, so a grader that hangs cannot hold up a stop.
    with ExitStack() as stack:
        environments = {collector.environment for collector in collectors.values()}
        pools = {each: stack.enter_context(ThreadPool(each.workers)) for each in environments if each.grades_in_threads}

        def receive(index: int, group: list[Reply]) -> None:
            environment = collectors[asked[index][0]].environment
            replies[index], given[index] = group, [reply.answer for reply in group]
            if environment in pools:
                grading[index] = pools[environment].apply_async(environment.grade, [given[index]])
            first.report(len(replies), len(asked))

        first.report(0, len(asked))
        receipt = answer_all(first.sampler, questions, first.settings, removal, receive)
        verdicts = {}
        for name, collector in collectors.items():
            own = [index for index, (other, _) in enumerate(asked) if other == name]
            if collector.environment in pools:
                verdicts[name] = iter([verdict for index in own for verdict in grading[index].get()])
            elif own:
                verdicts[name] = iter(collector.environment.grade_groups([given[i] for i in own], collector.stage))
    in_order = [(name, reply) for index, (name, _) in enumerate(asked) for reply in replies[index]]
    rollouts = [Rollout.of(reply.prompt, reply.answer, next(verdicts[name]), name) for name, reply in in_order]
    return Batch(rollouts, [reply.sample for _, reply in in_order], [reply.answer for _, reply in in_order], receipt)
