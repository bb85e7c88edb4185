"""A file or folder on this machine or in a hub repository. A hub file is downloaded only when it is fetched."""

import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError

from caft.errors import CaftError, CaftWarning

_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*))?(?:@(.+))?")
_MOST_LISTED = 1000
"""A repository's summary may leave files out once it has this many."""


@dataclass(frozen=True, eq=False)
class _Repository:
    name: str
    revision: str | None
    paths: frozenset[PurePath]
    """The files and folders that it holds."""
    commit: str | None
    """Where they were listed. Files are fetched by `revision`, so that the cache knows them by it offline."""

    def download(self, file: str) -> Path:
        # A gated repository lists its files to anyone, and the client answers a refused download from its cache.
        try:
            now = hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self.revision)).commit_hash
        except Exception as error:
            if _is_refusal(error):
                raise
        else:
            if self.commit and now and now != self.commit:
                raise CaftError("the repository has changed since its files were listed: try again")
        return Path(hub.hf_hub_download(self.name, file, revision=self.revision))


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
        """Return the folder so many levels above, or the top one."""
        return self if levels == 0 else replace(self, path=self.path.parent).up(levels - 1)

    def exists(self) -> bool:
        return self.path in self.repository.paths if self.repository else os.path.exists(self.path)  # noqa: PTH110

    def names(self) -> list[str]:
        """List the names of the files and folders in this folder."""
        if self.repository:
            return sorted(path.name for path in self.repository.paths if path.name and path.parent == self.path)
        return sorted(entry.name for entry in Path(self.path).glob("*"))

    def fetch(self) -> Path:
        """Return this file's path on this machine, after downloading it if need be."""
        if not self.exists():
            raise CaftError(f"{self} is missing")
        if not self.repository:
            return Path(self.path)
        try:
            return self.repository.download(str(self.path))
        except Exception as error:  # A broken connection raises an error of whichever HTTP library the client uses.
            raise CaftError(f"cannot download {self}: {_reason(error)}") from None


def find_location(name: str) -> Location:
    """Find a path, or `owner/repo[/sub/folder][@revision]`. A name whose first part exists here is a path."""
    path, on_hub = Path(name).expanduser(), _HUB_ID.fullmatch(name)
    if on_hub and not Path(name.partition("/")[0]).exists():
        location = _open_repository(on_hub[1], on_hub[3]) / (on_hub[2] or "").strip("/")
    else:
        location = Location(Path(os.path.abspath(path)))  # noqa: PTH100 (a hub cache's links must not be followed)
    if not location.exists():
        raise CaftError(f"{name}: no such folder" + (" in the hub's cache" if on_hub and hub.is_offline_mode() else ""))
    return location


def _open_repository(name: str, revision: str | None) -> Location:
    """List a repository's files. The cache stands in for a hub that cannot be reached, but not for one that refuses."""
    try:
        info = hub.model_info(name, revision=revision)
        files = [file.rfilename for file in info.siblings or []]
        if len(files) >= _MOST_LISTED:
            files = hub.list_repo_files(name, revision=info.sha or revision)
    except Exception as error:  # The hub's client has changed its HTTP library, and so its errors, between releases.
        snapshot = None if _is_refusal(error) else cached_snapshot(name, revision)
        if snapshot is None:
            at = f"@{revision}" if revision else ""
            raise CaftError(
                f"{name}{at} is not a folder here, and cannot be had from the hub: {_reason(error)}"
            ) from None
        if not hub.is_offline_mode():
            message = f"using what the cache holds of {name}, since the hub failed: {_reason(error)}"
            warnings.warn(message, CaftWarning, stacklevel=2)
        return Location(snapshot)
    paths = {PurePosixPath(file) for file in files}
    folders = {folder for path in paths for folder in path.parents}
    held = frozenset({PurePosixPath(), *folders, *paths})
    return Location(PurePosixPath(), _Repository(name, revision, held, info.sha))


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    try:
        return Path(hub.snapshot_download(name, revision=revision, local_files_only=True, ignore_patterns="*"))
    except (OSError, ValueError):
        return None


def _is_refusal(error: Exception) -> bool:
    """Say whether the hub answered that the thing is private, gated or gone."""
    return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404, 410)


def _reason(error: Exception) -> str:
    if hub.is_offline_mode():
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    return " ".join([line for line in str(error).splitlines() if line][:2]) or type(error).__name__
