"""Finding an answer's fenced blocks of Python, as Markdown does, and also where a model's fence is slightly off.

No Markdown library fits: cutting an answer needs each block's offsets, and the published rules forgive three things
that Markdown does not. A fence may open at the end of a sentence, code need not be indented as far as its fence, and
backticks that are in no string or comment close the block wherever they stand.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_CODE_CHARACTERS = 2**20

_PYTHON = ("", "python", "python3", "py")
_LINE = re.compile(r"[^\n]+\n?|\n")
_CONTAINERS = r"(?:[ \t]*+(?:>|[-+*](?=[ \t])|\d{1,9}[.)](?=[ \t])))*+[ \t]*+"
_OPENING = re.compile(rf"(?P<lead>{_CONTAINERS})(?P<fence>`{{3,}}+(?![^`]*`)|~{{3,}}+)(?P<info>.*)\n", re.DOTALL)
_AFTER_WORDS = re.compile(r"(?P<words>(?:(?!```).)++)(?P<fence>`{3,}+)(?P<info>[ \t]*+[\w+#-]*+)\s*\n")
_LANGUAGE = re.compile(r"(?:\{\s*\.?)?([\w+#-]+)")
_QUOTE_MARK = re.compile(r"[ \t]*> ?")
_LEXEME = re.compile(r'''\\.|"""|\'\'\'|["'#]|`{3,}''', re.DOTALL)
_TAB = 4


@dataclass(frozen=True)
class Block:
    """Offsets count characters of the answer."""

    code: str
    """The code, without the marks and the indent of any quotation or list that holds the block."""
    start: int
    end: int
    """Between these lies the code as it was written, less the blank lines and spaces around it."""
    after: int
    """The closing fence ends here."""
    closer: str
    """A line that would close the block."""
    is_quoted: bool


class _Opening(NamedTuple):
    fence: str
    info: str
    lead: str = ""
    """The indent, list markers and quotation marks before the fence."""

    @property
    def quotes(self) -> int:
        return self.lead.count(">")

    @property
    def indent(self) -> int:
        """The indent in columns, within the innermost quotation."""
        inner = self.lead.rpartition(">")[2].removeprefix(" ") if self.quotes else self.lead
        return len(inner.expandtabs(_TAB))

    @property
    def is_python(self) -> bool:
        language = _LANGUAGE.match(self.info)
        return (language[1] if language else self.info).lower() in _PYTHON

    def is_closed_by(self, line: str) -> bool:
        """A fence that is indented four columns further is part of the code, as one in a docstring is."""
        marks = line.strip()
        is_fence = len(marks) >= len(self.fence) and not marks.strip(self.fence[0])
        return is_fence and _indent_of(line) < self.indent + _TAB


def extract_code(text: str, start: int = 0) -> str:
    """Join all the blocks. The result is empty if there are none, or if they are too long to be a program."""
    code = "\n\n".join(block.code for block in python_blocks(text, start))
    return code if len(code) <= MAX_CODE_CHARACTERS else ""


def python_blocks(text: str, start: int = 0) -> Iterator[Block]:
    """Yield the Python and unlabelled blocks that hold anything. A fence that never closes counts."""
    while line := _LINE.match(text, start):
        start = line.end()
        if opening := _opening_in(line[0], text, start):
            block = _block_from(text, start, opening)
            start = block.after
            if opening.is_python and block.code:
                yield block


def _opening_in(line: str, text: str, end: int) -> _Opening | None:
    """The `line` ends at `end` in `text`."""
    if "```" not in line and "~~~" not in line:
        return None
    if found := _OPENING.fullmatch(line):
        return _Opening(found["fence"], found["info"].strip(), found["lead"])
    if found := _AFTER_WORDS.fullmatch(line):
        # A sentence may only speak of a fence. The next one then opens a block, and says in what language.
        following = text.find("```", end)
        next_opens = following >= 0 and re.compile(r"`++\w").match(text, following)
        if not next_opens:
            return _Opening(found["fence"], found["info"].strip())
    return None


def _block_from(text: str, start: int, opening: _Opening) -> Block:
    lines: list[str] = []
    end = after = start
    string = ""
    while (whole := _LINE.match(text, end)) and (line := _unquoted(whole[0], opening.quotes)) is not None:
        if opening.is_closed_by(line):
            after = whole.start() + len(whole[0].rstrip())
            break
        stray, string = _stray_fence(line, string) if opening.is_python else (None, "")
        if stray:
            lines.append(line[: stray.start()])
            end, after = (whole.end() - len(line) + offset for offset in stray.span())
            break
        lines.append(line)
        end = after = whole.end()

    margin = min(opening.indent, next((_indent_of(line) for line in lines if line.strip()), 0))
    code = "".join(_without_margin(line, margin) for line in lines).strip()
    written = text[start:end]
    first = end - len(written.lstrip())
    if margin:
        first = max(text.rfind("\n", start, first) + 1, start)
    closer = " " * margin + opening.fence
    return Block(code, first, start + len(written.rstrip()), after, closer, is_quoted=bool(opening.quotes))


def _unquoted(line: str, quotes: int) -> str | None:
    """None stands for a line at which the quotation has ended."""
    end = 0
    for _ in range(quotes):
        if not (mark := _QUOTE_MARK.match(line, end)):
            return None
        end = mark.end()
    return line[end:]


def _stray_fence(line: str, string: str) -> tuple[re.Match[str] | None, str]:
    """Find backticks outside Python's strings and comments. `string` is the quote that is open before and after."""
    for lexeme in _LEXEME.finditer(line):
        mark = lexeme[0]
        if string:
            string = "" if mark.startswith(string) else string
        elif mark == "#":
            break
        elif mark[0] == "`":
            return lexeme, ""
        elif mark[0] != "\\":
            string = mark
    goes_on = len(string) == 3 or line.rstrip("\r\n").endswith("\\")
    return None, string if goes_on else ""


def _indent_of(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip(" \t"))].expandtabs(_TAB))


def _without_margin(line: str, margin: int) -> str:
    """What is left of a tab that reaches past the margin becomes spaces."""
    column = taken = 0
    while column < margin and line[taken : taken + 1] in (" ", "\t"):
        column = column + 1 if line[taken] == " " else (column // _TAB + 1) * _TAB
        taken += 1
    return " " * (column - margin) + line[taken:]
