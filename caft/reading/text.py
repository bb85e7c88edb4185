"""Bytes to lines: gzip, byte-order marks, UTF-16 and UTF-32, and any line ending."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from caft.errors import CaftError

MAX_LINE_CHARACTERS = 32 * 2**20
MAX_TEXT_CHARACTERS = 256 * 2**20

_BYTE_ORDER_MARK = "\ufeff"
_UNDECODABLE = re.compile("[\ud800-\udfff]")


def read_text(path: Path | str) -> str:
    """The whole of a text file, with every line ending as "\\n"."""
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
    """Lines end at LF, CRLF or CR only: U+2028 and its like are ordinary characters."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    codecs.register_error(__name__, _mark_undecodable)
    with io.TextIOWrapper(file, encoding=encoding, errors=__name__) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise CaftError(f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
            if "\0" in line or (not line.isascii() and _UNDECODABLE.search(line)):
                name = encoding.upper().removesuffix("-SIG")
                raise CaftError(f"{path}, line {number}: this is not {name} text; save the file as UTF-8")
            yield line.removeprefix(_BYTE_ORDER_MARK)  # Files joined with `cat` have one part-way through.


def join_lines(lines: Iterable[str], path: Path | str) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_TEXT_CHARACTERS:
            raise CaftError(f"{path}: larger than the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return text.getvalue()


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    """Leave a mark and go on, since the decoder reads ahead and does not know the line."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udc80", error.end
