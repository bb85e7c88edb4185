"""EvalPlus's release files. They hold inputs and no outputs, so the tests compare an answer with the reference."""

import ast
import json
import re
from dataclasses import replace
from importlib.resources import files
from typing import Any

from caft.environment.coding.layouts.benchmarks import completion_task
from caft.environment.coding.layouts.fields import check_in, entry_point_in
from caft.environment.coding.parsing import parse
from caft.environment.coding.task import Task
from caft.environment.compiling import unparse
from caft.integers import long_integers
from caft.reading import Record


def evalplus(record: Record) -> Task:
    entry_point, solution = entry_point_in(record, "entry_point"), record.text("canonical_solution")
    asserts = [unparse(node) for node in _asserts_in(record.text("assertion", ""))]
    if re.search(rf"^def {re.escape(entry_point)}\b", record.text("prompt"), re.MULTILINE):
        task = completion_task(record, (check_in(record, "test", entry_point),) if record.has("test") else ())
    else:  # MBPP's prompt is a docstring, and its solution is whole.
        question = record.text("prompt").strip().removeprefix('"""').removesuffix('"""').strip()
        setup = "import math" if any("math." in test for test in asserts) else ""
        task = Task(record.id("task_id"), entry_point, tuple(asserts), f"{question}\n", setup=setup, solution=solution)
    if not solution.strip():
        raise record.fault("canonical_solution", "is empty, and the expected outputs come from it")

    with long_integers():
        inputs = json.dumps(_inputs_in(record, "base_input") + _inputs_in(record, "plus_input"))
    atol = record.fields.get("atol") or 0
    if type(atol) not in (int, float):
        raise record.fault("atol", "must be a number")
    options = {
        "example": _arguments_in(asserts, entry_point),
        "atol": atol,
        "as_sets": any(test.startswith(f"assert set({entry_point}(") for test in asserts),
    }
    test = f"_assert_as_reference({entry_point}, {entry_point!r}, {task.solution!r}, {inputs!r}, **{options!r})"
    comparing = (files(__package__) / "comparing.py").read_text(encoding="utf-8")
    return replace(task, tests=(*task.tests, test), helpers=comparing)


def _inputs_in(record: Record, field: str) -> list[list[Any]]:
    inputs = record.fields.get(field) or []
    if not isinstance(inputs, list) or not all(isinstance(arguments, list) for arguments in inputs):
        raise record.fault(field, "must hold a list of arguments for each test")
    return inputs


def _asserts_in(code: str) -> list[ast.Assert]:
    tree = parse(code)
    return [node for node in tree.body if isinstance(node, ast.Assert)] if tree else []


def _arguments_in(asserts: list[str], entry_point: str) -> str:
    """Give the source of the first call's arguments, as a list. It shows which of JSON's lists were tuples."""
    for statement in _asserts_in("\n".join(asserts)):
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == entry_point:
                return unparse(ast.List(node.args))
    return "[]"
