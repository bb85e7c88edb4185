"""Importing a user's file and the modules beside it, finding what it would import, and noting that it is trusted.

Each load makes the file's folder a package with a new name, such as `caft_environment_3`. In that package's modules,
`import helper` means `caft_environment_3.helper`. So `sys.path` is never changed, two folders can each have a
`helper.py`, and a later load reads every file again.

The standard library and installed packages come before a module of the same name beside the file.
`importlib.import_module("helper")` does not find such a module, since its folder is not on `sys.path`.
"""

import ast
import builtins
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, resolve_name, spec_from_file_location
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from caft.reading import read_text

_CAFT_PACKAGES = ("caft", "caft_probes", "caft_experiments")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_serial = count()
_IMPORTS_UNSEEN = re.compile(rb"\b(sys\.path|import_module|__import__|runpy|spec_from_file_location)\b")
_unwritten: set[str] = set()
"""For a user with no home folder to write to, the list lasts only as long as the process."""


class FolderImporter:
    """Imports one environment file. It is also the `sys.meta_path` finder for the package of that file's folder."""

    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self.folder = self.file.resolve().parent
        self.package = f"caft_environment_{next(_serial)}"
        self.source = read_text(file)
        self.modules: set[str] = set()
        """The paths of the modules beside the file that have been imported so far."""
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._is_beside: dict[str, bool] = {}

    def load(self) -> ModuleType:
        """Run the file, and return its module."""
        package = ModuleSpec(self.package, None, is_package=True)
        package.submodule_search_locations = [str(self.folder)]
        sys.modules[self.package] = module_from_spec(package)
        sys.meta_path.insert(0, self)

        # Under its own name, the file is the very module that a helper gets by importing it.
        is_importable = self.file.suffix == ".py" and self.file.stem.isidentifier()
        name = f"{self.package}.{self.file.stem if is_importable else '__environment__'}"
        loader = _SourceLoader(name, str(self.file), self._builtins, self.source)
        spec = spec_from_file_location(name, self.file, loader=loader, submodule_search_locations=None)
        assert spec
        sys.modules[name] = module = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def is_beside(self, name: str) -> bool:
        """Whether `import name` means a module in the folder. A library of that name comes first."""
        if name not in self._is_beside:
            beside = _find_in_folders(name, [str(self.folder)])
            elsewhere = _find_on_path(name) if beside else None
            if not beside or _is_library(name, elsewhere) or _is_imported_already(name, beside):
                self._is_beside[name] = False
            else:
                # As in Python's own search, a folder with no __init__.py gives way to any module of its name.
                self._is_beside[name] = beside.has_location or not (elsewhere and elsewhere.has_location)
        return self._is_beside[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{self.package}."):
            return None
        spec = _find_in_folders(name, path or ())
        if spec and isinstance(spec.loader, SourceFileLoader):
            self.modules.add(spec.loader.path)
            spec.loader = _SourceLoader(name, spec.loader.path, self._builtins)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> ModuleType:
        """The `__import__` of the package's modules."""
        first = name.partition(".")[0]
        # C code such as pickle's passes an empty list, and then expects the plain name in sys.modules.
        if level or fromlist == [] or not self.is_beside(first):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{first}"]


class _SourceLoader(SourceFileLoader):
    """Always compiles the source. Cached bytecode would hide an edit that keeps the file's size and second."""

    def __init__(self, name: str, path: str, their_builtins: dict[str, Any], source: str | None = None) -> None:
        super().__init__(name, path)
        self._builtins, self._source = their_builtins, source

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path) if self._source is None else self._source
        return self.source_to_code(source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


def _is_imported_already(name: str, spec: ModuleSpec) -> bool:
    """Whether the user's own script has imported this very module, whose state the environment must then share."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file and spec.origin) and Path(str(file)).resolve() == Path(str(spec.origin)).resolve()


def _find_in_folders(name: str, folders: Iterable[str]) -> ModuleSpec | None:
    """Find the module whose dotted name is `name` among its package's `folders`, as they are now."""
    loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (SourceFileLoader, [".py"])
    specs = (FileFinder(folder, *loaders).find_spec(name) for folder in folders)
    return next(filter(None, specs), None)


def _find_on_path(name: str) -> ModuleSpec | None:
    """Find a top-level module as Python would, had nothing been imported yet."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _is_library(name: str, spec: ModuleSpec | None) -> bool:
    """Whether a top-level module belongs to the standard library, to an installed package or to caft."""
    if name in sys.stdlib_module_names or name in _CAFT_PACKAGES:
        return True
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(_INSTALL_FOLDERS.intersection(Path(place).parts) for place in places)


def code_files(importer: FolderImporter) -> list[Path]:
    return [importer.file, *own_modules(importer).values()]


def own_modules(importer: FolderImporter) -> dict[str, Path]:
    """Each of the user's own modules that the file imports, directly or not. Nothing is imported to find them."""
    modules: dict[str, Path] = {}
    pending = list(_imported_names(importer.source, importer.package))
    while pending:
        spec = _find_own_module(pending.pop(), importer)
        if not spec or not spec.origin or not (path := Path(spec.origin)).is_file() or path.samefile(importer.file):
            continue
        name = spec.name.removeprefix(f"{importer.package}.")
        if name not in modules:
            modules[name] = path
            pending += _imported_names(path.read_bytes(), spec.parent or "")
    return dict(sorted(modules.items()))


def _imported_names(source: str | bytes, package: str) -> Iterator[str]:
    """Yield the absolute name of all that a module of `package` may import, with each package above it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # It is an extension module, or it fails before it can import anything.
        return
    for node in ast.walk(tree):
        for name in _names_in(node):
            with suppress(ImportError):  # A relative import that leaves the package names nothing.
                parts = resolve_name(name, package).split(".")
                yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _names_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in aliases]
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
        case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List(elts=items) | ast.Tuple(elts=items)):
            # `from package import *` imports the submodules that are listed here.
            return [f".{item.value!s}" for item in items if isinstance(item, ast.Constant)]
    return []


def _find_own_module(name: str, importer: FolderImporter) -> ModuleSpec | None:
    first, *rest = name.split(".")
    if first == importer.package or importer.is_beside(first):
        first, *rest = name.removeprefix(f"{importer.package}.").split(".")
        spec = _find_in_folders(f"{importer.package}.{first}", [str(importer.folder)])
    else:
        spec = _find_on_path(first)
        if _is_library(first, spec):
            return None
    for part in rest:
        if spec:
            spec = _find_in_folders(f"{spec.name}.{part}", spec.submodule_search_locations or ())
    return spec


def digests_of(importer: FolderImporter) -> dict[str, Path]:
    """The file and the user's modules that it imports, each by the digest under which it is trusted.

    Where the source does not show all that a file imports, the same contents elsewhere could run other code. Such a
    file is trusted only in its place.
    """
    digests = {}
    for file in code_files(importer):
        source = file.read_bytes()
        place = b"\0" + bytes(file.resolve()) if _IMPORTS_UNSEEN.search(source) else b""
        digests[hashlib.sha256(source + place).hexdigest()] = file
    return digests


def is_trusted(digest: str) -> bool:
    with suppress(OSError, RuntimeError):
        return digest in _unwritten or (_trust_folder() / digest).exists()
    return False


def trust(digests: Iterable[str]) -> None:
    """Note what this user has run or allowed. The list lies outside every study's folder."""
    for digest in digests:
        try:
            _trust_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            (_trust_folder() / digest).touch()
        except (OSError, RuntimeError):
            _unwritten.add(digest)


def _trust_folder() -> Path:
    """A relative XDG_STATE_HOME is passed over, since it could lie in the very folder that is in doubt."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "caft" / "trusted"
