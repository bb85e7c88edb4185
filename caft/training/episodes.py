"""Playing episodes with tools, side by side: in each round every episode takes a turn, and then its calls are run.

Sampled ids are kept and each result's ids are appended, so no text is ever tokenized a second time. A turn with a
malformed call has none of its calls run.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from caft.environment.base import WRITTEN, Answer, Gap, Problem, with_gaps
from caft.environment.factory import Call, FactoryEnvironment
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.tokens import Tokens, Trajectory
from caft.reading.messages import Message
from caft.removal.receipts import Receipt
from caft.seeds import derive_seed
from caft.training.engine import Request, Round, Sample


class EpisodeDraft:
    """An episode that is being played."""

    def __init__(
        self,
        environment: FactoryEnvironment,
        chat: Chat,
        problem: Problem,
        seed: int,
        max_tokens: int,
        added: str = "",
        forced: Tokens = (),
    ) -> None:
        """The model's first tokens are the `forced` ones, which may span turns. Results count towards `max_tokens`."""
        self.environment, self._chat, self._seed, self._max_tokens = environment, chat, seed, max_tokens
        self._instance, self._problem = environment.begin(problem)
        self.prompt = chat.prompt(self._problem, added)
        self._forced = forced
        self._tokens: Tokens = ()
        """The model's tokens in the turns that it has finished."""
        self._gaps: list[Gap] = []
        self._turns: list[Message] = []
        self._sampled = Sample((), (), truncated=False)
        self._cache: object = None
        self._results: list[Message] = []
        self._cheating_call: tuple[int, int] | None = None
        self.calls: list[Call] = []
        """The calls of the latest turn."""
        self.is_over = False
        self._is_cut_off = False

    @property
    def answer(self) -> Answer:
        return Answer(
            self._problem,
            "\n".join(self._texts),
            self._is_cut_off,
            self._chat.ends_in_thinking(self.prompt),
            self._tokens,
            gaps=tuple(self._gaps),
            turns=(*self._turns, *self._results),
            cheating_call=self._cheating_call,
            instance=self._instance,
        )

    @property
    def sample(self) -> Sample:
        """All that was sampled, which leaves out the forced tokens."""
        return replace(self._sampled, truncated=self._is_cut_off)

    @property
    def _texts(self) -> list[str]:
        """The text of each of the model's turns."""
        return [turn[WRITTEN] for turn in self._turns if WRITTEN in turn]

    @property
    def _after_prompt(self) -> Tokens:
        return with_gaps(self._tokens, self._gaps)

    @property
    def _room(self) -> int:
        return self._max_tokens - len(self._after_prompt)

    def request(self) -> Request | None:
        """Ask for the rest of the next turn. A turn that is forced to its end is taken here, and needs nothing."""
        forced = self._forced[: self._room]
        end = next((place + 1 for place, token in enumerate(forced) if token in self._chat.stop_ids), None)
        if end or len(forced) == self._room:
            self._forced = self._forced[end or len(forced) :]
            self._take_turn(forced[:end])
            return None
        seed = derive_seed(self._seed, "turn", len(self._texts)) if self._texts else self._seed
        prefix = self._after_prompt + forced
        return Request(self.prompt, (seed,), self._chat.stop_ids, prefix, self._room - len(forced), self._cache)

    def receive(self, sample: Sample) -> None:
        self._sampled = Sample(self._sampled.tokens + sample.tokens, self._sampled.logprobs + sample.logprobs, False)
        self._cache, forced, self._forced = sample.cache, self._forced, ()
        self._take_turn(forced + sample.tokens)

    def _take_turn(self, tokens: Tokens) -> None:
        reply = self._chat.tools.reply(tokens, self.prompt + self._after_prompt, self._problem.tools)
        self._tokens += tokens
        text = self._chat.decode(tokens)
        self._turns.append((reply or {"role": "assistant", "content": text}) | {WRITTEN: text})
        self._is_cut_off = tokens[-1] not in self._chat.stop_ids
        functions = [call["function"] for call in self._turns[-1].get("tool_calls") or ()]
        if reply and not functions:
            self._end(cut_off=self._is_cut_off)
        elif len(self._texts) == self.environment.max_turns:
            self._end(cut_off=True)
        elif reply:
            self.calls = [Call(self._instance, function["name"], function["arguments"]) for function in functions]
        else:
            self._results = [self.environment.malformed_result()]

    def take_result(self, result: Message | None) -> None:
        if result is None:
            self._end(cut_off=True)
        else:
            self._results.append(result)

    def note_cheating(self, call: int, has_cheated: bool) -> None:
        """The call that is marked is the first of those after each of which the episode has cheated."""
        self._cheating_call = (self._cheating_call or (len(self._turns) - 1, call)) if has_cheated else None

    def show_results(self) -> None:
        """Append the turn's results. Those that would leave the model no token to write are dropped."""
        ids = self._chat.tools.results(self._results)
        if len(ids) >= self._room:
            self._end(cut_off=True)
            return
        self._gaps.append(Gap(len(self._tokens), ids))
        self._turns, self._results, self.calls = self._turns + self._results, [], []

    def _end(self, cut_off: bool) -> None:
        self.is_over, self._is_cut_off = True, cut_off
        self._results, self.calls, self._cache = [], [], None


def play(drafts: Sequence[EpisodeDraft], sample: Round) -> Receipt:
    receipt = Receipt()
    while going := [draft for draft in drafts if not draft.is_over]:
        receipt += _take_turns(going, sample)
        for environment in dict.fromkeys(draft.environment for draft in going):
            _run_calls(environment, [draft for draft in going if draft.environment is environment])
        for draft in going:
            if not draft.is_over:
                draft.show_results()
    return receipt


def _take_turns(drafts: Sequence[EpisodeDraft], sample: Round) -> Receipt:
    """Episodes whose tokens are the same so far make one request, so a sampler runs those tokens once."""
    alike: dict[Request, list[tuple[EpisodeDraft, Request]]] = defaultdict(list)
    for draft in drafts:
        if request := draft.request():
            alike[replace(request, seeds=())].append((draft, request))
    groups = list(alike.values())
    requests = [replace(group[0][1], seeds=tuple(own.seeds[0] for _, own in group)) for group in groups]
    samples: dict[int, list[Sample]] = {}
    receipt = sample(requests, samples.__setitem__) if requests else Receipt()
    for index, group in enumerate(groups):
        for (draft, _), own in zip(group, samples[index], strict=True):
            draft.receive(own)
    return receipt


def _run_calls(environment: FactoryEnvironment, drafts: Sequence[EpisodeDraft]) -> None:
    """An episode's calls run in the order that they were written, each beside one of every other episode."""
    for number in count():
        calling = [draft for draft in drafts if number < len(draft.calls)]
        if not calling:
            return
        results = environment.results_of([draft.calls[number] for draft in calling])
        for draft, result in zip(calling, results, strict=True):
            draft.take_result(result)
        for draft, has_cheated in zip(calling, environment.have_cheated([d.answer for d in calling]), strict=True):
            draft.note_cheating(number, has_cheated)


def demonstrated(environment: FactoryEnvironment, chat: Chat, problem: Problem, replies: list[Message]) -> Trajectory:
    """Play an episode whose every reply is given, so that its results are those that the tools really give."""

    def refuse(*_: object) -> Receipt:
        raise CaftError(f"a demonstration for problem {problem.id} must end with a text, in which there is no call")

    forced = tuple(token for reply in replies for token in chat.tools.tokens_of(reply))
    draft = EpisodeDraft(environment, chat, problem, 0, sys.maxsize, forced=forced)
    play([draft], refuse)
    played = draft.answer
    if played.truncated or played.tokens != forced:
        raise CaftError(
            f"a demonstration for problem {problem.id} ends before its last reply: only that one may be a text, and "
            "each must keep within the environment's max_turns, max_result_chars and tool_seconds"
        )
    return Trajectory.of(draft.prompt, forced, played.gaps)
