"""Where an answer proper starts, and from code to a syntax tree and its names. Nothing here runs any."""

import ast

from caft.environment.compiling import compile_quietly

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def after_thinking(text: str, is_open: bool = False) -> int:
    """Where the answer proper starts. The chat template may have opened the think block, so its end is what counts."""
    if "</think>" in text:
        return text.rindex("</think>") + len("</think>")
    return len(text) if is_open or text.lstrip().startswith("<think>") else 0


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


def defined_names(tree: ast.AST) -> set[str]:
    """Collect the names that are bound anywhere in `tree`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name)
            case _ if isinstance(node, Definition):
                names.add(node.name)
    return names
