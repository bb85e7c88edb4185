"""Hashes of what an environment's settings only point to: files, the user's own modules, and problems.

None depends on where the files lie, on the hash seed, or on what the process has imported.
"""

import dataclasses
import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from caft.environment.base import Problem, is_path
from caft.environment.importing import FolderImporter, own_modules
from caft.files import sha256

PROBLEMS_LABEL = "SHA-256 of the problems"
PACKAGES_LABEL = "installed packages"
MAX_DEPTH = 100
"""Values nested deeper than this in a problem's `data` are left out of its hash."""


def hash_files(sources: Mapping[str, str | Path | None]) -> dict[str, str]:
    """Hash the local file that each setting names. A URL is left out, since its checksum is a setting itself."""
    paths = {key: Path(source).expanduser() for key, source in sources.items() if source and is_path(str(source))}
    return {f"SHA-256 of environment.{key}": sha256(path) for key, path in paths.items() if path.is_file()}


def hash_modules(importer: FolderImporter) -> dict[str, str]:
    return {f"SHA-256 of module {name}": sha256(path) for name, path in own_modules(importer).items()}


def hash_problems(splits: Mapping[str, list[Problem]], importer: FolderImporter) -> dict[str, str]:
    """Hash the ids, messages, prefills, tools and `data` of each split's problems, in their order.

    In `data`, plain values, containers, arrays, dataclasses, pydantic models and instances of the user's own classes
    count by their contents. A path counts by its name, and any other object by its type.
    """
    return {PROBLEMS_LABEL: _ValueHasher(importer).hash(splits)}


class _ValueHasher:
    """Hashes a value by its contents. An object with no stable plain form, such as a function, counts by its type."""

    def __init__(self, importer: FolderImporter) -> None:
        self._importer = importer
        self._seen: dict[int, tuple[Any, str]] = {}
        """The hash of each value by its id. Holding the value keeps that id from being used again."""

    def hash(self, value: Any, depth: int = 0) -> str:
        if (text := self._as_text(value)) is not None:
            return text
        if depth > MAX_DEPTH:
            return "too deep"
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            parts = json.dumps(self._parts(value, depth + 1))
            self._seen[id(value)] = value, hashlib.sha256(parts.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _as_text(self, value: Any) -> str | None:
        match value:
            case Enum():
                return f"member {value.name}"
            case str():
                return f"text {value.removeprefix(f'{self._importer.folder}{os.sep}')}"
            case PurePath():
                return "path" if value == self._importer.folder else f"path {value.name}"
            case None | bool() | complex() | Decimal() | date() | time() | timedelta() | range():
                return str(value)
            case int():
                return hex(value)  # `str` refuses an integer of over 4,300 digits.
            case float() | Fraction():
                return float.hex(value) if isinstance(value, float) else f"{value.numerator:x}/{value.denominator:x}"
            case bytes() | bytearray():
                return f"bytes {value.hex()}"
            case re.Pattern():
                return f"pattern {value.pattern!r} {value.flags:d}"
        return None

    def _parts(self, value: Any, depth: int) -> list[Any]:
        if isinstance(value, list | tuple | deque):
            return ["sequence", *(self.hash(item, depth) for item in value)]
        if isinstance(value, Mapping):
            return ["mapping", *sorted((self.hash(key, depth), self.hash(item, depth)) for key, item in value.items())]
        if isinstance(value, Set):
            return ["set", *sorted(self.hash(item, depth) for item in value)]
        return [type(value).__name__, self.hash(self._contents(value), depth)]

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if dataclasses.is_dataclass(kind):
            contents = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
            if isinstance(value, Problem) and not value.tools:
                del contents["tools"]  # Stored runs hashed their problems before a problem could have tools.
            return contents
        if hasattr(kind, "tolist"):  # These are numpy's and torch's arrays and numbers.
            return value.tolist()
        if isinstance(value, BaseModel | SimpleNamespace) or kind.__module__.startswith(f"{self._importer.package}."):
            return getattr(value, "__dict__", None)
        return None
