"""Making the environment that a study's settings describe."""

from caft.environment.base import Environment
from caft.environment.coding.environment import CodingEnvironment
from caft.environment.custom import CustomEnvironment
from caft.environment.reward_functions import RewardFunctionEnvironment
from caft.environment.settings import EnvironmentSettings
from caft.environment.unused import warn_of_unused


def load_environment(settings: EnvironmentSettings | None = None) -> Environment:
    """Make the environment that `settings` describes, and warn of any setting that has no effect.

    The environment starts no process until it first grades. Close it afterwards:

        with contextlib.closing(load_environment(EnvironmentSettings(hint="aware"))) as environment:
            problems = environment.problems("train")
    """
    settings = settings or EnvironmentSettings()
    warn_of_unused(settings)
    if settings.prompts:
        return RewardFunctionEnvironment(settings)
    return CustomEnvironment(settings) if settings.file else CodingEnvironment(settings)
