"""What this user has run or allowed before, by its SHA-256. The list lies outside every study's folder."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_unwritten: set[str] = set()
"""For a user with no home folder to write to, the list lasts only as long as the process."""


def is_trusted(digest: str) -> bool:
    with suppress(OSError, RuntimeError):
        return digest in _unwritten or (_folder() / digest).exists()
    return False


def trust(digests: Iterable[str]) -> None:
    for digest in digests:
        try:
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            (_folder() / digest).touch()
        except (OSError, RuntimeError):
            _unwritten.add(digest)


def _folder() -> Path:
    """A relative XDG_STATE_HOME is passed over, since it could lie in the very folder that is in doubt."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "caft" / "trusted"
