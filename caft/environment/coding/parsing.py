"""From an answer's text to its code, and from code to a syntax tree. Nothing here runs any."""

import ast
import re

from caft.environment.compiling import compile_quietly

MAX_CODE_CHARACTERS = 2**20

_FENCED = re.compile(r"`{3,}+[ \t]*+([\w+#-]*+)[ \t]*+\r?\n(.*?)(?:`{3,}|\Z)", re.DOTALL)
_PYTHON = ("", "python", "python3", "py")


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
