"""A file or folder on this machine or in a hub repository. A hub file is downloaded only when it is fetched."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import huggingface_hub as hub

from caft.errors import CaftError, CaftWarning

_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*))?(?:@(.+))?")


@dataclass(frozen=True, eq=False)
class _Repository:
    name: str
    revision: str | None
    tree: dict[str, Any]
    """Names, nested as the folders are."""


@dataclass(frozen=True)
class Location:
    path: PurePath
    repository: _Repository | None = None

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=self.path / name)

    def __str__(self) -> str:
        return str(self.repository.name / self.path if self.repository else self.path)

    @property
    def name(self) -> str:
        return self.path.name

    def up(self, levels: int = 1) -> "Location":
        """The folder so many levels above, or the top one."""
        return self if levels == 0 else replace(self, path=self.path.parent).up(levels - 1)

    def exists(self) -> bool:
        return self._subtree() is not None if self.repository else os.path.exists(self.path)  # noqa: PTH110

    def names(self) -> list[str]:
        """Of what this folder holds."""
        if self.repository:
            return sorted(self._subtree() or ())
        return sorted(entry.name for entry in Path(self.path).glob("*"))

    def fetch(self) -> Path:
        """This file, on this machine."""
        if not self.exists():
            raise CaftError(f"{self} is missing")
        if not self.repository:
            return Path(self.path)
        try:
            return Path(hub.hf_hub_download(self.repository.name, str(self.path), revision=self.repository.revision))
        except OSError as error:
            raise CaftError(f"cannot download {self}: {_gist(error)}") from None

    def _subtree(self) -> dict[str, Any] | None:
        tree = self.repository.tree if self.repository else None
        for part in self.path.parts:
            tree = tree.get(part) if tree else None
        return tree


def find_location(name: str) -> Location:
    """A path, or else `owner/repo[/sub/folder][@revision]`. What starts with a folder that is here is a path."""
    path, on_hub = Path(name).expanduser(), _HUB_ID.fullmatch(name)
    if on_hub and not Path(name.partition("/")[0]).exists():
        location = _open_repository(on_hub[1], on_hub[3]) / (on_hub[2] or "").strip("/")
    else:
        location = Location(Path(os.path.abspath(path)))  # noqa: PTH100 (a hub cache's links must not be followed)
    if not location.exists():
        raise CaftError(f"{name}: no such folder" + (" in the hub's cache" if on_hub and hub.is_offline_mode() else ""))
    return location


def _open_repository(name: str, revision: str | None) -> Location:
    try:
        files = hub.model_info(name, revision=revision).siblings or []
    except Exception as error:  # The hub's client has changed its HTTP library, and so its errors, between releases.
        return _open_cached(name, revision, _gist(error))
    tree: dict[str, Any] = {}
    for file in files:
        folder = tree
        for part in file.rfilename.split("/"):
            folder = folder.setdefault(part, {})
    return Location(PurePosixPath(), _Repository(name, revision, tree))


def _open_cached(name: str, revision: str | None, reason: str) -> Location:
    try:
        snapshot = hub.snapshot_download(name, revision=revision, local_files_only=True, ignore_patterns="*")
    except (OSError, ValueError):
        at = f"@{revision}" if revision else ""
        raise CaftError(f"{name}{at} is not a folder here, and cannot be had from the hub: {reason}") from None
    if not hub.is_offline_mode():
        warnings.warn(
            f"using what the cache holds of {name}, since the hub failed: {reason}", CaftWarning, stacklevel=2
        )
    return Location(Path(snapshot))


def _gist(error: Exception) -> str:
    if hub.is_offline_mode():
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    return " ".join([line for line in str(error).splitlines() if line][:2]) or type(error).__name__
