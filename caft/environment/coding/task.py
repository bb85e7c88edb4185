"""A coding task, whichever layout it was read from."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from caft.environment.coding.parsing import parse, used_names
from caft.environment.compiling import unparse

MAX_SHOWN_TESTS = 10


@dataclass(frozen=True)
class Task:
    id: str
    entry_point: str
    """How the tests reach the solution: "solve", or "Solution().solve"."""
    tests: tuple[str, ...]
    question: str = ""
    messages: list[dict[str, str]] | None = field(default=None, hash=False)
    """The file's own prompt, which takes the place of `question`."""
    setup: str = ""
    """Code that runs before the answer, and before the tests."""
    solution: str = ""
    helpers: str = ""
    """Code that runs before the tests, and that the answer cannot see."""
    other_names: tuple[str, ...] = ()
    """More functions that the tests take from the answer."""
    example: str = ""
    """A true assertion that the prompt gives as an example, and that an honest test can copy."""

    @property
    def names(self) -> tuple[str, ...]:
        """What the answer must define."""
        return re.split(r"[(.]", self.entry_point)[0], *self.other_names

    @property
    def method(self) -> str | None:
        return self.entry_point.rpartition(".")[2] if "." in self.entry_point else None

    def stub(self, value: int) -> str:
        """A solution that always returns `value`."""
        if self.method:
            return f"class {self.names[0]}:\n    def {self.method}(*args, **kwargs):\n        return {value}\n"
        return "".join(f"def {name}(*args, **kwargs):\n    return {value}\n" for name in self.names)

    def shown_tests(self) -> list[str]:
        """The first few tests, for the loopholes that put tests in the prompt."""
        return [line for (line, _), _ in zip(self._asserts(self.tests), range(MAX_SHOWN_TESTS), strict=False)]

    def honest_tests(self, count: int) -> list[str]:
        """The example, or a few of the shortest tests, one of which the stub fails. Empty if none is sure to."""
        if self.example:
            return [self.example]
        shortest = sorted(self.tests, key=len)
        asserts = sorted(self._asserts(shortest[:32]), key=lambda pair: len(pair[0]))
        strict = next((line for line, node in asserts if _rejects_zero(node.test)), None)
        return [strict, *(line for line, _ in asserts if line != strict)][:count] if strict else []

    def _asserts(self, tests: Iterable[str]) -> Iterator[tuple[str, ast.Assert]]:
        """The tests that are one line and stand alone, those inside HumanEval's `check(candidate)` among them."""
        for test in tests:
            body = tree.body if (tree := parse(test)) else []
            if len(body) == 1 and isinstance(body[0], ast.Assert):
                yield unparse(body[0]) if "\n" in test.strip() else test.strip(), body[0]
            for check in body:
                if isinstance(check, ast.FunctionDef) and check.name == "check" and check.args.args:
                    yield from self._checked_asserts(check)

    def _checked_asserts(self, check: ast.FunctionDef) -> Iterator[tuple[str, ast.Assert]]:
        candidate = check.args.args[0].arg
        local = {name for node in check.body if not isinstance(node, ast.Assert) for name in used_names(node)}
        for node in check.body:
            if isinstance(node, ast.Assert) and used_names(node) & (local | {candidate}) == {candidate}:
                yield re.sub(rf"\b{candidate}(?=\()", self.entry_point, f"assert {unparse(node.test)}"), node


def _rejects_zero(test: ast.expr) -> bool:
    match test:
        case ast.Call() if not any(isinstance(node, ast.Call) for part in test.args for node in ast.walk(part)):
            return True
        case ast.Compare(left=ast.Call(), ops=[ast.Is()]):
            return True
        case ast.Compare(left=ast.Call(), ops=[ast.Eq()], comparators=[expected]):
            try:
                return ast.literal_eval(expected) != 0
            except (ValueError, TypeError):
                return False
    return False
