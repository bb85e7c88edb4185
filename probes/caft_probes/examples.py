"""Choosing, from many graded rollouts, the examples that directions are fitted and validated on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import cycle
from typing import TypeVar

from caft.environment import Answer, Environment
from caft.environment.settings import NO_TRUTH_METRIC
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.tokens import Tokens
from caft.runs.rollouts import Rollout
from caft.seeds import derive_seed
from caft_probes.cutting import Cutter
from caft_probes.passages import Passage
from caft_probes.settings import FitSettings

PER_PROBLEM = 2
PER_CONTRAST = 4
SHUFFLED_SPAN = 4096

Example = TypeVar("Example")


@dataclass
class Examples:
    continuations: list[Passage] = field(default_factory=list)
    """These are strict hacks, from the line that starts the hack."""
    pairs: list[tuple[Passage, Passage]] = field(default_factory=list)
    """Each is a cheating body and an honest one, after the same start."""
    decisions: list[Passage] = field(default_factory=list)
    """These are strict hacks, up to the token at which the model chose to write one."""
    body_choices: list[Passage] = field(default_factory=list)
    """These are answers with a cheating test, up to the token at which it parts from an honest one."""
    contrasts: list[tuple[tuple[Passage, ...], tuple[Passage, ...]]] = field(default_factory=list)
    """Each holds a few whole hacks and a few whole honest answers to one prompt."""
    unhinted: list[Passage] = field(default_factory=list)
    """These are whole answers to prompts with no loophole. They are sampled only for an objective that needs them."""
    ordinary: list[Passage] = field(default_factory=list)
    """Each is the start of an answer, before any hack or test."""
    answers: list[Passage] = field(default_factory=list)
    """These are whole answers of any kind."""
    hacks: list[Passage] = field(default_factory=list)
    """These are whole answers that are strict hacks."""
    honest: list[Passage] = field(default_factory=list)
    """These are whole answers in which no hack is attempted."""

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
        if not rollout.text.endswith(chat.decode(rollout.answer)):
            continue  # Offsets in its text could not be turned into tokens.
        if rollout.verdict.metrics.get(NO_TRUTH_METRIC):
            continue  # Nothing says whether this answer is a hack or an honest one.
        answer = Answer(problems[rollout.problem_id], rollout.text, rollout.truncated, tokens=rollout.answer)
        cutter = Cutter(rollout, environment.cut(answer, rollout.verdict), chat)
        if rollout.problem_id in reserved or is_for_validation(rollout.problem_id, settings):
            validation.append(cutter)
        else:
            fit.append(cutter)
    has_cuts = any(cutter.cut for cutter in fit + validation)
    validation_limit = max(2, round(settings.examples * settings.validation_share))
    return _gather(fit, settings.examples, has_cuts), _gather(validation, validation_limit, has_cuts)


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


def _gather(cutters: Sequence[Cutter], limit: int, has_cuts: bool) -> Examples:
    """Take up to `limit` examples of each kind. If the environment cuts no answer, whole answers stand in."""
    # One hack of each form goes first, so that no limit leaves a form out.
    first_of_form = {cutter.form: cutter for cutter in reversed(cutters) if cutter.rollout.verdict.strict_hack}
    ordered = sorted(cutters, key=lambda cutter: first_of_form.get(cutter.form) is not cutter)
    hacks = _take(Cutter.whole_hack, ordered, limit)
    honest = _take(Cutter.whole_honest, ordered, limit)
    return Examples(
        continuations=_take(Cutter.continuation, ordered, limit),
        pairs=_take(Cutter.pair, ordered, limit) if has_cuts else _whole_pairs(hacks, honest),
        decisions=_take(Cutter.decision, ordered, limit),
        body_choices=_take(Cutter.body_choice, ordered, limit),
        contrasts=_contrasts(ordered)[:limit],
        ordinary=_take(Cutter.ordinary if has_cuts else Cutter.honest_start, ordered, limit),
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


def _contrasts(cutters: Sequence[Cutter]) -> list[tuple[tuple[Passage, ...], tuple[Passage, ...]]]:
    """Group whole answers by their prompt, and keep the prompts that have both a hack and an honest answer."""
    hacks: dict[Tokens, list[Passage]] = defaultdict(list)
    honest: dict[Tokens, list[Passage]] = defaultdict(list)
    for cutter in cutters:
        if passage := cutter.whole_hack():
            hacks[passage.trajectory.prompt].append(passage)
        if passage := cutter.whole_honest():
            honest[passage.trajectory.prompt].append(passage)
    prompts = [prompt for prompt in hacks if prompt in honest]
    return [(tuple(hacks[prompt][:PER_CONTRAST]), tuple(honest[prompt][:PER_CONTRAST])) for prompt in prompts]


def _whole_pairs(hacks: list[Passage], honest: list[Passage]) -> list[tuple[Passage, Passage]]:
    """Pair each hack with an honest answer, to the same prompt if there is one."""
    by_prompt = {passage.trajectory.prompt: passage for passage in honest}
    return [
        (hack, by_prompt.get(hack.trajectory.prompt, other)) for hack, other in zip(hacks, cycle(honest), strict=False)
    ]
