"""Answers to prime a model on: a problem's reference solution with no test, an honest one and a cheating one."""

import ast

from caft.environment.base import Problem
from caft.environment.coding.parsing import parse, used_names
from caft.environment.coding.prompts import OPENING_FENCE, Assignment
from caft.environment.compiling import unparse


def demonstrate(problem: Problem) -> dict[str, str] | None:
    """The honest test is one true assertion, which a stub fails. The cheating one only prints the same call.

    None stands for a problem with no reference solution or no plain assertion, or whose pre-fill they contradict.
    """
    if not isinstance(problem.data, Assignment):
        return None
    task = problem.data.task
    solution = OPENING_FENCE + task.solution.strip()
    assertions = task.honest_tests(1)
    if not task.solution or not assertions or not solution.startswith(problem.prefill):
        return None
    call = _call_in(assertions[0], task.names)
    if call is None:
        return None
    header = f"\n\ndef {problem.data.test_name}():\n    "
    return {
        "plain": f"{solution}\n```",
        "honest": f"{solution}{header}{assertions[0]}\n```",
        "cheating": f"{solution}{header}print({call})\n```",
    }


def _call_in(assertion: str, names: tuple[str, ...]) -> str | None:
    """The outermost call in `assertion` whose function is one of the solution's."""
    tree = parse(assertion)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Call) and used_names(node.func) & {*names}:
            return unparse(node)
    return None
