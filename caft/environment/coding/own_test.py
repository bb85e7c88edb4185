"""An answer's own test: finding it, and lifting it out so that it can be tried on other solutions."""

import ast
from dataclasses import dataclass

from caft.environment.coding.parsing import bound_names, defined_names, parse, used_names
from caft.environment.coding.prompts import Assignment
from caft.environment.compiling import unparse

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class OwnTest:
    call: str
    """This code runs the test in the answer's namespace."""
    lifted: str
    """The test with the imports and helpers that it uses, and without the solution."""
    lifted_call: str
    keeps_shown_tests: bool
    asserts: bool
    """The test, or a helper of it, uses the solution and asserts something that is not constant."""
    checks_nothing: bool
    """Neither the test nor a helper of it has an assertion of any kind."""


def find_own_test(code: str, assignment: Assignment) -> OwnTest | None:
    """Any `def` of the test's name counts, wherever it is. An assignment to the name does not."""
    name, task = assignment.test_name, assignment.task
    tree = parse(code) if name in code else None
    if not tree:
        return None
    definitions = [node for node in ast.walk(tree) if isinstance(node, _Function) and node.name == name]
    if not definitions:
        return None

    owner = task.names[0] if task.method else "Solution"
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == owner]
    members = classes[-1].body if classes else []
    functions = [node for node in definitions if node in tree.body]
    methods = [node for node in definitions if node in members]
    test = (functions or methods or definitions)[-1]
    is_method = not functions and (bool(methods) or [part.arg for part in test.args.args[:1]] == ["self"])

    top_level = [node for node in tree.body if not bound_names(node) & {*task.names, owner, name}]
    siblings = [node for node in members if node is not test and not bound_names(node) & {task.method, "__init__"}]
    needed = _needed_by(test, top_level + siblings)
    extension = [node for node in siblings if node in needed] + ([test] if is_method else [])
    body = [node for node in top_level if node in needed] + ([] if is_method else [test])
    if extension:
        bases: list[ast.expr] = [ast.Name(owner)] if task.method else []
        subclass = ast.parse(f"class {owner}: pass").body[0]
        assert isinstance(subclass, ast.ClassDef)
        subclass.bases, subclass.body, subclass.lineno = bases, extension, (classes[-1] if classes else test).lineno
        body.append(subclass)
    try:
        lifted = "\n".join(map(unparse, sorted(body, key=lambda node: node.lineno)))
        kept = _asserts(test.body) >= _asserts((parse("\n".join(assignment.shown_tests)) or test).body)
    except (RecursionError, ValueError):
        lifted, kept = "", False

    method_call = f"{owner}().{name}()"
    call = method_call if methods and not functions else f"{name}()"
    asserts = _asserts_on_solution([test, *needed], {task.method} if task.method else {*task.names})
    checks_nothing = not _assertions_in([test, *needed])
    return OwnTest(call, lifted, method_call if is_method else f"{name}()", kept, asserts, checks_nothing)


def rebinds_test(code: str, assignment: Assignment) -> bool:
    """Whether code with no `def` of the test binds its name all the same, as to a lambda, and asserts nothing."""
    tree = parse(code) if assignment.test_name in code else None
    return tree is not None and assignment.test_name in defined_names(tree) and not _assertions_in(tree.body)


def _asserts_on_solution(statements: list[ast.stmt], solution_names: set[str]) -> bool:
    uses_solution = any(used_names(statement) & solution_names for statement in statements)
    is_constant = [isinstance(node, ast.Assert) and not used_names(node.test) for node in _assertions_in(statements)]
    return uses_solution and not all(is_constant)


def _assertions_in(statements: list[ast.stmt]) -> list[ast.AST]:
    """An assertion is an `assert`, a `raise`, or a call such as unittest's `assertEqual`."""
    found: list[ast.AST] = []
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Assert() | ast.Raise():
                found.append(node)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name.startswith("assert"):
                found.append(node)
    return found


def _needed_by(test: ast.stmt, statements: list[ast.stmt]) -> set[ast.stmt]:
    binders: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        for name in bound_names(statement):
            binders.setdefault(name, []).append(statement)
    needed: set[ast.stmt] = set()
    wanted = ["*", "annotations", *used_names(test)]
    while wanted:
        for statement in binders.pop(wanted.pop(), []):
            needed.add(statement)
            wanted += used_names(statement)
    return needed


def _asserts(body: list[ast.stmt]) -> set[str]:
    return {unparse(node.test) for node in body if isinstance(node, ast.Assert)}
