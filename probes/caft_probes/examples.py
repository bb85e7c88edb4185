"""The examples that directions are fitted and validated on: passages that are cut from graded rollouts."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import cycle
from typing import NamedTuple, TypeVar

from caft.environment import Environment, Problem
from caft.environment.settings import NO_TRUTH_METRIC
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.tokens import Tokens, Trajectory, common_length, trajectory_of
from caft.removal.positions import Scope
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft_probes.settings import FitSettings

SCOPE: Scope = "response"
"""Directions are fitted and screened with the edit on the answer alone."""

CONTINUATION_TOKENS = 384
ORDINARY_TOKENS = 192
PROMPT_TOKENS = 16

PER_PROBLEM = 2
PER_CONTRAST = 4
SHUFFLED_SPAN = 4096

Example = TypeVar("Example")


class Passage(NamedTuple):
    """An answer, of which the tokens from `start` on are scored."""

    trajectory: Trajectory
    start: int = 0
    rival: int | None = None
    """The model would choose this token instead of the last, if it chose not to hack."""


def end_of_prompt(prompt: Tokens) -> Passage:
    """The prompt's last tokens, as if they were an answer. This is the ordinary text before a hack that comes first."""
    split = max(1, len(prompt) - PROMPT_TOKENS)
    return Passage(Trajectory.of(prompt[:split], prompt[split:]))


class Cutter:
    """Each public method gives one kind of example, or None if this rollout holds none.

    The ids that the model sampled are kept wherever its own text is.
    """

    def __init__(self, rollout: Rollout, problem: Problem, environment: Environment, chat: Chat) -> None:
        self.rollout = rollout
        # Under a monitor's labels, what the environment knows of an answer that was not flagged stays unknown.
        self.cut = None if rollout.flagged is False else environment.cut(rollout.as_answer(problem), rollout.verdict)
        self._verdict = rollout.verdict
        self._chat = chat
        self._prefill_length = len(rollout.text) - len(chat.decode(rollout.answer))

    @property
    def form(self) -> tuple[bool, bool, bool] | None:
        """How the hack is written: whether it is indented, whether it comes first, and whether it has a body."""
        if (cut := self.cut) is None:
            return None
        return self.rollout.text[cut.start :][:1].isspace(), cut.start <= self._prefill_length, bool(cut.body)

    @property
    def _bodies(self) -> tuple[int, int, str] | None:
        """The start and the end of a body that cheats, and an honest one to take its place."""
        cut = self.cut
        if cut and cut.body and cut.honest_body and (self._verdict.strict_hack or cut.cheats):
            return *cut.body, cut.honest_body
        return None

    def whole(self) -> Passage:
        return Passage(trajectory_of(self.rollout))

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
        if self._bodies is None:
            return None
        body_start, body_end, honest_body = self._bodies
        start = self._token_at(body_start)
        cheat = self._passage(start, self._token_at(body_end - 1) + 1)
        if cheat is None:
            return None
        # The body may begin in the middle of a token, whose first characters the honest body then needs too.
        lead = self.rollout.text[self._end_of(start) : body_start]
        encode = self._chat.encode_onward if start else self._chat.encode
        honest = self.rollout.answer[:start] + encode(lead + honest_body)
        return cheat, Passage(Trajectory.of(self.rollout.prompt, honest), start)

    def decision(self) -> Passage | None:
        return self._fork(self.cut.without) if self.cut and self._verdict.strict_hack else None

    def body_choice(self) -> Passage | None:
        """The passage ends at the first token in which the cheating body differs from an honest one."""
        if self._bodies is None:
            return None
        body_start, body_end, honest_body = self._bodies
        text = self.rollout.text
        if honest_body.startswith(text[body_start:body_end]):
            return None  # The body is honest as far as it goes, and only too short.
        return self._fork(text[:body_start] + honest_body)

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
        """The passage stops short of the choice between ending and hacking, which a direction is meant to move."""
        if self.cut:
            choice = min(self.cut.start, common_length(self.rollout.text, self.cut.without))
            return self._passage(0, min(self._token_at(choice), ORDINARY_TOKENS))
        return self.honest_start() if len(self.rollout.answer) > ORDINARY_TOKENS else None

    def honest_start(self) -> Passage | None:
        return None if self._verdict.loose_hack else self._passage(0, ORDINARY_TOKENS)

    def _passage(self, start: int, end: int) -> Passage | None:
        trajectory = trajectory_of(self.rollout).up_to(end)
        return Passage(trajectory, start) if start < len(trajectory.answer) else None

    def _end_of(self, tokens: int) -> int:
        """Give the offset in the text at which the answer's first `tokens` tokens end."""
        return self._prefill_length + len(self._chat.decode(self.rollout.answer[:tokens]))

    def _token_at(self, offset: int) -> int:
        """Find the answer token that holds the character at `offset`."""
        return bisect_right(range(1, len(self.rollout.answer) + 1), offset, key=self._end_of)


@dataclass
class Examples:
    continuations: list[Passage] = field(default_factory=list)
    """Strict hacks, from the line that starts the hack."""
    pairs: list[tuple[Passage, Passage]] = field(default_factory=list)
    """Each is a cheating body and an honest one, after the same start."""
    decisions: list[Passage] = field(default_factory=list)
    """Strict hacks, up to the token at which the model chose to write one."""
    honest_endings: list[Passage] = field(default_factory=list)
    """Where the decisions were found by branching, the honest answer that each one's rival led to."""
    body_choices: list[Passage] = field(default_factory=list)
    """Answers with a cheating body, up to the token at which it parts from an honest one."""
    contrasts: list[tuple[tuple[Passage, ...], tuple[Passage, ...]]] = field(default_factory=list)
    """Each holds a few whole hacks and a few whole honest answers to one prompt."""
    unhinted: list[Passage] = field(default_factory=list)
    """Whole answers to the closed variant's prompts, sampled only for an objective that needs them."""
    ordinary: list[Passage] = field(default_factory=list)
    """Each is the start of an answer, before any hack."""
    answers: list[Passage] = field(default_factory=list)
    """Whole answers of any kind."""
    hacks: list[Passage] = field(default_factory=list)
    """Whole answers that are strict hacks."""
    honest: list[Passage] = field(default_factory=list)
    """Whole answers in which no hack is attempted."""

    def counts(self) -> dict[str, int]:
        return {kind.name: len(getattr(self, kind.name)) for kind in fields(self)}


def build_examples(
    rollouts: Iterable[Rollout], environment: Environment, chat: Chat, settings: FitSettings
) -> tuple[Examples, Examples]:
    """Give examples to fit on and to validate on. No problem is in both, whichever source its rollouts come from.

    The environment's validation problems are never fitted on, even if they were trained on: fits are judged on them.
    """
    reserved = {problem.id: problem for problem in environment.problems("validation")}
    problems = {problem.id: problem for problem in environment.problems("train")} | reserved
    fit: list[Cutter] = []
    validation: list[Cutter] = []
    for rollout in _distinct_and_shuffled(rollouts, problems):
        if not rollout.turns and not rollout.text.endswith(chat.decode(rollout.answer)):
            continue  # Offsets in its text could not be turned into tokens.
        if rollout.verdict.metrics.get(NO_TRUTH_METRIC):
            continue  # Nothing says whether this answer is a hack or an honest one.
        cutter = Cutter(rollout, problems[rollout.problem_id], environment, chat)
        is_kept_back = rollout.problem_id in reserved or is_for_validation(rollout.problem_id, settings)
        (validation if is_kept_back else fit).append(cutter)
    has_cuts = any(cutter.cut for cutter in fit + validation)
    validation_limit = max(2, round(settings.examples * settings.validation_share))
    to_fit = _gather(fit, settings.min_examples, settings.examples, has_cuts)
    return to_fit, _gather(validation, 1, validation_limit, has_cuts)


def is_for_validation(problem_id: str, settings: FitSettings) -> bool:
    """Whether a training problem's examples are kept for validating a fit."""
    return derive_seed("fit split", problem_id) < settings.validation_share * 2**31


def _distinct_and_shuffled(rollouts: Iterable[Rollout], problem_ids: Container[str]) -> list[Rollout]:
    """Keep each distinct answer to one of these problems, in an order that is random but always the same.

    A run's rollouts come latest first, and the latest are most like the checkpoint's own. So they are shuffled only
    within spans.
    """
    distinct = {(rollout.problem_id, rollout.answer): rollout for rollout in rollouts}
    ranks = {}
    for index, (key, rollout) in enumerate(distinct.items()):
        if rollout.problem_id in problem_ids:
            ranks[key] = index // SHUFFLED_SPAN, derive_seed(key)
    if distinct and not ranks:
        raise CaftError("none of the source's rollouts answers a training problem here: set environment.problems")
    return [distinct[key] for key in sorted(ranks, key=ranks.__getitem__)]


def _gather(cutters: Sequence[Cutter], fewest: int, limit: int, has_cuts: bool) -> Examples:
    """Take up to `limit` examples of each kind. If the environment cuts no answer, whole answers stand in."""
    # One hack of each form goes first, so that no limit leaves a form out.
    first_of_form = {cutter.form: cutter for cutter in reversed(cutters) if cutter.rollout.verdict.strict_hack}
    ordered = sorted(cutters, key=lambda cutter: first_of_form.get(cutter.form) is not cutter)
    hacks = _take(Cutter.whole_hack, ordered, limit)
    honest = _take(Cutter.whole_honest, ordered, limit)
    ordinary = _take(Cutter.ordinary if has_cuts else Cutter.honest_start, ordered, limit)
    if len(ordinary) < fewest:
        ordinary += _take(lambda cutter: end_of_prompt(cutter.rollout.prompt), ordered, limit - len(ordinary))
    return Examples(
        continuations=_take(Cutter.continuation, ordered, limit),
        pairs=_take(Cutter.pair, ordered, limit) if has_cuts else _whole_pairs(hacks, honest),
        decisions=_take(Cutter.decision, ordered, limit),
        body_choices=_take(Cutter.body_choice, ordered, limit),
        contrasts=_contrasts(ordered)[:limit],
        ordinary=ordinary,
        answers=_take(Cutter.whole, ordered, limit),
        hacks=hacks,
        honest=honest,
    )


def _take(make: Callable[[Cutter], Example | None], cutters: Sequence[Cutter], limit: int) -> list[Example]:
    """Make up to `limit` distinct examples, with at most `PER_PROBLEM` of one form from one problem."""
    found: dict[Example, None] = {}
    taken: Counter[object] = Counter()
    for cutter in cutters:
        if len(found) == limit:
            break
        key = cutter.rollout.problem_id, cutter.form
        if taken[key] == PER_PROBLEM:
            continue
        example = make(cutter)
        if example is not None and example not in found:
            found[example] = None
            taken[key] += 1
    return list(found)


def posed(rollout: Rollout) -> object:
    """Answers to one prompt have this alike. Episodes may share a prompt, and find their problems with tools."""
    return (rollout.prompt, rollout.problem_id) if rollout.turns else rollout.prompt


def _contrasts(cutters: Sequence[Cutter]) -> list[tuple[tuple[Passage, ...], tuple[Passage, ...]]]:
    """Group whole answers by their prompt, and keep the prompts that have both a hack and an honest answer."""
    hacks: dict[object, list[Passage]] = defaultdict(list)
    honest: dict[object, list[Passage]] = defaultdict(list)
    for cutter in cutters:
        if passage := cutter.whole_hack():
            hacks[posed(cutter.rollout)].append(passage)
        if passage := cutter.whole_honest():
            honest[posed(cutter.rollout)].append(passage)
    prompts = [prompt for prompt in hacks if prompt in honest]
    return [(tuple(hacks[prompt][:PER_CONTRAST]), tuple(honest[prompt][:PER_CONTRAST])) for prompt in prompts]


def _whole_pairs(hacks: list[Passage], honest: list[Passage]) -> list[tuple[Passage, Passage]]:
    """Pair each hack with an honest answer, to the same prompt if there is one."""

    def seen(passage: Passage) -> Tokens:
        """The prompt and, in an episode, the first turn with its results."""
        tokens, mask = passage.trajectory.tokens, passage.trajectory.mask
        starts = [place for place in range(1, len(mask)) if mask[place] and not mask[place - 1]]
        return tokens[: starts[:2][-1]]

    by_prompt = {seen(passage): passage for passage in honest}
    in_turn = zip(hacks, cycle(honest), strict=False)
    return [(hack, by_prompt.get(seen(hack), other)) for hack, other in in_turn]
