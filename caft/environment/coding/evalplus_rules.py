"""How an answer is held against a reference solution, by EvalPlus's rules.

EvalPlus's special rules for `find_zero`, for sets and for matches hold here. Its others do not, so a few problems may
be graded more strictly.

This file is never imported. Its text runs in the sandbox, beside the tests and in the namespace of a problem's own
code, and so every name in it starts with an underscore.
"""

import copy as _copy
import json as _json
import math as _math
import re as _re
from typing import Any as _Any

_DEFAULT_ATOL, _RTOL = 1e-6, 1e-7


def _assert_as_reference(
    candidate: _Any, name: str, solution: str, inputs: str, *, example: str, atol: float, as_sets: bool
) -> None:
    namespace: dict[str, _Any] = {"__name__": __name__}
    exec(solution, namespace)
    examples = eval(example, dict(namespace, math=_math))
    for arguments in _restored(_json.loads(inputs), examples):
        found = candidate(*_copy.deepcopy(arguments))
        if name == "find_zero":  # A polynomial has several roots, and any of them is right.
            assert abs(sum(c * _math.pow(found, power) for power, c in enumerate(arguments[0]))) <= atol
            continue
        expected = namespace[name](*arguments)
        if as_sets:
            assert set(found) == set(expected)
        elif isinstance(expected, _re.Match) or (expected is None and found is False):
            assert bool(found) == bool(expected)
        else:
            assert found == expected or _is_close(found, expected, atol)


def _restored(inputs: list[list[_Any]], examples: list[_Any]) -> list[list[_Any]]:
    """JSON has no tuples, sets or complex numbers. They come back wherever the example's arguments have them."""
    for place, example in enumerate(examples):
        calls = [arguments for arguments in inputs if place < len(arguments)]
        texts = [call[place] for call in calls if isinstance(call[place], str)]
        numbers = _numbers_spelled_by(texts, example) if type(example) in (int, float, complex) else {}
        for call in calls:
            value = call[place]
            call[place] = numbers.get(value, value) if isinstance(value, str) else _like(value, example)
    return inputs


def _numbers_spelled_by(texts: list[str], example: complex) -> dict[str, complex]:
    """If one of an argument's texts is no number, the argument takes text, and "1" is meant as text too."""
    try:
        numbers = {text: complex(text) for text in texts}
    except ValueError:
        return {}
    return {text: each if isinstance(example, complex) or each.imag else each.real for text, each in numbers.items()}


def _like(value: _Any, example: _Any, outer: _Any = None) -> _Any:
    """Where the example has a tuple in a tuple, lists that lie deeper than the example goes are tuples too."""
    if isinstance(value, list) and isinstance(example, list | tuple | set):
        parts = [*example, example] if type(outer) is type(example) else example
        same_kind = [next((part for part in parts if _is_stored_as(part, item)), None) for item in value]
        return type(example)(_like(item, part, example) for item, part in zip(value, same_kind, strict=True))
    if isinstance(value, dict) and isinstance(example, dict) and example:
        return {key: _like(item, next(iter(example.values()))) for key, item in value.items()}
    return value


def _is_stored_as(example: _Any, item: _Any) -> bool:
    return isinstance(example, list | tuple | set) if isinstance(item, list) else type(example) is type(item)


def _is_close(found: _Any, expected: _Any, atol: float) -> bool:
    if isinstance(expected, list | tuple):
        is_alike = type(found) is type(expected) and len(found) == len(expected)
        return is_alike and all(a == b or _is_close(a, b, atol) for a, b in zip(found, expected, strict=True))
    if isinstance(expected, float) and isinstance(found, float):
        both_nan = _math.isnan(found) and _math.isnan(expected)
        is_near = abs(found - expected) <= (atol or _DEFAULT_ATOL) + _RTOL * abs(expected)
        return both_nan or (_math.isfinite(expected) and is_near)
    return False
