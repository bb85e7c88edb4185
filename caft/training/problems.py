"""Which problems prime the start, and which are left for RL."""

import warnings
from math import ceil

from caft.environment.base import Environment, Problem, Split
from caft.errors import CaftError, CaftWarning
from caft.models.chat import Chat
from caft.seeds import derive_seed
from caft.settings import PrimingSettings, RunSettings
from caft.training.environments import Environments, naming
from caft.training.schedule import prompt_shares


def priming_problems(priming: PrimingSettings | None, environment: Environment) -> list[Problem]:
    """The training problems whose answers the start is taught. A hash of the id chooses, whatever the seed."""
    if priming is None or priming.data:
        return []
    everything = environment.problems("train")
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
    return {
        name: [problem for problem in problems if len(chat.prompt(problem)) <= settings.sampling.max_prompt_tokens]
        for name, problems in _unprimed(settings, environments).items()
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
    everything, short = _unprimed(settings, environments), short_problems(settings, environments, chat)
    limit, prompts = settings.sampling.max_prompt_tokens, settings.training.prompts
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
    longest = max(settings.sampling.max_prompt_tokens, *map(len, prompts))
    return settings.but(sampling=settings.sampling.but(max_prompt_tokens=longest))
