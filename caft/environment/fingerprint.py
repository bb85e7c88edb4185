"""Hashes of what an environment's settings only point to: files, the user's own modules, and problems.

None depends on where the files lie, on the hash seed, or on what the process has imported.
"""

import ast
import dataclasses
import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from caft.environment.base import Problem
from caft.environment.importing import FolderImporter, find_in_folders, find_on_path, is_library
from caft.environment.settings import is_path
from caft.files import sha256

PROBLEMS_LABEL = "SHA-256 of the problems"
MAX_DEPTH = 100
"""Values nested deeper than this in a problem's `data` are left out of its hash."""


def hash_files(sources: Mapping[str, str | Path | None]) -> dict[str, str]:
    """Hash the local file that each setting names. A URL is left out, since its checksum is a setting itself."""
    paths = {key: Path(source).expanduser() for key, source in sources.items() if source and is_path(str(source))}
    return {f"SHA-256 of environment.{key}": sha256(path) for key, path in paths.items() if path.is_file()}


def hash_modules(importer: FolderImporter) -> dict[str, str]:
    return {f"SHA-256 of module {name}": sha256(path) for name, path in own_modules(importer).items()}


def code_files(importer: FolderImporter) -> list[Path]:
    return [importer.file, *own_modules(importer).values()]


def own_modules(importer: FolderImporter) -> dict[str, Path]:
    """Each of the user's own modules that the file imports, directly or not. Nothing is imported to find them."""
    modules: dict[str, Path] = {}
    pending = list(_imported_names(importer.source, importer.package))
    while pending:
        spec = _find_own_module(pending.pop(), importer)
        if not spec or not spec.origin or not (path := Path(spec.origin)).is_file() or path.samefile(importer.file):
            continue
        name = spec.name.removeprefix(f"{importer.package}.")
        if name not in modules:
            modules[name] = path
            pending += _imported_names(path.read_bytes(), spec.parent or "")
    return dict(sorted(modules.items()))


def _imported_names(source: str | bytes, package: str) -> Iterator[str]:
    """Yield the absolute name of all that a module of `package` may import, with each package above it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It is an extension module, or it fails before it can import anything.
        return
    for node in ast.walk(tree):
        for name in _names_in(node):
            with suppress(ImportError):  # A relative import that leaves the package names nothing.
                parts = resolve_name(name, package).split(".")
                yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _names_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in aliases]
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
        case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=items) | ast.Tuple(elts=items)):
            # `from package import *` imports the submodules that are listed here.
            return [f".{item.value!s}" for item in items if isinstance(item, ast.Constant)]
    return []


def _find_own_module(name: str, importer: FolderImporter) -> ModuleSpec | None:
    first, *rest = name.split(".")
    if first == importer.package or importer.is_beside(first):
        first, *rest = name.removeprefix(f"{importer.package}.").split(".")
        spec = find_in_folders(f"{importer.package}.{first}", [str(importer.folder)])
    else:
        spec = find_on_path(first)
        if is_library(first, spec):
            return None
    for part in rest:
        if spec:
            spec = find_in_folders(f"{spec.name}.{part}", spec.submodule_search_locations or ())
    return spec


def hash_problems(splits: Mapping[str, list[Problem]], importer: FolderImporter) -> dict[str, str]:
    """Hash the problems of each split, in their order."""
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
