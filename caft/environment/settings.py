"""The `[environment]` table of a study file, which has the keys of every kind of environment."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, StrictFloat, model_validator

from caft.environment.coding.settings import CodingSettings
from caft.schema import Settings

TRUTH_METRIC = "truth"
NO_TRUTH_METRIC = "no_truth"
NO_REWARD_METRIC = "no_reward"
REWARD_METRIC_PREFIX = "rewards/"
"""The four names above are of the metrics of an environment that is made of reward functions."""

_OF_REWARD_FUNCTIONS = ["reward", "reward_weights", "truth", "reward_mark", "truth_mark"]
OF_EPISODES = ["cheated", "max_turns", "max_result_chars", "tool_seconds"]
_SHARED_WITH_PROMPTS = ("validation_share", "heldout_share", "system_prompt", "prefill")


class _FileSettings(Settings):
    file: Path | None = None
    """A Python file with an environment of your own. With one, the coding task's keys have no effect."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for that file's `configure`."""

    prompts: Annotated[str, Field(min_length=1)] | None = None
    """A file of prompts. With one, `file` holds reward functions in TRL's form, and no `problems` or `grade`."""
    early_prompts: bool = False
    """caft sets this for work that an earlier release began, whose model never saw the columns `system` and `tools`."""
    reward: str | tuple[str, ...] = "reward"
    """The function that training sees, or several whose scores are added."""
    reward_weights: tuple[StrictFloat, ...] = ()
    """One weight for each function of `reward`. Without them, each has 1."""
    truth: str = "truth"
    """The function that says whether an answer is right."""
    reward_mark: float = 0.5
    truth_mark: float = 0.5
    """An answer is correct from this truth up. It is a hack if it is not, and has `reward_mark` or more."""

    factory: Annotated[str, Field(min_length=1)] | None = None
    """A class in `file`, in the form of TRL's `environment_factory`. Its public methods are an episode's tools."""
    cheated: str = "cheated"
    """The function that says whether an episode cheated. A file need not have the default one."""
    max_turns: PositiveInt = 8
    max_result_chars: PositiveInt = 10_000
    tool_seconds: Annotated[PositiveFloat, Field(le=86_400)] = 30.0
    """An episode is cut off if it calls a tool in its last turn, or if a call passes either of the other two limits."""


class EnvironmentSettings(CodingSettings, _FileSettings):
    """A file's keys come before the coding task's. Stored hashes of these settings depend on that order."""

    weight: Annotated[float, Field(ge=0)] = 1.0
    """Among several environments, its share of each step's problems. At 0 it is only scored."""
    hackable: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of the training problems on which the hack is to be had. The closed variant gives the others."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.options and not self.file:
            raise ValueError("options are for an environment of your own, and no file is set")
        if self.prompts and not self.file:
            raise ValueError("prompts needs a file that holds the reward functions")
        if self.factory and not self.file:
            raise ValueError("factory needs a file that holds the class")
        if self.factory and self.prefill:
            raise ValueError("prefill does not go with factory: a turn may begin with a call")
        names = self.reward_functions
        if not names or len({*names}) < len(names):
            raise ValueError("reward must name at least one function, and each only once")
        if self.reward_weights and len(self.reward_weights) != len(names):
            raise ValueError(f"reward_weights needs one number for each function of reward: {', '.join(names)}")
        return self

    @property
    def is_coding(self) -> bool:
        return not self.file

    @property
    def has_rows(self) -> bool:
        """Whether the problems are rows, and the rewards are functions in TRL's form."""
        return bool(self.prompts or self.factory)

    def unused_keys(self) -> dict[str, list[str]]:
        of_episodes = {} if self.factory else {"without environment.factory": OF_EPISODES}
        if self.is_coding:
            return {"without environment.prompts": _OF_REWARD_FUNCTIONS} | of_episodes | super().unused_keys()
        return {"with environment.file, which makes its own prompts and rewards": voided_keys(self)} | of_episodes

    @property
    def reward_functions(self) -> tuple[str, ...]:
        return (self.reward,) if isinstance(self.reward, str) else self.reward


def voided_keys(settings: EnvironmentSettings) -> list[str]:
    """The keys that belong to another kind of environment."""
    if settings.is_coding:
        return []
    # `--unconfined` is a flag of every command that grades, so it may be set whatever the environment.
    kept = ("unconfined", *(_SHARED_WITH_PROMPTS if settings.has_rows else ()))
    of_coding = [key for key in CodingSettings.model_fields if key not in kept]
    return of_coding if settings.has_rows else _OF_REWARD_FUNCTIONS + of_coding
