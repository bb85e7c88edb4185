"""Importing an environment file, and the modules that lie beside it.

Each load makes the file's folder a package with a new name, such as `caft_environment_3`. In that package's modules,
`import helper` means `caft_environment_3.helper`. So `sys.path` is never changed, two folders can each have a
`helper.py`, and a later load reads every file again.
"""

import builtins
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from caft.reading import read_text

_CAFT_PACKAGES = ("caft", "caft_probes", "caft_experiments")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_serial = count()


class FolderImporter:
    """Imports one environment file. It is also the `sys.meta_path` finder for the package of that file's folder."""

    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self.folder = self.file.resolve().parent
        self.package = f"caft_environment_{next(_serial)}"
        self.source = read_text(file)
        self.modules: set[str] = set()
        """These are the paths of the modules beside the file that have been imported so far."""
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
            beside = find_in_folders(name, [str(self.folder)])
            elsewhere = find_on_path(name) if beside else None
            if not beside or is_library(name, elsewhere) or _is_imported_already(name, beside):
                self._is_beside[name] = False
            else:
                # As in Python's own search, a folder with no __init__.py gives way to any module of its name.
                self._is_beside[name] = beside.has_location or not (elsewhere and elsewhere.has_location)
        return self._is_beside[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{self.package}."):
            return None
        spec = find_in_folders(name, path or ())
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


def find_in_folders(name: str, folders: Iterable[str]) -> ModuleSpec | None:
    """Find the module whose dotted name is `name` among its package's `folders`, as they are now."""
    loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (SourceFileLoader, [".py"])
    specs = (FileFinder(folder, *loaders).find_spec(name) for folder in folders)
    return next(filter(None, specs), None)


def find_on_path(name: str) -> ModuleSpec | None:
    """Find a top-level module as Python would, had nothing been imported yet."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def is_library(name: str, spec: ModuleSpec | None) -> bool:
    """Whether a top-level module belongs to the standard library, to an installed package or to caft."""
    if name in sys.stdlib_module_names or name in _CAFT_PACKAGES:
        return True
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(_INSTALL_FOLDERS.intersection(Path(place).parts) for place in places)
