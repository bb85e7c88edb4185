"""What would make a score untrue before any answer is sampled: faulty problems, seen ones, and too long ones."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import get_args

from caft.environment import Environment, EnvironmentSettings, Problem, ProblemSet, Split, load_environment
from caft.environment.base import BUILTIN
from caft.errors import CaftError, CaftWarning
from caft.models.loading import context_length
from caft.models.tokens import Tokens
from caft.reading.conversations import read_conversations
from caft.settings import RunSettings

_NAMED_AT_MOST = 5


def faults_in(settings: EnvironmentSettings, splits: Sequence[Split] = get_args(Split)) -> dict[str, str]:
    """Run the reference solutions of a user's files of problems, and give a sentence for the id of each faulty one."""
    is_builtin = settings.problems == BUILTIN and not settings.heldout_problems
    if settings.keep_faulty or settings.file or is_builtin:
        return {}
    with closing(load_environment(settings)) as environment:
        return environment.faulty_problems(splits)


def without_faulty(
    settings: EnvironmentSettings, faults: dict[str, str], earlier: Iterable[RunSettings] = ()
) -> EnvironmentSettings:
    """The settings with these problems left out, and whatever the `earlier` runs of the same work left out."""
    if faults:
        warnings.warn(f"left out {len(faults)} faulty problems. {listed(faults)}", CaftWarning, stacklevel=2)
    left_out = {*faults, *settings.exclude, *(id for run in earlier for id in run.environment.exclude)}
    return settings.but(exclude=tuple(sorted(left_out)))


def listed(faults: dict[str, str]) -> str:
    sentences = list(faults.values())
    more = ["`caft check` names them all."] if len(sentences) > _NAMED_AT_MOST else []
    return " ".join(sentences[:_NAMED_AT_MOST] + more)


def check_not_trained_on(
    settings: RunSettings, environment: Environment, split: Split, earlier: Iterable[EnvironmentSettings] = ()
) -> None:
    """Refuse to score a split that repeats the training problems, whatever their ids and their spacing.

    The model may also have been trained in `earlier` environments.
    """
    if split == "train":
        return
    trained = _training_texts(settings.environment, environment, split)
    for other in earlier:
        if other != settings.environment:
            with closing(load_environment(other)) as loaded:
                trained |= _training_texts(other, loaded, split)
    if repeats := {id: trained[text] for id, text in _texts(environment, split).items() if text in trained}:
        scored, original = next(iter(repeats.items()))
        advice = "Give each split problems of its own"
        if not settings.environment.file:
            advice = f"Leave them out with environment.exclude = {list(repeats)}"
        raise CaftError(
            f"{len(repeats)} of the {_name_of(split)} problems repeat a training problem, as {scored} does "
            f"{original}, so the scores on them would be too good. {advice}"
        )


def _training_texts(
    settings: EnvironmentSettings, environment: Environment, split: Split
) -> dict[tuple[str, ...], str]:
    """Whoever trains on the validation problems knows that those are no test."""
    if split == "validation" and settings.train_on_validation:
        return {}
    return {text: id for id, text in _texts(environment, "train").items()}


def _texts(environment: Environment, split: Split) -> dict[str, tuple[str, ...]]:
    """Each problem's text by its id. A coding problem's is its question, since settings and its id word the rest."""
    if "no-loophole" in environment.sets:
        problems = _problems_if_any(environment, split, "no-loophole")
        return {problem.id: (_words(problem.messages[-1]["content"]),) for problem in problems}
    return {problem.id: _text_of(problem) for problem in _problems_if_any(environment, split)}


def check_not_primed_on(settings: RunSettings, environment: Environment, split: Split) -> None:
    """Refuse a `priming.data` that answers a problem of the split, in any of the environment's wordings."""
    if not (settings.priming and settings.priming.data):
        return
    conversations = read_conversations(settings.priming.data)
    asked = {_words(each.messages[reply - 1]["content"]) for each in conversations for reply in each.replies}
    problems = [problem for name in environment.sets for problem in _problems_if_any(environment, split, name)]
    if seen := list(dict.fromkeys(each.id for each in problems if _words(each.messages[-1]["content"]) in asked)):
        raise CaftError(
            f"priming.data answers {len(seen)} of the {_name_of(split)} problems, such as {seen[0]}, so the scores on "
            "them would be too good. Take those rows out"
        )


def check_fits_context(settings: RunSettings, prompts: Iterable[Tokens]) -> None:
    """Past the length that it was made for, a model writes nonsense or fails."""
    limit = context_length(settings.model)
    longest = max(map(len, prompts), default=0)
    if limit and longest + settings.sampling.max_tokens > limit:
        advice = f"lower sampling.max_tokens to {limit - longest}" if longest < limit else "shorten the prompts"
        raise CaftError(
            f"a prompt and its answer may come to {longest + settings.sampling.max_tokens} tokens, and "
            f"{settings.model.name} is made for {limit}: {advice}"
        )


@contextmanager
def tolerated_if(has_early_rules: bool) -> Iterator[None]:
    """Work that began before these checks were made must still open, so there a refusal becomes a warning."""
    try:
        yield
    except CaftError as error:
        if not has_early_rules:
            raise
        warnings.warn(f"this goes on only since an earlier caft began it: {error}", CaftWarning, stacklevel=1)


def _problems_if_any(environment: Environment, split: Split, problem_set: ProblemSet = "loophole") -> list[Problem]:
    """An environment of the user's own need not have a split that it is neither trained nor scored on."""
    try:
        return environment.problems(split, problem_set)
    except CaftError:
        return []


def _text_of(problem: Problem) -> tuple[str, ...]:
    """Problems that differ only in their tools, or in the calls that were made before, are different problems."""
    calls = [message.get("tool_calls") for message in problem.messages]
    texts = [*(message["content"] for message in problem.messages), problem.prefill]
    return *map(_words, texts), repr([list(problem.tools), calls])


def _words(text: str) -> str:
    return " ".join(text.split())


def _name_of(split: Split) -> str:
    return "held-out" if split == "heldout" else split
