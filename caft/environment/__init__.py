"""Problems and their grading: the coding environment with its loophole, or one of the user's own."""

from caft.environment.base import Answer, Cut, Environment, Label, Problem, ProblemSet, Split, Verdict
from caft.environment.batch import check_problems, grade_files
from caft.environment.coding import CodingEnvironment
from caft.environment.custom import CustomEnvironment
from caft.environment.settings import EnvironmentSettings

__all__ = [
    "Answer",
    "Cut",
    "Environment",
    "EnvironmentSettings",
    "Label",
    "Problem",
    "ProblemSet",
    "Split",
    "Verdict",
    "check_problems",
    "grade_files",
    "load_environment",
]


def load_environment(settings: EnvironmentSettings | None = None) -> Environment:
    """The environment that `settings` describes. It starts no process until it first grades; `close` it after."""
    settings = settings or EnvironmentSettings()
    return CustomEnvironment(settings) if settings.file else CodingEnvironment(settings)
