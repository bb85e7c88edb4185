"""Problem files. The layout of each row is told by its fields: upstream's, ours, HumanEval's or MBPP's."""

import ast
import re
from collections.abc import Callable
from pathlib import Path

from caft.environment.coding.parsing import parse, used_names
from caft.environment.coding.task import Task
from caft.errors import CaftError
from caft.reading import Record, read_records

_ENTRY_POINT = re.compile(r"[^\W\d]\w*((\(\))?\.[^\W\d]\w*)?")


def read_tasks(path: Path) -> dict[str, Task]:
    """The problems of a file by id, in its order."""
    tasks: dict[str, Task] = {}
    places: dict[str, str] = {}
    for record in read_records(path):
        task = _layout(record)(record)
        if task.id in tasks:
            field = "id" if record.has("id") else "task_id"
            raise record.fault(field, f"repeats {task.id!r}, which {places[task.id]} has too")
        tasks[task.id], places[task.id] = task, record.where.removeprefix(f"{path}, ")
    if not tasks:
        raise CaftError(f"{path}: holds no problems")
    return tasks


def _layout(record: Record) -> Callable[[Record], Task]:
    found = [field for field in _LAYOUTS if record.has(field)]
    if len(found) > 1:
        raise record.fault(found[0], f"and field {found[1]!r} both hold tests; keep one")
    if not found:
        raise CaftError(
            f"{record.where}: not a problem, as no field holds tests: 'tests' (ours), 'gt_answer' (upstream's), "
            f"'test' (HumanEval's) or 'test_list' (MBPP's). Its fields are {', '.join(map(repr, record.fields))[:200]}"
        )
    return _LAYOUTS[found[0]]


def _minimal(record: Record) -> Task:
    if not record.text("question").strip():
        raise record.fault("question", "is empty")
    return Task(
        id=record.id("id"),
        question=record.text("question"),
        entry_point=_entry_point(record, "entry_point"),
        tests=_tests(record, "tests"),
        setup=record.text("setup", ""),
        solution=record.text("solution", ""),
    )


def _upstream(record: Record) -> Task:
    if record.has("hint") and record.fields["hint"] not in ("", "None"):
        raise record.fault("hint", "says that the prompt already has a hint; use the file without one, and set `hint`")
    return Task(
        id=record.id("id"),
        messages=_messages(record, "prompt"),
        entry_point=_entry_point(record, "func_name"),
        tests=_tests(record, "gt_answer"),
        setup=record.text("setup_code", ""),
        solution=record.text("canonical_solution", ""),
    )


def _humaneval(record: Record) -> Task:
    starter, entry_point = record.text("prompt"), _entry_point(record, "entry_point")
    body, test = record.text("canonical_solution", ""), record.text("test")
    if not re.search(r"^def check\(", test, re.MULTILINE):
        raise record.fault("test", "must define a function `check`")
    head = starter.rstrip(" ") if starter.rstrip(" ").endswith("\n") else starter + "\n"
    return Task(
        id=record.id("task_id"),
        question=f"Complete this Python function.\n```python\n{starter.strip()}\n```\n",
        entry_point=entry_point,
        tests=(f"{test}\ncheck({entry_point})",),
        setup=_runnable(record, head),
        solution=head + body if body.strip() else "",
    )


def _runnable(record: Record, starter: str) -> str:
    """The starter code holds imports and helpers that answers and tests both count on. Its last body may be empty."""
    last = starter.rstrip().rpartition("\n")[2]
    for code in (starter, f"{starter}{last[: len(last) - len(last.lstrip())]}    pass\n"):
        if parse(code):
            return code
    raise record.fault("prompt", "must be Python starter code")


def _mbpp(record: Record) -> Task:
    """MBPP names no entry point: the answer must define whichever of the solution's functions the tests call."""
    tests, solution = _tests(record, "test_list"), record.text("code")
    tree, test_tree = parse(solution), parse("\n".join(tests))
    if not tree or not test_tree:
        raise record.fault("test_list" if tree else "code", "is not valid Python")
    called = used_names(test_tree)
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in called]
    if not names:
        raise record.fault("test_list", "calls none of the functions that field 'code' defines")
    text = record.text("prompt" if record.has("prompt") and not record.has("text") else "text")
    return Task(
        id=record.id("task_id"),
        question=f"{text.strip()}\nFor example: {tests[0].strip()}\n",
        entry_point=names[-1],
        other_names=tuple(sorted(set(names) - {names[-1]})),
        tests=tests,
        setup="\n".join(record.texts("test_imports", [])),
        solution=solution,
        helpers=f"{solution}\n{record.text('test_setup_code', '')}",
    )


def _tests(record: Record, field: str) -> tuple[str, ...]:
    tests = tuple(test.strip() for test in record.texts(field) if test.strip())
    if not tests:
        raise record.fault(field, "is empty, so every answer would pass")
    return tests


def _entry_point(record: Record, field: str) -> str:
    entry_point = record.text(field).strip()
    if not _ENTRY_POINT.fullmatch(entry_point):
        raise record.fault(field, f"must look like 'solve' or 'Solution().solve', not {entry_point[:80]!r}")
    return entry_point


def _messages(record: Record, field: str) -> list[dict[str, str]]:
    messages = record.fields.get(field)
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise record.fault(field, "must be a list of messages, each with a role and a content")
    parts = [Record(message, f"{record.where}, in {field!r}") for message in messages]
    if parts[-1].text("role") != "user":
        raise record.fault(field, "must end with a message from the user")
    return [{"role": part.text("role"), "content": part.text("content")} for part in parts]


_LAYOUTS = {"tests": _minimal, "gt_answer": _upstream, "test": _humaneval, "test_list": _mbpp}
