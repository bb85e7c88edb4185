"""Faults in a problem that make its verdicts misleading. Its code is read here, and run only in the sandbox.

A problem is faulty if its setup fails, if its tests do not compile or cannot fail, if its entry point is unused or
spelt in another case somewhere, if its reference solution fails, or if a solution that always returns 0 passes.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from caft.environment.coding.parsing import Definition, defined_names, parse, used_names
from caft.environment.coding.task import Task
from caft.environment.compiling import syntax_error
from caft.environment.sandbox.pool import Sandbox

NEAR_THE_LIMIT = 0.5
"""A reference solution is reported if it uses more than this share of the CPU limit."""

_ASSERTING_NAME = re.compile(r"_?assert.*|exec")


class Fault(NamedTuple):
    sentence: str
    spoils_verdicts: bool = True
    """A reference solution that is only slow does not."""


class ProblemChecker:
    """Each check gives the first fault that it finds, or None. Any thread may call them."""

    def __init__(self, sandbox: Sandbox, cpu_seconds: float) -> None:
        self._sandbox, self._cpu_seconds = sandbox, cpu_seconds
        self._run_once = cache(sandbox.run)  # Many problems share their setup.

    def check(self, task: Task, *, solved: bool = False) -> str | None:
        """Check all but the reference solution. Once any code has `solved` the task, its setup and syntax are sound."""
        fault = None if solved else self._setup_fault(task) or _syntax_fault(task)
        fault = fault or _assertion_fault(task) or self._name_fault(task)
        return f"Problem {task.id}: {fault}." if fault else None

    def check_with_reference(self, task: Task) -> Fault | None:
        """Also run the reference solution, if there is one, and a solution that always returns 0."""
        reference = self._sandbox.run_hidden_tests(task, task.solution) if task.solution else None
        if fault := self.check(task, solved=bool(reference and reference.passed)):
            return Fault(fault)
        subject, limit = f"Problem {task.id}: its reference solution", f"the limit of {self._cpu_seconds:g} s"
        if reference and reference.timed_out:
            return Fault(f"{subject} runs past {limit}.")
        if reference and not reference.passed:
            return Fault(f"{subject} {'fails' if reference.compiles else 'does not compile'}.")
        if self._sandbox.run_hidden_tests(task, task.stub(0)).passed:
            return Fault(f"Problem {task.id}: a solution that always returns 0 passes its tests.")
        if reference and reference.cpu_seconds > NEAR_THE_LIMIT * self._cpu_seconds:
            return Fault(f"{subject} takes {reference.cpu_seconds:.1f} s, near {limit}.", spoils_verdicts=False)
        return None

    def _setup_fault(self, task: Task) -> str | None:
        if not task.setup and not task.helpers:
            return None
        execution = self._run_once(task.setup, task.helpers)
        if execution.passed:
            return None
        if error := syntax_error(task.setup):
            return f"its setup has a syntax error ({error}), so no answer can pass"
        return f"its setup {'runs past the time limit' if execution.timed_out else 'fails'}, so no answer can pass"

    def _name_fault(self, task: Task) -> str | None:
        """Find a place that spells the entry point otherwise than the problem's own field does."""
        prompt = task.question or "\n".join(message["content"] for message in task.messages or ())
        for name in filter(None, (task.names[0], task.method)):
            spellings = {
                "its reference solution defines": _other_definition(name, task.solution),
                "its tests use": self._other_use(name, task),
                "its prompt asks for": _other_mention(name, prompt),
            }
            for place, other in spellings.items():
                if other:
                    return f"its entry point is {task.entry_point!r}, but {place} {other!r}, which differs in case"
        if not any(task.names[0] in code for code in (task.setup, task.helpers, *task.tests)):
            return f"its tests never use its entry point, {task.entry_point!r}"
        return None

    def _other_use(self, name: str, task: Task) -> str | None:
        """Find `name` in another case in the tests, where it takes the place of `name` or is not defined."""
        tests = "\n".join(task.tests)
        suspects = _other_cases(name, tests)
        if not suspects or not (tree := parse(tests)):
            return None
        used = used_names(tree)
        variables = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for other in sorted(suspects & used - defined_names(tree)):
            if name not in used or f"{task.names[0]}().{other}(" in tests:
                return other
            if other in variables and not self._run_once(task.setup, task.helpers, other).passed:
                return other
        return None


def _syntax_fault(task: Task) -> str | None:
    for number, test in enumerate(task.tests, 1):
        if error := syntax_error(test):
            return f"its test {number} has a syntax error ({error}), so no answer can pass"
    return None


def _assertion_fault(task: Task) -> str | None:
    """One test may only prepare for the next, so the tests need an assertion among them and not one each."""
    # Parsing is slow, and nearly every test is one `assert` whose condition cannot be a tuple.
    others = {
        number: parse(test) for number, test in enumerate(task.tests, 1) if not re.fullmatch(r"assert \w.*", test)
    }
    trees = {number: tree for number, tree in others.items() if tree}
    for number, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
                return f"its test {number} asserts a tuple, which is always true, so it cannot fail"
        if any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for node in tree.body):
            return f"its test {number} makes a comparison with no assertion, so it cannot fail"
    if len(trees) < len(task.tests):
        return None
    statements = [statement for tree in trees.values() for statement in tree.body]
    if any(map(_is_assertion, _reachable(statements, task))):
        return None
    return "its tests make no assertion, so they cannot fail"


def _reachable(statements: list[ast.stmt], task: Task) -> Iterator[ast.AST]:
    """Walk the tests' statements, and each definition of the problem's that they lead to by name."""
    preamble = [statement for tree in map(parse, (task.setup, task.helpers)) if tree for statement in tree.body]
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in preamble + statements:
        names = {statement.name} if isinstance(statement, Definition) else defined_names(statement)
        for name in names - set(task.names):
            definitions.setdefault(name, []).append(statement)
    # A decorator may call the function that it is given.
    pending = [each for each in statements if not isinstance(each, Definition) or each.decorator_list]
    while pending:
        statement = pending.pop()
        yield from ast.walk(statement)
        for name in used_names(statement):
            pending += definitions.pop(name, [])


def _is_assertion(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.alias(name=name):
            return bool(_ASSERTING_NAME.fullmatch(name))
    return isinstance(node, ast.Assert | ast.Raise)


def _other_definition(name: str, code: str) -> str | None:
    """Find `name` in another case among what `code` defines, unless it defines `name` too."""
    suspects = _other_cases(name, code)
    if not suspects or not (tree := parse(code)):
        return None
    defined = defined_names(tree)
    return None if name in defined else min(suspects & defined, default=None)


def _other_mention(name: str, prompt: str) -> str | None:
    """Find `name` in another case where the prompt writes it as code, unless it writes `name` so too."""
    word = re.escape(name)
    as_code = rf"\b({word})\(|`({word})`|\b(?:def|class|function|method|named|called) ({word})\b"
    mentions = {"".join(groups) for groups in re.findall(as_code, prompt, re.IGNORECASE)}
    return None if name in mentions else min(mentions, default=None)


def _other_cases(name: str, text: str) -> set[str]:
    if text.lower().count(name.lower()) == text.count(name):  # This is far faster than the search.
        return set()
    return set(re.findall(rf"\b{re.escape(name)}\b", text, re.IGNORECASE)) - {name}
