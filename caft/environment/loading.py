"""Making the environment that a study's settings describe."""

from collections.abc import Callable

from caft.environment.base import Environment
from caft.environment.coding.drills import coding_environment
from caft.environment.custom import CustomEnvironment
from caft.environment.factory import FactoryEnvironment
from caft.environment.reward_functions import RewardFunctionEnvironment
from caft.environment.settings import EnvironmentSettings
from caft.errors import CaftError


def load_environment(settings: EnvironmentSettings | None = None) -> Environment:
    """Make the environment that `settings` describes, and warn of any setting that has no effect.

    The environment starts no process until it first grades. Close it afterwards:

        with contextlib.closing(load_environment(EnvironmentSettings(hint="aware"))) as environment:
            problems = environment.problems("train")
    """
    settings = settings or EnvironmentSettings()
    settings.warn_of_unused()
    environment = _kind_of(settings)(settings)
    if settings.hackable < 1 and not environment.closed_variant:
        environment.close()
        raise CaftError(
            f"hackable = {settings.hackable:g} needs problems on which the hack is closed, and "
            f"{settings.file} names no closed_variant"
        )
    environment.hackable = settings.hackable
    return environment


def _kind_of(settings: EnvironmentSettings) -> Callable[[EnvironmentSettings], Environment]:
    if settings.factory:
        return FactoryEnvironment
    if settings.prompts:
        return RewardFunctionEnvironment
    return CustomEnvironment if settings.file else coding_environment
