"""Writing files so that a reader sees the whole of one or nothing, whenever the writer dies."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`. The file or folder made there takes its place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    _delete(scratch)
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            _flush(file)
        if scratch.is_dir():
            _delete(path)
        scratch.replace(path)
        _flush(path.parent)
    finally:
        _delete(scratch)


def move(file: Path, path: Path) -> None:
    """Put a whole file in the place of `path`. A linked folder may lie on another disk, and then it is copied."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _flush(file)
    try:
        file.replace(path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomic(path) as scratch:
            shutil.copyfile(file, scratch)
    _flush(path.parent)


def delete_partials(folder: Path, subfolders: Iterable[str]) -> None:
    """Clear away what killed writers left in a folder that nobody else is writing to, and within these `subfolders`."""
    for pattern in (".*.partial", *(f"{name}/**/.*.partial" for name in subfolders)):
        for scratch in list(folder.glob(pattern)):
            if re.fullmatch(r"\..+\.\d+\.partial", scratch.name):
                _delete(scratch)


@contextmanager
def noticing_full_disk() -> Iterator[None]:
    """Raise a plain `OSError` for a full disk, whatever it has been wrapped in.

    safetensors and tokenizers are written in Rust, and give the error's number only in the text of one of their own.
    """
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, OSError) and cause.errno in DISK_FULL:
                raise OSError(cause.errno, os.strerror(cause.errno), cause.filename) from None
            for number in DISK_FULL:
                if f"{os.strerror(number)} (os error {number})" in str(cause):
                    raise OSError(number, os.strerror(number)) from None
            cause = cause.__context__
        raise


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def append_jsonl(path: Path, row: Any) -> None:
    """This alone is not atomic: a writer that dies may leave part of a last line, which the reader must pass over."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")
    _flush(path)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hashes_in(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file within `folder`, by its path there."""
    return {str(file.relative_to(folder)): sha256(file) for file in sorted(folder.rglob("*")) if file.is_file()}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
