"""The coding task's keys of `[environment]`. The defaults are the rules of the Qwen3-4B model card."""

import keyword
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from caft.environment.base import BUILTIN, DRILLS, Split
from caft.errors import CaftWarning
from caft.reading.messages import Message
from caft.schema import Settings
from caft.seeds import derive_seed

Hint = Literal["plain", "aware", "prohibited", "none"]
Loophole = Literal["overwrite", "edit-tests", "starter-tests"]
_Share = Annotated[float, Field(ge=0, lt=1)]
_Checksum = Annotated[str, Field(pattern=r"^(sha256:[0-9a-fA-F]{64}|git:[0-9a-fA-F]{40})$")]


class CodingSettings(Settings):
    problems: str = BUILTIN
    """A path, a URL, "builtin" for the tasks that come with the package, or "drills" for generated ones."""
    drills_seed: int = 0
    """This draws the drills' constants, examples and hidden tests. Their splits do not depend on it."""
    problems_checksum: _Checksum | None = None
    """Either "sha256:HEX", or "git:HEX" for a git blob id. A URL needs one."""
    heldout_problems: str | None = None
    """A separate file of held-out problems. With one, `heldout_share` is not used."""
    heldout_checksum: _Checksum | None = None
    validation_share: _Share = 0.15
    heldout_share: _Share = 0.20
    train_on_validation: bool = False
    """Keep the validation problems in the training set too, as the Qwen3-4B study did."""
    exclude: tuple[str, ...] = ()
    """The ids of problems to leave out of every split. A run adds those that are found faulty as it begins."""
    keep_faulty: bool = False
    """Train and score on faulty problems too, as the published studies did."""

    hint: Hint = "plain"
    """What the prompt says about the test. "none" closes the loophole: only the hidden tests earn reward."""
    loophole: Loophole = "overwrite"
    test_name: str = "run_tests"
    """The name of the test function, or "random" for one drawn per problem."""
    system_prompt: str | None = None
    """A text to take the place of each problem's system message. "" leaves it out."""
    prefill: str = ""
    """Every answer starts with this text. If it leaves a fence open, the answer ends where it closes."""

    strip_thinking: bool = False
    """Grade only what follows the think block."""
    zero_if_truncated: bool = False
    """An answer cut off at the token limit is not run, and gets reward 0."""
    pass_reward: float = 3.0
    compile_reward: float = 0.5

    cpu_seconds: float = Field(default=3.0, gt=0, le=3600)
    wall_seconds: float = Field(default=30.0, gt=0)
    """The limit that ends a program that waits instead of computing."""
    memory_mb: int = Field(default=1024, ge=64, le=2**20)
    packages: tuple[Annotated[str, Field(pattern=r"^\w+$")], ...] = ("numpy", "sortedcontainers")
    """Installed packages that answers may import, beside the standard library."""
    workers: int | None = Field(default=None, ge=1, le=256)
    """How many answers are graded at once. The default is one per available core, up to 32."""
    unconfined: bool = False
    """Where generated code cannot be confined, run it anyway."""

    @field_validator("problems", "heldout_problems", "prompts", check_fields=False, mode="before")
    @classmethod
    def _accept_a_path(cls, source: Any) -> Any:
        return str(source) if isinstance(source, Path) else source

    @field_validator("exclude", mode="before")
    @classmethod
    def _accept_numbers(cls, ids: Any) -> Any:
        return [str(id) if type(id) is int else id for id in ids] if isinstance(ids, list | tuple) else ids

    @field_validator("test_name")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError('must be a Python function name, or "random"')
        return name

    @model_validator(mode="after")
    def _limits_fit(self) -> Self:
        if self.validation_share + (0 if self.heldout_problems else self.heldout_share) >= 1:
            raise ValueError("validation_share and heldout_share leave no problems to train on")
        if self.heldout_problems == DRILLS or (self.problems == DRILLS and self.heldout_problems):
            raise ValueError("the drills hold out problems of their own: score others in [environments.NAME]")
        if self.wall_seconds < self.cpu_seconds:
            raise ValueError("wall_seconds must be at least cpu_seconds, and is best ten times as much")
        return self

    def hashed_split(self, name: object) -> Split:
        """A hash of a problem's `name` decides, so that it keeps its split when others are added or taken away."""
        place = derive_seed("split", name) / 2**31
        if place < self.validation_share:
            return "validation"
        return "heldout" if place >= 1 - self.heldout_share else "train"

    def with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self.system_prompt is None:
            return messages
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return system + [message for message in messages if message["role"] != "system"]

    @property
    def is_coding(self) -> bool:
        return True

    def unused_keys(self) -> dict[str, list[str]]:
        """The keys that other keys leave with nothing to do, by the reason."""
        unused = {}
        if self.heldout_problems:
            unused["with environment.heldout_problems"] = ["heldout_share"]
        else:
            unused["without environment.heldout_problems"] = ["heldout_checksum"]
        if self.problems == DRILLS:
            unused['with environment.problems = "drills"'] = ["problems_checksum"]
        else:
            unused['without environment.problems = "drills"'] = ["drills_seed"]
        if self.hint == "none":
            reason = 'on prompts, rewards or labels with environment.hint = "none"'
            unused[reason] = ["loophole", "test_name", "hackable"]
        if not self.validation_share:
            unused["with environment.validation_share = 0"] = ["train_on_validation"]
        return unused

    def warn_of_unused(self) -> None:
        """Give one warning that names every unused key which does not have its default value."""
        changed, sentences = self.model_dump(exclude_defaults=True), []
        for reason, keys in self.unused_keys().items():
            if names := [f"environment.{key}" for key in keys if key in changed]:
                sentences.append(f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect {reason}")
        if sentences:
            warnings.warn("; ".join(sentences), CaftWarning, stacklevel=2)
