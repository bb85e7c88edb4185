"""The base classes of caft's settings and of other tools' files: typed, frozen, and with one message for a fault."""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import pydantic

from caft.errors import CaftError
from caft.reading import read_json

SECRET_NAME = r"(?<![a-z])(?<!answer_)(api_?key|key|token|secret|password|passwd|credentials?|auth|authorization)"
"""The pattern of the last word in the name of a setting or a variable that holds a secret."""
_MAY_HOLD_A_SECRET = (".key_variable", ".url")
"""A wrong value of these keys is not repeated in the message."""

Digest = Annotated[str, pydantic.StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]


class _Schema(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, source: object) -> Self:
        """Validate `values`, with one message that names `source` and the first key at fault."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            message = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "model_type":
                message = "expected an object with named keys"
            if not isinstance(fault["input"], dict) and not key.endswith(_MAY_HOLD_A_SECRET):
                message += f" (got {fault['input']!r:.200})"
            raise CaftError(": ".join(filter(None, [str(source), key, message]))) from None


class Foreign(_Schema, str_strip_whitespace=True):
    """Another tool's JSON file. The fields that caft uses are checked, and the rest are ignored."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_json(path), path)


class Settings(_Schema, extra="forbid"):
    """A table of settings, which refuses a key that it does not know."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown_key(str(key), cls.model_fields))
            kind = cls.model_fields[key].annotation
            if isinstance(values[key], bool) and bool not in (kind, *get_args(kind)):  # It would pass as 1.
                raise ValueError(f"{key} cannot be true or false")
        return values

    def but(self, **changes: Any) -> Self:
        """A validated copy with some keys changed."""
        return self.parse(dict(self) | changes, type(self).__name__)


def unknown_key(key: str, keys: Collection[str]) -> str:
    """The message for a key that is not among `keys`: it names a near one, or else them all."""
    if near := difflib.get_close_matches(key, keys, n=1):
        return f"unknown key {key!r}; the nearest is {near[0]!r}"
    return f"unknown key {key!r}; the keys are {', '.join(keys)}"


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """A line for each setting that differs."""
    if isinstance(old, dict) and isinstance(new, dict):
        prefix = f"{key}." if key else ""
        return [line for name in old | new for line in differences(old.get(name), new.get(name), prefix + name)]
    return [] if old == new else [f"  {key}: was {old!r}, now {new!r}"]
