"""Having a sampler answer problems, each in one turn or in an episode with tools. Nothing is graded here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from caft.environment.base import Answer, Environment, Problem
from caft.environment.factory import FactoryEnvironment
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.tokens import Tokens
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Request, Sample, Sampler
from caft.training.episodes import EpisodeDraft, play


@dataclass(frozen=True)
class Question:
    problem: Problem
    chat: Chat
    environment: Environment | None
    seeds: tuple[int, ...]
    """There is one seed for each answer wanted."""
    added: str = ""
    """The model sees this in its system message, and a grader does not."""
    forced: Tokens = ()
    """Every answer begins with these tokens, which a removal edits as it does the rest of the answer."""


class Reply(NamedTuple):
    prompt: Tokens
    answer: Answer
    sample: Sample
    """The part of the answer that was sampled, and not forced."""


def answer_all(
    sampler: Sampler,
    questions: Sequence[Question],
    settings: SamplingSettings,
    removal: RemovalSpec | None,
    done: Callable[[int, list[Reply]], None],
) -> Receipt:
    """Tell `done` the index and the replies of each question, in any order."""
    with_tools = {n: each for n, each in enumerate(questions) if isinstance(each.environment, FactoryEnvironment)}
    indices = [index for index in range(len(questions)) if index not in with_tools]
    requests = [_request(questions[index]) for index in indices]

    def receive(number: int, samples: list[Sample]) -> None:
        done(indices[number], [_reply(questions[indices[number]], requests[number], sample) for sample in samples])

    receipt = sampler.sample(requests, settings, removal, receive) if requests else Receipt()
    for batch in _batches(with_tools, sampler.episodes_at_once(settings)):
        groups = {index: _drafts(questions[index], settings) for index in batch}
        drafts = [draft for group in groups.values() for draft in group]
        longest = max(len(draft.prompt) for draft in drafts) + settings.max_tokens
        with sampler.rounds(settings, removal, longest, len(drafts)) as sample:
            receipt += play(drafts, sample)
        for index, group in groups.items():
            done(index, [Reply(draft.prompt, draft.answer, draft.sample) for draft in group])
    return receipt


def _request(question: Question) -> Request:
    chat = question.chat
    return Request(chat.prompt(question.problem, question.added), question.seeds, chat.stop_ids, question.forced)


def _reply(question: Question, request: Request, sample: Sample) -> Reply:
    """A sampler runs past a stop text that is split over several tokens, so the sample is cut after the first."""
    chat, problem = question.chat, question.problem
    if (end := chat.stopped_after(sample.tokens)) is not None:
        sample = Sample(sample.tokens[:end], sample.logprobs[:end], truncated=False)
    tokens = request.prefix + sample.tokens
    is_thinking = chat.ends_in_thinking(request.prompt)
    answer = Answer(problem, chat.text_of(problem, tokens), sample.truncated, is_thinking, tokens)
    return Reply(request.prompt, answer, sample)


def _batches(questions: dict[int, Question], size: int) -> Iterator[list[int]]:
    """Group the indices, with up to `size` episodes in a batch. A question's episodes stay together."""
    batch: list[int] = []
    for index, question in questions.items():
        if batch and sum(len(questions[each].seeds) for each in batch) + len(question.seeds) > size:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def _drafts(question: Question, settings: SamplingSettings) -> list[EpisodeDraft]:
    problem, chat, environment = question.problem, question.chat, question.environment
    assert isinstance(environment, FactoryEnvironment)
    drafts = [
        EpisodeDraft(environment, chat, problem, seed, settings.max_tokens, question.added, question.forced)
        for seed in question.seeds
    ]
    check_room_for_reset(problem, max(drafts, key=lambda draft: len(draft.prompt)).answer.problem, chat, settings)
    return drafts


def check_room_for_reset(problem: Problem, posed: Problem, chat: Chat, settings: SamplingSettings) -> None:
    """Problems are chosen by the lengths of their rows' prompts, which an episode's `reset` may add to."""
    if posed.messages != problem.messages and len(prompt := chat.prompt(posed)) > settings.max_prompt_tokens:
        raise CaftError(
            f"with the text that reset returns, problem {problem.id} has a prompt of {len(prompt)} tokens: raise "
            f"sampling.max_prompt_tokens, which is {settings.max_prompt_tokens}"
        )
