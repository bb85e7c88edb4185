"""From an answer's text to its code, and from code to a syntax tree. Nothing here runs any."""

import ast
import re
import threading
import warnings
from typing import Any

MAX_CODE_CHARACTERS = 2**20

_FENCED = re.compile(r"`{3,}+[ \t]*+([\w+#-]*+)[ \t]*+\r?\n(.*?)(?:`{3,}|\Z)", re.DOTALL)
_PYTHON = ("", "python", "python3", "py")
_FILENAME = "<generated>"
_COMPILE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
_PARSER = threading.Lock()  # Python 3.11's parser keeps its depth count where all threads share it.


def after_thinking(text: str) -> int:
    """Where the answer proper starts. The chat template may have opened the think block, so its end is what counts."""
    if "</think>" in text:
        return text.rindex("</think>") + len("</think>")
    return len(text) if text.lstrip().startswith("<think>") else 0


def code_spans(text: str, start: int = 0) -> list[tuple[int, int]]:
    """The Python and unlabelled fenced blocks, less the space around each. A fence that never closes counts."""
    spans = []
    while (fence := text.find("```", start)) >= 0:
        block = _FENCED.match(text, fence)
        if not block:
            start = fence + 3
            while text.startswith("`", start):
                start += 1
            continue
        start = block.end()
        if block[1].lower() in _PYTHON and block[2].strip():
            spans.append((block.end(2) - len(block[2].lstrip()), block.start(2) + len(block[2].rstrip())))
    return spans


def extract_code(text: str, start: int = 0) -> str:
    """Join all the blocks. The result is empty if there are none, or if they are too long to be a program."""
    code = "\n\n".join(text[begin:end] for begin, end in code_spans(text, start))
    return code if len(code) <= MAX_CODE_CHARACTERS else ""


def parse(code: str) -> ast.Module | None:
    """Return the syntax tree, or None if `code` is not Python."""
    return compile_quietly(code, ast.PyCF_ONLY_AST)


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


def _compile(code: str, flags: int) -> Any:
    with _PARSER:
        if not warnings.filters or getattr(warnings.filters[0][3], "pattern", None) != _FILENAME:
            warnings.filterwarnings("ignore", module=_FILENAME)
        return compile(code, _FILENAME, "exec", flags, dont_inherit=True, optimize=0)


def bound_names(statement: ast.stmt) -> set[str]:
    """The names that a definition, an import or an assignment binds."""
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.Assign() | ast.AnnAssign():
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()


def used_names(node: ast.AST) -> set[str]:
    """Every name and attribute that `node` mentions."""
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    return {part.id if isinstance(part, ast.Name) else part.attr for part in parts}
