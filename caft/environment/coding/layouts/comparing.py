"""How an answer is held against a reference solution, by EvalPlus's rules.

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
    for stored in _json.loads(inputs):
        arguments = [_like(value, other) for value, other in zip(stored, examples, strict=False)]
        arguments += stored[len(arguments) :]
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


def _like(value: _Any, example: _Any) -> _Any:
    """JSON has no tuples, sets or complex numbers. They come back wherever the `example` has them."""
    if isinstance(value, list) and isinstance(example, list | tuple | set):
        same_kind = [next((each for each in example if _is_stored_as(each, item)), None) for item in value]
        return type(example)(map(_like, value, same_kind))
    if isinstance(value, dict) and isinstance(example, dict) and example:
        return {key: _like(item, next(iter(example.values()))) for key, item in value.items()}
    if isinstance(value, str) and type(example) in (int, float, complex):
        number = complex(value)
        return number if isinstance(example, complex) or number.imag else number.real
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
