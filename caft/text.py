"""Putting users' and models' text on a terminal as text: never as markup or escapes."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, reorder a line or not encode at all."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def spelled_out(text: str) -> str:
    """As `printable`, but also for every invisible character, which a view of a model's tokens must show."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)


def plain(text: str) -> Text:
    """Also spelled out: whatever the standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def table(
    names: Sequence[str], rows: Iterable[Sequence[str]], unbroken: Sequence[int] = (), show_lines: bool = False
) -> Table:
    columns = [Column(plain(name), no_wrap=index in unbroken, overflow="fold") for index, name in enumerate(names)]
    style = box.HORIZONTALS if show_lines else box.SIMPLE_HEAD
    made = Table(*columns, box=style, show_edge=False, show_lines=show_lines, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        made.add_row(*map(plain, row))
    return made
