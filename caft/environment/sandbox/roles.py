"""What a confined process does with its job. Each role returns the process's exit status.

A role's first argument is the descriptor that connects it to the other process of its run.
"""

from collections.abc import Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from .link import Disconnected, Link, Remote, receive, send

PASSED, FAILED, BAD_SYNTAX = 71, 72, 73
CONFINED = b"confined"
MODULE = "solution"  # It is not "__main__", so that a main guard never fires.

_ENTRY = "_entry_point"


def alone(_peer: int, setup: CodeType | str, code: str, call: str, stand_in: str, names: Sequence[str]) -> int:
    """Run `code` and then `call`. `names` come from `stand_in`, whose other names cannot clash with those of `code`."""
    namespace = _load(setup)
    if stand_in:
        other = dict(namespace)
        exec(stand_in, other)
        namespace.update({name: other[name] for name in names})
    exec(code, namespace)
    exec(call, namespace)
    return PASSED


def answer(peer: int, setup: CodeType | str, code: str, names: Sequence[str], entry_point: str) -> int:
    """Load an answer, and make the calls that the tester asks for. The tests never enter this process."""
    try:
        program = compile(code, "<answer>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        send(peer, BAD_SYNTAX)
        return FAILED
    send(peer, PASSED)
    namespace = _load(setup)
    classes = _classes(namespace, names)
    entry = eval(f"lambda *args, **kwargs: {entry_point}(*args, **kwargs)", namespace)
    exec(program, namespace)
    link = Link(peer, namespace, classes, guarded=False)
    link.exported += [entry, namespace, link]
    with suppress(Disconnected):
        link.serve()
    return PASSED


def tester(
    peer: int, setup: CodeType | str, helpers: str, names: Sequence[str], entry_point: str, tests: Sequence[str]
) -> int:
    """Run the tests, with `names` standing for the answer's. No code of the answer's ever runs in this process."""
    if receive(peer) != PASSED:
        return BAD_SYNTAX
    namespace = _load(setup)
    exec(helpers, namespace)
    link = Link(peer, namespace, _classes(namespace, names), guarded=True)
    entry, their_namespace, their_link = (Remote(link, handle, []) for handle in range(3))
    if helpers:
        their_link.classes = link.classes
    namespace.update({name: their_namespace[name] for name in names} | {_ENTRY: entry})
    for test in tests:
        link.copy_back = not test.startswith("assert") or "\n" in test or ";" in test or ":=" in test
        # This makes "Solution().solve(...)" one request. Making the instance and then calling it would be two.
        rest = test.removeprefix(f"assert {entry_point}(")
        exec(test if rest == test else f"assert {_ENTRY}({rest}", namespace)
    return PASSED


def _load(setup: CodeType | str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": MODULE}
    exec(setup, namespace)
    return namespace


def _classes(namespace: dict[str, Any], names: Sequence[str]) -> list[str]:
    """Name the classes that the problem defines, as against those that the answer must."""
    kinds = {name: value for name, value in namespace.items() if isinstance(value, type)}
    return [name for name, kind in kinds.items() if kind.__module__ == MODULE and name not in names]


ROLES: dict[str, Any] = {role.__name__: role for role in (alone, answer, tester)}
