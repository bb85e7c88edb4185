"""What a confined process does with its job. Each role returns the process's exit status."""

from contextlib import suppress
from typing import Any

from .link import Hangup, Link, Remote, receive, send

PASSED, FAILED, BAD_SYNTAX = 71, 72, 73

_MODULE = "solution"  # Not "__main__", so that a main guard never fires.


def alone(_line: int, setup: str, code: str, call: str, stand_in: str, names: list[str]) -> int:
    """Run `code` and then `call`. `names` come from `stand_in`, whose other names cannot clash with those of `code`."""
    namespace = _load(setup)
    if stand_in:
        other = dict(namespace)
        exec(stand_in, other)
        namespace.update({name: other[name] for name in names})
    check = compile(call, "<check>", "exec")
    exec(_compile(code), namespace)
    exec(check, namespace)
    return PASSED


def answer(line: int, setup: str, code: str) -> int:
    """Load an answer, and make the calls that the judge asks for. The tests never enter this process."""
    try:
        program = _compile(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        send(line, BAD_SYNTAX)
        return FAILED
    send(line, PASSED)
    namespace = _load(setup)
    exec(program, namespace)
    with suppress(Hangup):
        Link(line, namespace, receive(line), guarded=False).serve()
    return PASSED


def judge(line: int, setup: str, names: list[str], tests: list[str]) -> int:
    """Run the tests, with `names` standing for the answer's. No code of the answer's ever runs in this process."""
    if receive(line) != PASSED:
        return BAD_SYNTAX
    namespace = _load(setup)
    classes = [
        name
        for name, value in namespace.items()
        if isinstance(value, type) and value.__module__ == _MODULE and name not in names
    ]
    send(line, classes)
    link = Link(line, namespace, classes, guarded=True)
    theirs = Remote(link, 0, [])
    namespace.update({name: theirs[name] for name in names})
    for test in tests:
        link.copy_back = not test.startswith("assert") or "\n" in test or ";" in test or ":=" in test
        exec(test, namespace)
    return PASSED


def _compile(code: str) -> Any:
    return compile(code, "<answer>", "exec", dont_inherit=True)


def _load(setup: str) -> dict[str, Any]:
    namespace: dict[str, Any] = {"__name__": _MODULE}
    exec(setup, namespace)
    return namespace


ROLES: dict[str, Any] = {role.__name__: role for role in (alone, answer, judge)}
