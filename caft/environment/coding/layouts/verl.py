"""Rows as verl takes them: a `prompt` of messages, and the tests in `reward_model.ground_truth`."""

import ast
import builtins
import json
from contextlib import suppress
from typing import Any

from caft.environment.coding.layouts.fields import (
    entry_point_in,
    first_of,
    question_in,
    refuse_hint,
    table_in,
    tests_in,
)
from caft.environment.coding.parsing import defined_names, parse
from caft.environment.coding.task import Task
from caft.reading import Record

_TESTS = ("functional", "assert_case", "tests")


def verl(record: Record, number: int) -> Task:
    """verl fixes no other names, so the usual ones are looked for. A row with no id takes its `number`."""
    truth = _ground_truth(table_in(record, "reward_model"))
    extra = table_in(record, "extra_info")
    known = Record(_given(record) | _given(extra) | _given(truth), record.where)
    refuse_hint(known)
    tests = tests_in(truth, "tests")
    setup, solution = (
        known.text(field) if (field := first_of(known, *names)) else ""
        for names in [("setup_code", "setup"), ("canonical_solution", "reference_solution", "solution")]
    )
    named = first_of(known, "func_name", "entry_point", "fn_name")
    entry_point = entry_point_in(known, named) if named else _entry_point_of(tests, setup, truth)
    id = first_of(known, "id", "task_id", "index")
    return Task(
        id=known.id(id) if id else str(number),
        messages=question_in(record, "prompt"),
        entry_point=entry_point,
        tests=tuple(_with_check_called(test, entry_point) for test in tests),
        setup=setup,
        solution=solution,
    )


def _given(record: Record) -> dict[str, Any]:
    """Parquet gives every row the fields that any row has."""
    return {field: value for field, value in record.fields.items() if value is not None}


def _ground_truth(reward_model: Record) -> Record:
    """Give it as fields, with its tests as a list under `tests`. It may be JSON within a string."""
    truth = reward_model.fields.get("ground_truth")
    if isinstance(truth, str):
        with suppress(ValueError, RecursionError):
            truth = json.loads(truth)
    fields = truth if isinstance(truth, dict) else {"tests": truth}
    tests = next((fields[name] for name in _TESTS if fields.get(name)), None)
    tests = [tests] if isinstance(tests, str) else tests
    if not isinstance(tests, list) or not any(isinstance(test, str) and "assert" in test for test in tests):
        kind = "inputs and outputs, which caft cannot run" if "inputs" in fields else "no assertion"
        raise reward_model.fault(
            "ground_truth",
            f"holds {kind}. It must be Python tests, as text, as a list, or under one of {', '.join(_TESTS)}. "
            "For other tasks, use environment.prompts with your own reward function",
        )
    return Record(fields | {"tests": tests}, f"{reward_model.where}, in 'ground_truth'")


def _entry_point_of(tests: tuple[str, ...], setup: str, truth: Record) -> str:
    """It is the one thing that the tests use and nothing defines."""
    tree = parse("\n".join([setup, *tests])) or ast.Module([], [])
    defined = defined_names(tree) | vars(builtins).keys()
    missing = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - defined
    methods = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Call(func=ast.Name(id=owner), args=[]), attr=method) if owner in missing:
                methods.add(f"{owner}().{method}")
    candidates = sorted(methods or missing)
    if len(candidates) != 1:
        found = f"they use {', '.join(candidates[:5])}" if candidates else "they use no name that they do not define"
        raise truth.fault("tests", f"do not show what the answer must define ({found}): add extra_info.entry_point")
    return candidates[0]


def _with_check_called(test: str, entry_point: str) -> str:
    """A test in HumanEval's manner may only define `check`, and would then pass anything."""
    tree = parse(test) if "def check(" in test else None
    is_called = tree is None or any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree))
    return test if is_called else f"{test}\ncheck({entry_point})"
