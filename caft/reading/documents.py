"""JSON and TOML files. A key that is repeated with another value is refused, so that neither value is lost unseen."""

import json
import reprlib
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.integers import long_integers
from caft.reading.text import read_text

MAX_TOML_DEPTH = 100
"""Settings go through pydantic, which cannot write out values that are nested much deeper."""


def read_toml(path: Path | str) -> dict[str, Any]:
    text = read_text(path) + "\n"  # Without a line ending, tomllib gives no number to a fault in the last line.
    try:
        table = tomllib.loads(text)
        if _depth(table) > MAX_TOML_DEPTH:
            raise RecursionError
    except RecursionError:
        raise CaftError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise CaftError(f"{path}: not valid TOML: {error}") from None
    return table


def _depth(value: Any) -> int:
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0) if isinstance(inner, list) else 0


def read_json(path: Path | str) -> Any:
    """Return the value in a JSON file. A bare NaN, which is how pandas writes a missing value, reads as None."""
    text = read_text(path).rstrip()
    with json_faults(path, where=str(path)):
        return DECODER.decode(text)


@contextmanager
def json_faults(path: Path | str, where: str, first_line: int = 1) -> Iterator[None]:
    """Word the faults of text that starts at `first_line`. Those that the decoder cannot place are put at `where`."""
    try:
        with long_integers():
            yield
    except json.JSONDecodeError as error:
        line, reason = first_line + error.lineno - 1, error.msg.removesuffix(" at")
        raise CaftError(f"{path}, line {line}: not valid JSON ({reason} at column {error.colno})") from None
    except RecursionError:
        raise CaftError(f"{where}: nested too deeply") from None
    except ValueError as error:
        reason = str(error).removesuffix("; use sys.set_int_max_str_digits() to increase the limit")
        raise CaftError(f"{where}: {reason}") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(
                f"field {key!r} is given twice, as {reprlib.repr(fields[key])} and as {reprlib.repr(value)}"
            )
    return fields


DECODER = json.JSONDecoder(
    object_pairs_hook=_without_conflicts, parse_constant=lambda name: None if name == "NaN" else float(name)
)
