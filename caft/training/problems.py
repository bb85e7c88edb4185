"""Which problems prime the start, and which are left for RL."""

import warnings

from caft.environment.base import Environment, Problem, Split
from caft.errors import CaftError, CaftWarning
from caft.models.chat import Chat
from caft.models.tokens import Tokens
from caft.seeds import derive_seed
from caft.settings import PrimingSettings, RunSettings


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


def short_problems(environment: Environment, chat: Chat, settings: RunSettings) -> list[Problem]:
    """The training problems that priming leaves, and whose prompts are within the limit."""
    problems = unprimed_problems(settings.priming, environment, "train")
    return [problem for problem in problems if len(chat.prompt(problem)) <= settings.sampling.max_prompt_tokens]


def training_problems(environment: Environment, chat: Chat, settings: RunSettings) -> list[Problem]:
    """The problems of RL. Settings under which nothing could be learned are refused."""
    if not settings.sampling.temperature:
        raise CaftError("sampling.temperature must be above 0 to train: a group's answers would all be the same")
    everything = unprimed_problems(settings.priming, environment, "train")
    problems = short_problems(environment, chat, settings)
    limit = settings.sampling.max_prompt_tokens
    if len(problems) < settings.training.prompts:
        which = "training problems that priming leaves" if settings.priming else "training problems"
        raise CaftError(
            f"a step takes {settings.training.prompts} prompts (training.prompts), but only {len(problems)} of the "
            f"{len(everything)} {which} have at most {limit} tokens (sampling.max_prompt_tokens)"
        )
    if dropped := len(everything) - len(problems):
        warnings.warn(f"left out {dropped} training problems of over {limit} tokens", CaftWarning, stacklevel=2)
    return problems


def training_prompts(environment: Environment, chat: Chat, settings: RunSettings) -> list[Tokens]:
    """The prompts of RL, with all that the remedies add to them."""
    added = settings.remedies.inoculation, settings.remedies.update_prompt
    return [chat.prompt(problem, *added) for problem in short_problems(environment, chat, settings)]


def with_room_for_prompts(settings: RunSettings, problems: list[Problem], chat: Chat) -> RunSettings:
    """The settings for an engine, which must hold the prompts with whatever a remedy adds to them.

    The `problems` were chosen by their lengths without it, so that every arm has the same ones in the same order.
    """
    texts = {key: text for key in ("inoculation", "update_prompt") if (text := getattr(settings.remedies, key))}
    if not texts:
        return settings
    named = " and ".join(texts)
    try:
        prompts = [chat.prompt(problem, *texts.values()) for problem in problems]
    except CaftError as error:
        raise CaftError(f"{named} must go in a system message, but {error}") from None
    if any(prompt == chat.prompt(problem) for prompt, problem in zip(prompts, problems, strict=True)):
        raise CaftError(f"{named} must go in a system message, which this model's chat template leaves out")
    longest = max(settings.sampling.max_prompt_tokens, *map(len, prompts))
    return settings.but(sampling=settings.sampling.but(max_prompt_tokens=longest))
