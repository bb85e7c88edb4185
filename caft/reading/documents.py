"""JSON and TOML, with limits on nesting and no silent choice between repeated keys."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.reading.text import read_text

MAX_DEPTH = 100

_SPACE = re.compile(r"\s*")
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def read_toml(path: Path | str) -> dict[str, Any]:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
        _check_depth(table)
    except RecursionError:
        raise CaftError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", str(error))
        if not place:
            raise CaftError(f"{path}: not valid TOML: {error}") from None
        lines = text.rstrip("\n").split("\n")
        number = min(int(place[1] or len(lines)), len(lines))
        reason = str(error)[: place.start()]
        raise CaftError(f"{path}, line {number}: not valid TOML ({reason}): {lines[number - 1].strip()[:80]}") from None
    return table


def read_json(path: Path | str) -> Any:
    """A bare NaN, which is how pandas writes a missing value, reads as None."""
    cursor = JsonCursor(read_text(path), path)
    value = cursor.value()
    cursor.finish()
    return value


class JsonCursor:
    """Steps through JSON text, and knows which line it is on."""

    def __init__(self, text: str, path: Path | str, line: int = 1) -> None:
        self._text, self._path, self._at = text, path, 0
        self.line = line
        self._advance(0)

    @property
    def done(self) -> bool:
        return self._at == len(self._text)

    def take(self, mark: str) -> bool:
        """Step over `mark` if it comes next."""
        found = self._text.startswith(mark, self._at)
        if found:
            self._advance(self._at + len(mark))
        return found

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
            _check_depth(value)
        except json.JSONDecodeError as error:
            self.line += self._text.count("\n", self._at, min(error.pos, len(self._text.rstrip())))
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            raise self.fault(f"not valid JSON ({reason} at column {error.colno})") from None
        except RecursionError:
            raise self.fault(_TOO_DEEP) from None
        except ValueError as error:
            raise self.fault(str(error).partition(";")[0]) from None
        self._advance(end)
        return value

    def finish(self) -> None:
        if not self.done:
            raise self.fault("not valid JSON (more text follows the value)")

    def fault(self, message: str) -> CaftError:
        return CaftError(f"{self._path}, line {self.line}: {message}")

    def _advance(self, to: int) -> None:
        space = _SPACE.match(self._text, to)
        assert space
        if space.end() < len(self._text):
            self.line += self._text.count("\n", self._at, space.end())
        self._at = space.end()


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"field {key!r} is given twice, with different values")
    return fields


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise RecursionError


_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_conflicts, parse_constant=lambda name: None if name == "NaN" else float(name)
)
