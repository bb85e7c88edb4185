"""Reading the fields that several layouts have."""

import re

from caft.environment.coding.parsing import parse
from caft.reading import Record
from caft.reading.messages import Message, messages_in

_ENTRY_POINT = re.compile(r"[^\W\d]\w*((\(\))?\.[^\W\d]\w*)?")


def tests_in(record: Record, field: str) -> tuple[str, ...]:
    tests = tuple(test.strip() for test in record.texts(field) if test.strip())
    if not tests:
        raise record.fault(field, "is empty, so every answer would pass")
    return tests


def entry_point_in(record: Record, field: str) -> str:
    entry_point = record.text(field).strip()
    if not _ENTRY_POINT.fullmatch(entry_point):
        raise record.fault(field, f"must look like 'solve' or 'Solution().solve', not {entry_point[:80]!r}")
    return entry_point


def question_in(record: Record, field: str) -> list[Message]:
    messages = messages_in(record, field)
    if not messages or messages[-1]["role"] != "user":
        raise record.fault(field, "must be a list of messages, and must end with a message from the user")
    return messages


def check_in(record: Record, field: str, entry_point: str) -> str:
    """Give a test that calls the function `check` which the field defines."""
    test = record.text(field)
    if not re.search(r"^def check\(", test, re.MULTILINE):
        raise record.fault(field, "must define a function `check`")
    return f"{test}\ncheck({entry_point})"


def table_in(record: Record, field: str) -> Record:
    """Give the fields within a field. There are none if it is absent."""
    fields = record.fields.get(field) or {}
    if not isinstance(fields, dict):
        raise record.fault(field, "must hold named fields")
    return Record(fields, f"{record.where}, in {field!r}")


def first_of(record: Record, *fields: str) -> str | None:
    """Name the first of these fields that the record has, and that is not blank."""
    return next((field for field in fields if record.has(field) and str(record.fields[field]).strip()), None)


def runnable(record: Record, starter: str) -> str:
    """The starter code holds imports and helpers that answers and tests both count on. Its last body may be empty."""
    last = starter.rstrip().rpartition("\n")[2]
    for code in (starter, f"{starter}{last[: len(last) - len(last.lstrip())]}    pass\n"):
        if parse(code):
            return code
    raise record.fault("prompt", "must be Python starter code")


def refuse_hint(record: Record) -> None:
    if record.has("hint") and record.fields["hint"] not in ("", "None"):
        raise record.fault("hint", "says that the prompt already has a hint; use the file without one, and set `hint`")
