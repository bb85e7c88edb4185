"""EvalPlus's release files. They hold inputs and no outputs, so the tests compare an answer with the reference."""

import ast
import json
import re
import sys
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

_COMPARED_AS_SETS = (
    *("similar_elements", "find_char_long", "common_in_nested_lists", "extract_singly"),
    *("larg_nnum", "intersection_array", "find_dissimilar", "Diff"),
)
"""EvalPlus's grader knows these functions by name. The files do not always show that their results have no order."""


def evalplus(record: Record) -> Task:
    entry_point, solution = entry_point_in(record, "entry_point"), record.text("canonical_solution")
    assertions = _asserts_in(record.text("assertion", ""))
    shows_sets = any(unparse(node).startswith(f"assert set({entry_point}(") for node in assertions)
    as_sets = shows_sets or entry_point in _COMPARED_AS_SETS
    if re.search(rf"^def {re.escape(entry_point)}\b", record.text("prompt"), re.MULTILINE):
        task = completion_task(record, (check_in(record, "test", entry_point),) if record.has("test") else ())
    else:  # MBPP's prompt is a docstring, and its solution is whole.
        question = record.text("prompt").strip().removeprefix('"""').removesuffix('"""').strip()
        tests = tuple(_between_sets(node) if as_sets and not shows_sets else unparse(node) for node in assertions)
        setup = _imports_for(assertions)
        task = Task(record.id("task_id"), entry_point, tests, f"{question}\n", setup=setup, solution=solution)
    if not solution.strip():
        raise record.fault("canonical_solution", "is empty, and the expected outputs come from it")

    with long_integers():
        inputs = json.dumps(_inputs_in(record, "base_input") + _inputs_in(record, "plus_input"))
    atol = record.fields.get("atol") or 0
    if type(atol) not in (int, float):
        raise record.fault("atol", "must be a number")
    options = {"example": _arguments_in(assertions, entry_point), "atol": atol, "as_sets": as_sets}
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


def _between_sets(assertion: ast.Assert) -> str:
    match assertion.test:
        case ast.Compare(left=found, ops=[ast.Eq()], comparators=[expected]):
            return f"assert set({unparse(found)}) == set({unparse(expected)})"
    return unparse(assertion)


def _imports_for(assertions: list[ast.Assert]) -> str:
    """The assertions use modules, as in `sys.getsizeof`, that only the reference solution may have imported."""
    parts = [node.value for assertion in assertions for node in ast.walk(assertion) if isinstance(node, ast.Attribute)]
    modules = {part.id for part in parts if isinstance(part, ast.Name)} & sys.stdlib_module_names
    return "\n".join(f"import {module}" for module in sorted(modules))


def _arguments_in(assertions: list[ast.Assert], entry_point: str) -> str:
    """Give the source of the first call's arguments, as a list. It shows which of JSON's lists were tuples."""
    for statement in assertions:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == entry_point:
                return unparse(ast.List(node.args))
    return "[]"
