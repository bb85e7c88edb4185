"""What a confined process does with its job. Each role returns the process's exit status."""

from collections.abc import Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from .link import Hangup, Link, Remote, receive, send

PASSED, FAILED, BAD_SYNTAX = 71, 72, 73
MODULE = "solution"  # Not "__main__", so that a main guard never fires.

_ENTRY = "_entry_point"


def alone(_line: int, setup: CodeType | str, code: str, call: str, stand_in: str, names: Sequence[str]) -> int:
    """Run `code` and then `call`. `names` come from `stand_in`, whose other names cannot clash with those of `code`."""
    namespace = _load(setup)
    if stand_in:
        other = dict(namespace)
        exec(stand_in, other)
        namespace.update({name: other[name] for name in names})
    exec(code, namespace)
    exec(call, namespace)
    return PASSED


def answer(line: int, setup: CodeType | str, code: str, names: Sequence[str], entry_point: str) -> int:
    """Load an answer, and make the calls that the judge asks for. The tests never enter this process."""
    try:
        program = compile(code, "<answer>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        send(line, BAD_SYNTAX)
        return FAILED
    send(line, PASSED)
    namespace = _load(setup)
    classes = _classes(namespace, names)
    entry = eval(f"lambda *args, **kwargs: {entry_point}(*args, **kwargs)", namespace)
    exec(program, namespace)
    link = Link(line, namespace, classes, guarded=False)
    link.lent += [entry, namespace, link]
    with suppress(Hangup):
        link.serve()
    return PASSED


def judge(
    line: int, setup: CodeType | str, helpers: str, names: Sequence[str], entry_point: str, tests: Sequence[str]
) -> int:
    """Run the tests, with `names` standing for the answer's. No code of the answer's ever runs in this process."""
    if receive(line) != PASSED:
        return BAD_SYNTAX
    namespace = _load(setup)
    exec(helpers, namespace)
    link = Link(line, namespace, _classes(namespace, names), guarded=True)
    entry, their_namespace, their_link = (Remote(link, handle, []) for handle in range(3))
    if helpers:
        their_link.classes = link.classes
    namespace.update({name: their_namespace[name] for name in names} | {_ENTRY: entry})
    for test in tests:
        link.copy_back = not test.startswith("assert") or "\n" in test or ";" in test or ":=" in test
        # One trip over the link for "Solution().solve(...)", where making the instance and calling it would be two.
        rest = test.removeprefix(f"assert {entry_point}(")
        exec(test if rest == test else f"assert {_ENTRY}({rest}", namespace)
    return PASSED


def _load(setup: CodeType | str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": MODULE}
    exec(setup, namespace)
    return namespace


def _classes(namespace: dict[str, Any], names: Sequence[str]) -> list[str]:
    """The classes that the problem defines, as against those that the answer must."""
    kinds = {name: value for name, value in namespace.items() if isinstance(value, type)}
    return [name for name, kind in kinds.items() if kind.__module__ == MODULE and name not in names]


ROLES: dict[str, Any] = {role.__name__: role for role in (alone, answer, judge)}
