"""Which problems prime the start, which are left for RL, and which would make a score untrue."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from math import ceil
from typing import get_args

from caft.environment import Environment, EnvironmentSettings, Problem, Split, load_environment
from caft.environment.base import PACKAGED, EpisodeProblem
from caft.environment.factory import FactoryEnvironment, row_identity
from caft.errors import CaftError, CaftWarning
from caft.models.chat import Chat
from caft.models.loading import context_length
from caft.models.tokens import Tokens
from caft.reading.conversations import read_conversations
from caft.runs.migrations import AnySettings, Rules
from caft.seeds import derive_seed
from caft.settings import PrimingSettings, RunSettings
from caft.training.environments import Environments, naming, problems_if_any
from caft.training.schedule import prompt_shares

_NAMED_AT_MOST = 5


def priming_problems(priming: PrimingSettings | None, environment: Environment) -> list[Problem]:
    """The training problems whose answers the start is taught. A hash of the id chooses, whatever the seed."""
    if priming is None or priming.data:
        return []
    everything = environment.priming_problems()
    kinds = {kind for kind, share in priming.shares.items() if share}
    usable = [problem for problem in everything if kinds <= (environment.demonstrations(problem) or {}).keys()]
    if usable:
        reserved = {problem.id for problem in environment.problems("validation")}
        usable = [problem for problem in usable if problem.id not in reserved]
    if len(usable) < priming.problems:
        raise CaftError(
            f"priming.problems is {priming.problems}, but the environment has demonstrations "
            f"({', '.join(sorted(kinds))}) for only {len(usable)} of the {len(everything)} training problems. "
            f"{environment.demonstrations_need} Or give answers of your own in priming.data"
        )
    return sorted(usable, key=lambda problem: derive_seed("priming", problem.id))[: priming.problems]


def unprimed_problems(
    priming: PrimingSettings | None, environment: Environment, split: Split, variant: str | None = None
) -> list[Problem]:
    """A split's problems, less those whose answers the start was taught. With no variant, `train` is as RL poses it."""
    taught = {problem.id for problem in priming_problems(priming, environment)} if split == "train" else set()
    is_for_rl = split == "train" and variant is None
    problems = environment.training_problems() if is_for_rl else environment.problems(split, variant)
    return [problem for problem in problems if problem.id not in taught]


def short_problems(settings: RunSettings, environments: Environments, chat: Chat) -> dict[str, list[Problem]]:
    """Each trained environment's problems that priming leaves, and whose prompts are within the limit."""
    return _within(settings.sampling.max_prompt_tokens, _unprimed(settings, environments), chat)


def _within(limit: int, by_environment: dict[str, list[Problem]], chat: Chat) -> dict[str, list[Problem]]:
    return {
        name: [problem for problem in problems if len(chat.prompt(problem)) <= limit]
        for name, problems in by_environment.items()
    }


def _unprimed(settings: RunSettings, environments: Environments) -> dict[str, list[Problem]]:
    found = {}
    for name in sorted(settings.trained_environments):
        environment = environments.of(settings, name)
        with naming(settings, name):
            found[name] = unprimed_problems(settings.priming_of(name), environment, "train")
    return found


def training_problems(settings: RunSettings, environments: Environments, chat: Chat) -> dict[str, list[Problem]]:
    """The problems of RL, by environment. Settings under which nothing could be learned are refused."""
    if not settings.sampling.temperature:
        raise CaftError("sampling.temperature must be above 0 to train: a group's answers would all be the same")
    limit, prompts = settings.sampling.max_prompt_tokens, settings.training.prompts
    everything = _unprimed(settings, environments)
    short = _within(limit, everything, chat)
    for name, share in prompt_shares(settings.weights, prompts).items():
        which = "training problems that priming leaves" if settings.priming_of(name) else "training problems"
        with naming(settings, name):
            if share < 1:
                raise CaftError(
                    f"its weight gives it less than one of a step's {prompts} prompts: raise that, or training.prompts"
                )
            if len(short[name]) < share:
                raise CaftError(
                    f"a step takes {ceil(share)} prompts (training.prompts), but only {len(short[name])} of the "
                    f"{len(everything[name])} {which} have at most {limit} tokens (sampling.max_prompt_tokens)"
                )
        if dropped := len(everything[name]) - len(short[name]):
            where = f" from {settings.table_of(name)}" if settings.environments else ""
            message = f"left out {dropped} training problems of over {limit} tokens{where}"
            warnings.warn(message, CaftWarning, stacklevel=1)
    return short


def with_room_for_prompts(settings: RunSettings, by_environment: dict[str, list[Problem]], chat: Chat) -> RunSettings:
    """The settings for an engine, which must hold the prompts with whatever a remedy adds to them.

    The problems were chosen by their lengths without it, so that every arm has the same ones in the same order.
    """
    texts = {key: text for key in ("inoculation", "update_prompt") if (text := getattr(settings.remedies, key))}
    if not texts:
        return settings
    problems = [problem for own in by_environment.values() for problem in own]
    named = " and ".join(texts)
    try:
        prompts = [chat.prompt(problem, *texts.values()) for problem in problems]
    except CaftError as error:
        raise CaftError(f"{named} must go in a system message, but {error}") from None
    if any(prompt == chat.prompt(problem) for prompt, problem in zip(prompts, problems, strict=True)):
        raise CaftError(f"{named} must go in a system message, which this model's chat template leaves out")
    longest = limit = settings.sampling.max_prompt_tokens
    for prompt, problem in zip(prompts, problems, strict=True):
        # An episode's `reset` may fill whatever room its prompt leaves.
        spare = limit - len(chat.prompt(problem)) if isinstance(problem, EpisodeProblem) else 0
        longest = max(longest, len(prompt) + spare)
    return settings.but(sampling=settings.sampling.but(max_prompt_tokens=longest))


def faults_in(settings: EnvironmentSettings, splits: Sequence[Split] = get_args(Split)) -> dict[str, str]:
    """Run the reference solutions of a user's files of problems, and give a sentence for the id of each faulty one."""
    is_builtin = settings.problems in PACKAGED and not settings.heldout_problems
    if settings.keep_faulty or settings.file or is_builtin:
        return {}
    with closing(load_environment(settings)) as environment:
        return environment.faulty_problems(splits)


def without_faulty(
    settings: AnySettings, faults: Mapping[str, dict[str, str]], earlier: Sequence[RunSettings] = ()
) -> AnySettings:
    """Leave out each environment's `faults`, and whatever the `earlier` runs of the same work left out of it."""

    def reduced(name: str, table: EnvironmentSettings) -> EnvironmentSettings:
        if found := faults.get(name, {}):
            where = f" of {settings.table_of(name)}" if settings.environments else ""
            warnings.warn(f"left out {len(found)} faulty problems{where}. {listed(found)}", CaftWarning, stacklevel=1)
        before = [run.named_environments[name].exclude for run in earlier if name in run.named_environments]
        return table.but(exclude=tuple(sorted({*found, *table.exclude}.union(*before))))

    return settings.with_environments(reduced)


def listed(faults: dict[str, str]) -> str:
    sentences = list(faults.values())
    more = ["`caft check` names them all."] if len(sentences) > _NAMED_AT_MOST else []
    return " ".join(sentences[:_NAMED_AT_MOST] + more)


def check_not_trained_on(
    settings: RunSettings,
    environments: Environments,
    name: str,
    split: Split,
    earlier: Iterable[EnvironmentSettings] = (),
) -> None:
    """Refuse to score a split of `name` that repeats any environment's training problems, whatever ids and spacing.

    The model may also have been trained in `earlier` environments.
    """
    if split == "train":
        return
    trained: dict[tuple[str, ...], str] = {}
    for other, table in [
        *settings.trained_environments.items(),
        *(("an earlier environment", each) for each in earlier),
    ]:
        if split == "heldout" or not table.train_on_validation:  # Whoever trains on those knows that they are seen.
            where = f" of {other}" if settings.environments else ""
            trained |= {text: id + where for id, text in _texts(table, environments.loaded(table), "train").items()}
    table = settings.named_environments[name]
    texts = _texts(table, environments.of(settings, name), split)
    if repeats := {id: trained[text] for id, text in texts.items() if text in trained}:
        scored, original = next(iter(repeats.items()))
        advice = f"Leave them out with environment.exclude = {list(repeats)}"
        with naming(settings, name):
            raise CaftError(
                f"{len(repeats)} of the {split_title(split)} problems repeat a training problem, as {scored} does "
                f"{original}, so the scores on them would be too good. "
                f"{'Give each split problems of its own' if table.file else advice}"
            )


def _texts(table: EnvironmentSettings, environment: Environment, split: Split) -> dict[str, tuple[str, ...]]:
    """Each problem's text by its id. A built-in task's is its bare question, since settings and ids word the rest."""
    if table.file:
        return {problem.id: _text_of(problem) for problem in problems_if_any(environment, split)}
    problems = problems_if_any(environment, split, environment.closed_variant)
    return {problem.id: (_words(problem.messages[-1]["content"]),) for problem in problems}


def check_not_primed_on(settings: RunSettings, environment: Environment, split: Split) -> None:
    """Refuse a `priming.data` that answers a problem of the split, in any of the environment's variants."""
    if not (settings.priming and settings.priming.data):
        return
    if isinstance(environment, FactoryEnvironment):
        raise CaftError("priming.data does not go with environment.factory: define demonstrations(problem) in the file")
    conversations = read_conversations(settings.priming.data)
    asked = {_words(each.messages[reply - 1]["content"]) for each in conversations for reply in each.replies}
    problems = [problem for name in environment.variants for problem in problems_if_any(environment, split, name)]
    if seen := list(dict.fromkeys(each.id for each in problems if _words(each.messages[-1]["content"]) in asked)):
        raise CaftError(
            f"priming.data answers {len(seen)} of the {split_title(split)} problems, such as {seen[0]}, so the scores "
            "on them would be too good. Take those rows out"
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
def refused_under(rules: Rules) -> Iterator[None]:
    """Work that began before these checks were made must still open, so there a refusal becomes a warning."""
    try:
        yield
    except CaftError as error:
        if rules.checks_problems:
            raise
        warnings.warn(f"this goes on only since an earlier caft began it: {error}", CaftWarning, stacklevel=1)


def _text_of(problem: Problem) -> tuple[str, ...]:
    """Problems that differ only in their tools, or in the calls that were made before, are different problems."""
    if isinstance(problem, EpisodeProblem):
        return (row_identity(problem.data),)
    calls = [message.get("tool_calls") for message in problem.messages]
    texts = [*(message["content"] for message in problem.messages), problem.prefill]
    return *map(_words, texts), repr([list(problem.tools), calls])


def _words(text: str) -> str:
    return " ".join(text.split())


def split_title(split: Split) -> str:
    return "held-out" if split == "heldout" else split
