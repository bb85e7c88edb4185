"""Rows from JSON Lines, a JSON array or Parquet, told apart by their content and gzipped or not."""

import difflib
import io
import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.reading.documents import DECODER, json_faults
from caft.reading.text import MAX_CHARACTERS, decode_lines, join_lines, open_binary

_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Record:
    """One row, with typed access to its fields. A field that is null counts as absent."""

    fields: dict[str, Any]
    where: str
    """The row's place, such as "answers.jsonl, line 3"."""
    is_padded: bool = False
    """Parquet gives an object every key that the objects of its column have, with null for those that it lacks."""

    def has(self, field: str) -> bool:
        return self.fields.get(field) is not None

    def first_of(self, fields: Iterable[str]) -> str | None:
        return next(filter(self.has, fields), None)

    def unpadded(self, field: str) -> Any:
        return _without_nulls(self.fields.get(field)) if self.is_padded else self.fields.get(field)

    def fault(self, field: str, message: str) -> CaftError:
        return CaftError(f"{self.where}: field {field!r} {message}")

    def text(self, field: str, default: str | None = None) -> str:
        value = self._get(field, default)
        if not isinstance(value, str):
            raise self._wrong_type(field, "text")
        return value

    def texts(self, field: str, default: list[str] | None = None) -> list[str]:
        value = self._get(field, default)
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self._wrong_type(field, "a list of texts")
        return value

    def flag(self, field: str) -> bool:
        value = self._get(field, False)
        if value not in (False, True):
            raise self._wrong_type(field, "true or false")
        return bool(value)

    def id(self, field: str) -> str:
        """Return an id as text, so that 7, 7.0 and "7" are the same."""
        value = self._get(field, None)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)
        if type(value) not in (int, str) or not str(value).strip():
            raise self._wrong_type(field, "a whole number or a name")
        return str(value).strip()

    def _get(self, field: str, default: Any) -> Any:
        if self.has(field):
            return self.fields[field]
        if default is not None:
            return default
        if field in self.fields:
            raise self.fault(field, "is null")
        nearest = difflib.get_close_matches(field, self.fields, n=1, cutoff=0)
        raise self.fault(field, f"is missing; the nearest is {nearest[0]!r}" if nearest else "is missing")

    def _wrong_type(self, field: str, wanted: str) -> CaftError:
        return self.fault(field, f"must be {wanted}, not {reprlib.repr(self.fields[field])}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_records(path: Path | str) -> Iterator[Record]:
    """Yield the rows of a file, in order. JSON Lines and Parquet are streamed; a JSON array is read whole."""
    with open_binary(path) as file:
        is_parquet = file.peek(4).startswith(b"PAR1")
        for place, row in _parquet_rows(file, path) if is_parquet else _json_rows(decode_lines(file, path), path):
            if not isinstance(row, dict):
                raise CaftError(f"{path}, {place}: expected an object with named fields, not {reprlib.repr(row)}")
            yield Record(row, f"{path}, {place}", is_parquet)


def _json_rows(lines: Iterator[str], path: Path | str) -> Iterator[tuple[str, Any]]:
    first = True
    for number, line in enumerate(lines, 1):
        if first and line.lstrip().startswith("["):
            yield from _array_items(join_lines(chain([line], lines), path).rstrip(), path, number)
            return
        if first and line.strip() == "{":  # These are indented objects one after another, as `jq` writes them.
            yield from _values(join_lines(chain([line], lines), path).rstrip(), path, number)
            return
        first = first and not line.strip()
        yield from _values(line.rstrip(), path, number)


def _values(text: str, path: Path | str, first_line: int) -> Iterator[tuple[str, Any]]:
    line, start, end = first_line, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        with json_faults(path, f"{path}, line {line}", first_line):
            value, end = DECODER.raw_decode(text, start)
        yield f"line {line}", value


def _array_items(text: str, path: Path | str, first_line: int) -> Iterator[tuple[str, Any]]:
    with json_faults(path, str(path), first_line):
        items = DECODER.decode(text)
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _parquet_rows(file: io.BufferedReader, path: Path | str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    seekable = isinstance(file.raw, io.FileIO) and file.seekable()
    try:
        table = pyarrow.parquet.ParquetFile(file if seekable else io.BytesIO(file.read(MAX_CHARACTERS)))
        batches = table.iter_batches(batch_size=64, use_threads=False)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"row {number}", {key: None if value != value else value for key, value in row.items()}
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CaftError(f"{path}: the Parquet data is damaged or cut short ({str(error).strip()})") from None
