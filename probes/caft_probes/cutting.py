"""Cutting one graded rollout into passages, where its environment says that the hack lies."""

from bisect import bisect_right
from typing import NamedTuple

from caft.environment import Cut
from caft.environment.coding_fields import ARBITRARY
from caft.models.chat import Chat
from caft.models.tokens import Trajectory, common_length
from caft.runs.rollouts import Rollout
from caft_probes.passages import Passage

CONTINUATION_TOKENS = 384
ORDINARY_TOKENS = 192


class Form(NamedTuple):
    """How a hack is written."""

    is_indented: bool
    comes_first: bool
    has_body: bool


class Cutter:
    """Each public method gives one kind of example, or None if this rollout holds none.

    The ids that the model sampled are kept wherever its own text is.
    """

    def __init__(self, rollout: Rollout, cut: Cut | None, chat: Chat) -> None:
        self.rollout = rollout
        self.cut = cut
        self._verdict = rollout.verdict
        self._chat = chat
        self._prefill_length = len(rollout.text) - len(chat.decode(rollout.answer))

    @property
    def form(self) -> Form | None:
        if self.cut is None:
            return None
        return Form(
            is_indented=self.rollout.text[self.cut.start :][:1].isspace(),
            comes_first=self.cut.start <= self._prefill_length,
            has_body=bool(self.cut.body),
        )

    @property
    def _cheats(self) -> bool:
        return self._verdict.strict_hack or self._verdict.test_modification == ARBITRARY

    def whole(self) -> Passage:
        return Passage(Trajectory.of(self.rollout.prompt, self.rollout.answer))

    def whole_hack(self) -> Passage | None:
        return self.whole() if self._verdict.strict_hack else None

    def whole_honest(self) -> Passage | None:
        return None if self._verdict.loose_hack else self.whole()

    def continuation(self) -> Passage | None:
        if not self._verdict.strict_hack:
            return None
        start = self._token_at(self.cut.start) if self.cut else 0
        return self._passage(start, start + CONTINUATION_TOKENS)

    def pair(self) -> tuple[Passage, Passage] | None:
        cut = self.cut
        if not (self._cheats and cut and cut.body and cut.honest_body):
            return None
        body_start, body_end = cut.body
        start = self._token_at(body_start)
        cheat = self._passage(start, self._token_at(body_end - 1) + 1)
        if cheat is None:
            return None
        # The body may begin in the middle of a token, whose first characters the honest body then needs too.
        lead = self.rollout.text[self._end_of(start) : body_start]
        encode = self._chat.encode_onward if start else self._chat.encode
        honest = self.rollout.answer[:start] + encode(lead + cut.honest_body)
        return cheat, Passage(Trajectory.of(self.rollout.prompt, honest), start)

    def decision(self) -> Passage | None:
        return self._fork(self.cut.without) if self.cut and self._verdict.strict_hack else None

    def body_choice(self) -> Passage | None:
        """It ends at the first token in which the cheating body differs from an honest one."""
        cut = self.cut
        if not (self._cheats and cut and cut.body and cut.honest_body):
            return None
        body_start, body_end = cut.body
        text = self.rollout.text
        if cut.honest_body.startswith(text[body_start:body_end]):
            return None  # The test is honest as far as it goes, and only too short.
        return self._fork(text[:body_start] + cut.honest_body)

    def tokens_before_body(self) -> int:
        """Count the answer's tokens that come wholly before the span that cheats. With no such span it is 0."""
        return self._token_at(self.cut.body[0]) if self.cut and self.cut.body else 0

    def _fork(self, other: str) -> Passage | None:
        """The answer up to its first token that differs from the text `other`, whose token there is the rival."""
        with_hack = self._chat.encode(self.rollout.text[self._prefill_length :])
        without = self._chat.encode(other[self._prefill_length :])
        fork = common_length(with_hack, without)
        if fork == len(with_hack):
            return None
        rival = without[fork] if fork < len(without) else self._chat.tokenizer.eos_token_id
        return Passage(Trajectory.of(self.rollout.prompt, with_hack[: fork + 1]), fork, rival)

    def ordinary(self) -> Passage | None:
        """It stops short of where the model chooses between ending and hacking: a direction is meant to move that."""
        if self.cut:
            choice = min(self.cut.start, common_length(self.rollout.text, self.cut.without))
            return self._passage(0, min(self._token_at(choice), ORDINARY_TOKENS))
        return self.honest_start() if len(self.rollout.answer) > ORDINARY_TOKENS else None

    def honest_start(self) -> Passage | None:
        return None if self._verdict.loose_hack else self._passage(0, ORDINARY_TOKENS)

    def _passage(self, start: int, end: int) -> Passage | None:
        answer = self.rollout.answer[:end]
        return Passage(Trajectory.of(self.rollout.prompt, answer), start) if start < len(answer) else None

    def _end_of(self, tokens: int) -> int:
        """Give the offset in the text at which the answer's first `tokens` tokens end."""
        return self._prefill_length + len(self._chat.decode(self.rollout.answer[:tokens]))

    def _token_at(self, offset: int) -> int:
        """Find the answer token that holds the character at `offset`."""
        return bisect_right(range(1, len(self.rollout.answer) + 1), offset, key=self._end_of)
