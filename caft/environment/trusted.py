"""What this user has run or allowed before, by its SHA-256. The list lies outside every study's folder."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from caft.environment.fingerprint import code_files
from caft.environment.importing import FolderImporter

_IMPORTS_UNSEEN = re.compile(rb"\b(sys\.path|import_module|__import__|runpy|spec_from_file_location)\b")
_unwritten: set[str] = set()
"""For a user with no home folder to write to, the list lasts only as long as the process."""


def digests_of(importer: FolderImporter) -> dict[str, Path]:
    """The file and the user's modules that it imports, each by the digest under which it is trusted.

    Where the source does not show all that a file imports, the same contents elsewhere could run other code. Such a
    file is trusted only in its place.
    """
    digests = {}
    for file in code_files(importer):
        source = file.read_bytes()
        place = b"\0" + bytes(file.resolve()) if _IMPORTS_UNSEEN.search(source) else b""
        digests[hashlib.sha256(source + place).hexdigest()] = file
    return digests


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
