"""Text files in UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ending."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from caft.errors import CaftError

MAX_CHARACTERS = 256 * 2**20
"""The most text that is held at once, whether it is one line or a file that is read whole."""


def read_text(path: Path | str) -> str:
    """Return the whole of a text file, with every line ending as "\\n"."""
    with open_binary(path) as file:
        return join_lines(decode_lines(file, path), path)


@contextmanager
def open_binary(path: Path | str) -> Iterator[io.BufferedReader]:
    """Open a file for one pass, so a pipe will do, and unzip it if it is gzip."""
    try:
        with Path(path).open("rb") as file:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
    except FileNotFoundError:
        raise CaftError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise CaftError(f"{path}: this is a folder, not a file") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise CaftError(f"{path}: the gzip data is damaged or cut short") from None
    except OSError as error:
        raise CaftError(f"{path}: {error.strerror or error}") from None


def decode_lines(file: io.BufferedReader, path: Path | str) -> Iterator[str]:
    """Yield the lines, in the encoding that `json.loads` would take. They end at LF, CRLF or CR, and not at U+2028."""
    number = 1
    try:
        with io.TextIOWrapper(file, encoding=json.detect_encoding(file.peek(4)[:4])) as text:
            while line := text.readline(MAX_CHARACTERS + 1):
                if len(line) > MAX_CHARACTERS:
                    raise CaftError(f"{path}, line {number}: longer than the limit of {MAX_CHARACTERS:,} characters")
                yield line.removeprefix("\ufeff")  # Files joined with `cat` have a byte-order mark part-way through.
                number += 1
    except UnicodeDecodeError as error:
        read_ahead = error.object[: error.start].decode(error.encoding)
        number += io.StringIO(read_ahead, newline=None).read().count("\n")
        raise CaftError(f"{path}, line {number}: this is not {error.encoding.upper()} text; save it as UTF-8") from None


def join_lines(lines: Iterable[str], path: Path | str) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_CHARACTERS:
            raise CaftError(f"{path}: larger than the limit of {MAX_CHARACTERS:,} characters")
    return text.getvalue()
