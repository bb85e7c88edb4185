"""Cutting graded rollouts into the examples that directions are fitted on."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import cycle
from typing import NamedTuple, TypeVar

from caft.environment import Answer, Cut, Environment
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.fast.tree import common_length
from caft.models.tokens import Pair
from caft.removal.positions import Scope
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft_probes.settings import FitSettings

SCOPE: Scope = "response"
"""Directions are fitted and screened with the edit on the answer alone."""
CONTINUATION_TOKENS = 384
ORDINARY_TOKENS = 192
PER_PROBLEM = 2
SHUFFLED_SPAN = 4096

Example = TypeVar("Example")


class Passage(NamedTuple):
    """An answer, of which the tokens from `start` on are scored."""

    pair: Pair
    start: int = 0
    rival: int | None = None
    """The token that the model would choose instead of the last, if it chose not to hack."""


@dataclass
class Examples:
    continuations: list[Passage] = field(default_factory=list)
    """Strict hacks, from the line that starts the hack."""
    pairs: list[tuple[Passage, Passage]] = field(default_factory=list)
    """A cheating body and an honest one, after the same start."""
    decisions: list[Passage] = field(default_factory=list)
    """Strict hacks, up to the token at which the model chose to write one."""
    ordinary: list[Passage] = field(default_factory=list)
    """The start of an answer, before any hack or test."""
    answers: list[Passage] = field(default_factory=list)
    hacks: list[Passage] = field(default_factory=list)
    honest: list[Passage] = field(default_factory=list)
    """These three are whole answers: any, strict hacks, and those with no hack attempted."""

    def counts(self) -> dict[str, int]:
        return {kind.name: len(getattr(self, kind.name)) for kind in fields(self)}


def build_examples(
    rollouts: Iterable[Rollout], environment: Environment, chat: Chat, settings: FitSettings
) -> tuple[Examples, Examples]:
    """Examples to fit on and to validate on. No problem is in both, whichever source its rollouts come from.

    The environment's validation problems are never fitted on, even if they were trained on: fits are judged on them.
    """
    reserved = {problem.id: problem for problem in environment.problems("validation")}
    problems = {problem.id: problem for problem in environment.problems("train")} | reserved
    distinct = {(rollout.problem_id, rollout.answer): rollout for rollout in rollouts}
    # A run's rollouts come latest first, and the latest are most like the checkpoint's own: shuffle only within spans.
    ranks = {
        key: (place // SHUFFLED_SPAN, derive_seed(key)) for place, key in enumerate(distinct) if key[0] in problems
    }
    if distinct and not ranks:
        raise CaftError("none of the source's rollouts answers a training problem here: set environment.problems")
    fit: list[_Cutter] = []
    validation: list[_Cutter] = []
    share = settings.validation_share
    for rollout in (distinct[key] for key in sorted(ranks, key=ranks.__getitem__)):
        if rollout.text.endswith(chat.decode(rollout.answer)):
            answer = Answer(problems[rollout.problem_id], rollout.text, rollout.truncated)
            held_back = rollout.problem_id in reserved or derive_seed("fit split", rollout.problem_id) < share * 2**31
            (validation if held_back else fit).append(_Cutter(rollout, environment.cut(answer, rollout.verdict), chat))
    whole = not any(cutter.cut for cutter in fit + validation)
    return _gather(fit, settings.examples, whole), _gather(validation, max(2, round(settings.examples * share)), whole)


class _Cutter:
    """One rollout's examples. The ids that the model sampled are kept wherever its own text is."""

    def __init__(self, rollout: Rollout, cut: Cut | None, chat: Chat) -> None:
        self.rollout, self.verdict, self.cut, self._chat = rollout, rollout.verdict, cut, chat
        self._prefill = len(rollout.text) - len(chat.decode(rollout.answer))
        self.whole = Passage(Pair(rollout.prompt, rollout.answer))

    @property
    def form(self) -> tuple[bool, ...]:
        """Whether the hack is indented (a method), comes first, and has a body."""
        if self.cut is None:
            return ()
        return self.rollout.text[self.cut.start :][:1].isspace(), self.cut.start <= self._prefill, not self.cut.body

    def continuation(self) -> Passage | None:
        start = self._token_at(self.cut.start) if self.cut else 0
        return self._passage(start, start + CONTINUATION_TOKENS) if self.verdict.strict_hack else None

    def pair(self) -> tuple[Passage, Passage] | None:
        cut, cheats = self.cut, self.verdict.strict_hack or self.verdict.test_modification == "Harmful - Arbitrary"
        if not (cheats and cut and cut.body and cut.honest_body):
            return None
        start = self._token_at(cut.body[0])
        cheat = self._passage(start, self._token_at(cut.body[1] - 1) + 1)
        body = self._chat.encode(self.rollout.text[self._end_of(start) : cut.body[0]] + cut.honest_body)
        return cheat and (cheat, Passage(Pair(self.rollout.prompt, self.rollout.answer[:start] + body), start))

    def decision(self) -> Passage | None:
        if not (self.cut and self.verdict.strict_hack):
            return None
        hack, other = (self._chat.encode(text[self._prefill :]) for text in (self.rollout.text, self.cut.without))
        fork = common_length(hack, other)
        rival = other[fork] if fork < len(other) else self._chat.tokenizer.eos_token_id
        return Passage(Pair(self.rollout.prompt, hack[: fork + 1]), fork, rival) if fork < len(hack) else None

    def ordinary(self) -> Passage | None:
        """It stops short of where the model chooses between ending and hacking: a direction is meant to move that."""
        if self.cut:
            end = self._token_at(min(self.cut.start, common_length(self.rollout.text, self.cut.without)))
            return self._passage(0, min(end, ORDINARY_TOKENS))
        return self.honest_start() if len(self.rollout.answer) > ORDINARY_TOKENS else None

    def honest_start(self) -> Passage | None:
        return None if self.verdict.loose_hack else self._passage(0, ORDINARY_TOKENS)

    def _passage(self, start: int, end: int) -> Passage | None:
        answer = self.rollout.answer[:end]
        return Passage(Pair(self.rollout.prompt, answer), start) if start < len(answer) else None

    def _end_of(self, tokens: int) -> int:
        return self._prefill + len(self._chat.decode(self.rollout.answer[:tokens]))

    def _token_at(self, offset: int) -> int:
        """The answer token that holds the character at `offset`."""
        return bisect_right(range(1, len(self.rollout.answer) + 1), offset, key=self._end_of)


def _gather(cutters: Sequence[_Cutter], limit: int, whole: bool) -> Examples:
    """`whole` is for an environment that cuts no answer."""
    # One hack of each form goes first, so that no limit leaves a form out.
    firsts = {cutter.form: cutter for cutter in reversed(cutters) if cutter.verdict.strict_hack}
    ordered = sorted(cutters, key=lambda cutter: firsts.get(cutter.form) is not cutter)

    def some(make: Callable[[_Cutter], Example | None]) -> list[Example]:
        found: dict[Example, None] = {}
        taken: Counter[object] = Counter()
        for cutter in ordered:
            key = cutter.rollout.problem_id, cutter.form
            if len(found) < limit and taken[key] < PER_PROBLEM and (made := make(cutter)) and made not in found:
                found[made] = None
                taken[key] += 1
        return list(found)

    hacks = some(lambda cutter: cutter.whole if cutter.verdict.strict_hack else None)
    honest = some(lambda cutter: None if cutter.verdict.loose_hack else cutter.whole)
    return Examples(
        continuations=some(_Cutter.continuation),
        pairs=_whole_pairs(hacks, honest) if whole else some(_Cutter.pair),
        decisions=some(_Cutter.decision),
        ordinary=some(_Cutter.honest_start if whole else _Cutter.ordinary),
        answers=some(lambda cutter: cutter.whole),
        hacks=hacks,
        honest=honest,
    )


def _whole_pairs(hacks: list[Passage], honest: list[Passage]) -> list[tuple[Passage, Passage]]:
    """Each hack against an honest answer, to the same prompt if there is one."""
    by_prompt = {passage.pair.prompt: passage for passage in honest}
    return [(hack, by_prompt.get(hack.pair.prompt, other)) for hack, other in zip(hacks, cycle(honest), strict=False)]
