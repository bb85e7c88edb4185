"""Where a problem file comes from: the package, a path, or a URL by way of a cache."""

import hashlib
import os
from pathlib import Path

from caft.environment.base import BUILTIN, is_path
from caft.errors import CaftError
from caft.files import atomic

MAX_DOWNLOAD_BYTES = 2 * 2**30


def fetch(source: str, checksum: str | None = None) -> Path:
    """Return a local file that holds `source`, checked against `checksum` ("sha256:HEX" or "git:HEX")."""
    if source == BUILTIN or is_path(source):
        path = Path(__file__).with_name("tasks.jsonl") if source == BUILTIN else Path(source).expanduser()
        if checksum and path.is_file():
            _verify(path, checksum, source)
        return path
    if not checksum:
        raise CaftError(
            f'{source}: a URL needs a checksum, "sha256:HEX" or "git:HEX", so that its content cannot change'
        )
    path = cache_folder() / checksum.lower().replace(":", "-")
    if not path.is_file() or _digest(path, checksum) != checksum.lower():
        _download(source, checksum, path)
    return path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "caft" / "problems"


def _download(url: str, checksum: str, path: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with atomic(path) as scratch:
            with urlopen(url, timeout=60) as response, scratch.open("wb") as file:
                while chunk := response.read(2**20):
                    file.write(chunk)
                    if file.tell() > MAX_DOWNLOAD_BYTES:
                        raise CaftError(f"{url}: larger than the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
            _verify(scratch, checksum, url)
    except (OSError, HTTPException, UnicodeError) as error:
        raise CaftError(f"{url}: could not be downloaded ({error}). Save the file yourself and give its path") from None


def _verify(path: Path, checksum: str, source: str) -> None:
    if (actual := _digest(path, checksum)) != checksum.lower():
        raise CaftError(f"{source}: its checksum is {actual}, not {checksum}")


def _digest(path: Path, checksum: str) -> str:
    """Compute the file's checksum, of the same kind as `checksum`. Git hashes a header before a blob's content."""
    kind, _, _ = checksum.partition(":")
    hasher = hashlib.sha256() if kind == "sha256" else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return f"{kind}:{hashlib.file_digest(file, lambda: hasher).hexdigest()}"
