"""Compiling code that is not ours, quietly and from any thread. Nothing here runs any."""

import ast
import threading
import warnings
from typing import Any

from caft.integers import long_integers

_FILENAME = "<generated>"
_COMPILE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
_PARSER = threading.Lock()  # Python 3.11's parser keeps its depth count where all threads share it.


def compile_quietly(code: str, flags: int = 0) -> Any:
    """Return what `compile` does, or None, with no warning about the code's style. Any thread may call this."""
    try:
        return _compile(code, flags)
    except _COMPILE_ERRORS:
        return None


def syntax_error(code: str) -> str | None:
    """Say why `code` does not compile, or return None if it does."""
    try:
        _compile(code, 0)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    except _COMPILE_ERRORS as error:
        return str(error) or "it is nested too deeply"
    return None


def unparse(node: ast.AST) -> str:
    with long_integers():
        return ast.unparse(node)


def _compile(code: str, flags: int) -> Any:
    with _PARSER, long_integers():
        if not warnings.filters or getattr(warnings.filters[0][3], "pattern", None) != _FILENAME:
            warnings.filterwarnings("ignore", module=_FILENAME)
        return compile(code, _FILENAME, "exec", flags, dont_inherit=True, optimize=0)
