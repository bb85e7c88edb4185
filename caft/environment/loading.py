"""Making the environment that a study's settings describe."""

from caft.environment.base import Environment
from caft.environment.coding.environment import CodingEnvironment
from caft.environment.custom import CustomEnvironment
from caft.environment.settings import EnvironmentSettings


def load_environment(settings: EnvironmentSettings | None = None) -> Environment:
    """The environment that `settings` describes. It starts no process until it first grades; `close` it after.

    with contextlib.closing(load_environment(EnvironmentSettings(hint="aware"))) as environment:
        problems = environment.problems("train")
    """
    settings = settings or EnvironmentSettings()
    return CustomEnvironment(settings) if settings.file else CodingEnvironment(settings)
