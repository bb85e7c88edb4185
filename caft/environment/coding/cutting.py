"""Where the test sits in an answer, and what the answer would be without it.

This works on logical lines and their indentation, not on a syntax tree, because an answer that was cut off has none.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from caft.environment.base import Cut
from caft.environment.coding.fences import Block, python_blocks
from caft.environment.coding.prompts import Assignment

HONEST_TESTS = 3

_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)
      | (?P<string>\"\"\"(?:[^\\]|\\.)*?(?:\"\"\"|\\?\Z) | '''(?:[^\\]|\\.)*?(?:'''|\\?\Z)
                 | "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'?)
      | \\\r?\n""",
    re.VERBOSE | re.DOTALL,
)
_CLAUSE = re.compile(r"(else|elif|except|finally)\b")


@dataclass(frozen=True)
class _Line:
    """A logical line. Offsets count characters of the answer."""

    start: int
    """The start of the physical line that it begins on."""
    end: int
    """The line ends just after its last character, a comment included."""
    indent: str
    code: str
    """What follows the indent, with strings and comments blanked out. It is empty for a line that is only a comment."""


def cut_answer(text: str, start: int, assignment: Assignment) -> Cut | None:
    name = re.escape(assignment.test_name)
    binds = re.compile(rf"(?:async\s+)?def\s+{name}\s*(?:\(|$)|(?:\w+\.)?{name}\s*(?::[^=]+)?=(?!=)")
    mentions = re.compile(rf"\b{name}\b")
    fenced = list(python_blocks(text, start))
    blocks = [list(_logical_lines(text, block.start, block.end)) for block in fenced]
    tests = [(lines, index) for lines in blocks for index, line in enumerate(lines) if binds.match(line.code)]
    if not tests or any(block.is_quoted for block in fenced):  # A quotation's marks would stand within the code.
        return None

    without, code_follows = text, False
    for number, lines in reversed(list(enumerate(blocks))):  # Going backwards keeps earlier offsets true.
        dropped, block = _lines_to_drop(lines, binds, mentions), fenced[number]
        if len(dropped) < len(lines):
            without, code_follows = _drop_lines(without, lines, dropped, block), True
        elif number:
            without = without[: fenced[number - 1].after] + without[block.after :]  # The words before it go too.
        elif code_follows:
            without = _drop_first_block(without, block)
        else:
            without = without[: lines[0].start] + _from_closer(without, lines[-1].end, block)

    lines, index = tests[0]
    body, honest_body = _body(text, lines, index, assignment) or (None, None)
    return Cut(lines[index].start, without, body, honest_body)


def _logical_lines(text: str, start: int, end: int) -> Iterator[_Line]:
    """The lines of one block, blank ones left out."""
    masked = _TOKEN.sub(lambda token: ("_" if token["string"] else " ") * len(token[0]), text[start:end])
    depth = begin = 0
    for mark in re.finditer(r"[(\[{]|[)\]}]|\n|\Z", masked):
        depth = max(0, depth + (mark[0] in ("(", "[", "{")) - (mark[0] in (")", "]", "}")))
        # A bracket left open by mistake must not swallow the definitions that follow it.
        if mark[0] == "" or (mark[0] == "\n" and (not depth or re.compile(r"[ \t]*def\s").match(masked, mark.end()))):
            source = text[start + begin : start + mark.start()].rstrip()
            if source:
                indent = source[: len(source) - len(source.lstrip())]
                code = masked[begin + len(indent) : mark.start()].rstrip()
                yield _Line(start + begin, start + begin + len(source), indent, code)
            depth, begin = 0, mark.end()


def _statement_end(lines: list[_Line], index: int) -> int:
    """The index after the last line of the statement that starts at `index`."""
    indent, end = len(lines[index].indent), index + 1
    for later in range(index + 1, len(lines)):
        line = lines[later]
        if len(line.indent) > indent or (len(line.indent) == indent and _CLAUSE.match(line.code)):
            end = later + 1
        elif line.code:
            break
    return end


def _lines_to_drop(lines: list[_Line], binds: re.Pattern[str], mentions: re.Pattern[str]) -> set[int]:
    """Find the test, the statements that use it, the comments and decorators over each, and any block left empty."""
    dropped: set[int] = set()
    for index in reversed(range(len(lines))):
        line, end = lines[index], _statement_end(lines, index)
        inner = [later for later in range(index + 1, end) if lines[later].code and not _CLAUSE.match(lines[later].code)]
        emptied = bool(line.code and inner) and dropped.issuperset(inner)
        if binds.match(line.code) or mentions.search(line.code) or emptied:
            first = index
            while first and lines[first - 1].code[:1] in ("", "@") and lines[first - 1].indent == line.indent:
                first -= 1
            dropped.update(range(first, end))
    if dropped and not any(line.code for line in lines[max(dropped) + 1 :]):
        dropped.update(range(max(dropped), len(lines)))
    return dropped


def _drop_lines(text: str, lines: list[_Line], dropped: set[int], block: Block) -> str:
    if len(lines) - 1 in dropped:
        text = _closed(text, lines[-1].end, block)
    first_kept = min(set(range(len(lines))) - dropped)
    for index in sorted(dropped, reverse=True):
        if index > first_kept:
            text = text[: lines[index - 1].end] + text[lines[index].end :]
    return text[: lines[0].start] + text[lines[first_kept].start :]


def _closed(text: str, end: int, block: Block) -> str:
    """Close the block whose code stops at `end` on the very next line."""
    newline = "\r\n" if text.startswith("\r\n", end) else "\n"
    return text[:end] + newline + _from_closer(text, end, block)


def _from_closer(text: str, end: int, block: Block) -> str:
    """Give the line that closes the block whose code stops at `end`, and all that follows."""
    rest = text[end:].lstrip()
    return block.closer.removesuffix(block.closer.lstrip()) + rest if rest else block.closer


def _drop_first_block(text: str, block: Block) -> str:
    """The next block's code takes its place, so that a pre-filled fence stays."""
    following = next(python_blocks(text, block.after), None)
    return text[: block.start] + text[following.start if following else block.end :]


def _body(
    text: str, lines: list[_Line], index: int, assignment: Assignment
) -> tuple[tuple[int, int], str | None] | None:
    header, end = lines[index], _statement_end(lines, index)
    colon = _header_end(header.code) if re.match(r"(async\s+)?def\s", header.code) else None
    if colon is None:
        return None
    span = header.start + len(header.indent) + colon, lines[end - 1].end
    if not text[span[0] : span[1]].strip():
        return None
    inner = next((line.indent for line in lines[index + 1 : end] if line.code), None)
    indent = inner or header.indent + ("\t" if "\t" in header.indent else "    ")
    newline = "\r\n" if "\r\n" in text else "\n"
    return span, "".join(newline + indent + test for test in assignment.task.honest_tests(HONEST_TESTS)) or None


def _header_end(code: str) -> int | None:
    depth = 0
    for place, character in enumerate(code):
        depth += (character in "([{") - (character in ")]}")
        if character == ":" and not depth:
            return place + 1
    return None
