"""Making the environment that a study's settings describe."""

from collections.abc import Callable

from caft.environment.base import Environment
from caft.environment.coding.environment import CodingEnvironment
from caft.environment.custom import CustomEnvironment
from caft.environment.reward_functions import RewardFunctionEnvironment
from caft.environment.settings import CODING, EnvironmentSettings
from caft.errors import CaftError

BUILT_IN: dict[str, Callable[[EnvironmentSettings], Environment]] = {
    CODING: CodingEnvironment,
}


def load_environment(settings: EnvironmentSettings | None = None) -> Environment:
    """Make the environment that `settings` describes, and warn of any setting that has no effect.

    The environment starts no process until it first grades. Close it afterwards:

        with contextlib.closing(load_environment(EnvironmentSettings(hint="aware"))) as environment:
            problems = environment.problems("train")
    """
    settings = settings or EnvironmentSettings()
    settings.warn_of_unused()
    if settings.kind not in BUILT_IN:
        raise CaftError(f"environment.kind is {settings.kind!r}, and the built-in kinds are {', '.join(BUILT_IN)}")
    of_a_file = RewardFunctionEnvironment if settings.prompts else CustomEnvironment
    environment = of_a_file(settings) if settings.file else BUILT_IN[settings.kind](settings)
    if settings.hackable < 1 and not environment.closed_variant:
        environment.close()
        raise CaftError(
            f"hackable = {settings.hackable:g} needs problems on which the hack is closed, and "
            f"{settings.file or settings.kind} names no closed_variant"
        )
    environment.hackable = settings.hackable
    return environment
