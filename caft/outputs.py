"""Writing into a folder of the user's choice, where only what caft itself wrote is replaced or deleted.

`.caft/KIND.json` in the folder lists the SHA-256 of each file that was written. A file that it does not list, or that
has been edited since, is the user's.
"""

import glob
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from os import W_OK, PathLike, access
from pathlib import Path
from typing import Self

from filelock import FileLock

from caft.errors import CaftError
from caft.files import hashes_in, move, noticing_full_disk, sha256, write_json
from caft.reading import read_json

_STATE = ".caft"

_Listing = dict[str, list[str]]
"""The hashes that each file may have. There are two while it is being replaced."""


@dataclass(frozen=True)
class Output:
    """The files that one kind of command writes into `folder`. Call `check` before the work, and `writing` after it."""

    folder: Path
    kind: str
    patterns: Sequence[str]
    """These globs match every file that the command may write, and nothing else is ever deleted."""
    is_unlisted_own: Callable[[Path], bool] = lambda file: False
    """In a folder with no list, this tells the files that a release which kept no list wrote."""
    keeps_list: bool = True

    @classmethod
    def of_file(cls, file: Path) -> Self:
        if file.exists() and not file.is_file():
            raise CaftError(f"{file} is not an ordinary file, so it cannot be written")
        return cls(file.parent, file.name, [glob.escape(file.name)])

    def check(self, inputs: Iterable[str | PathLike[str]] = ()) -> None:
        """Refuse a folder that cannot be written, or where one of `inputs` or of the user's files is in the way.

        An input may end in `#` and options.
        """
        check_writable(self.folder)
        names = [spelling for name in map(str, inputs) for spelling in (name, name.partition("#")[0])]
        for file in filter(Path.is_file, map(Path, names)):
            if any(file.samefile(found) for found in self._found() if found.exists()):
                raise CaftError(f"{file} is an input, and the results would overwrite it: give another --out")
        _refuse(self._foreign_files())

    def holds_only_its_own(self) -> bool:
        """Whether the folder is new or empty, but for what a writer that was killed has left."""
        if self._state("json").exists():
            return not self._foreign_files()
        return not self.folder.is_file() and all(path.name == _STATE for path in self.folder.glob("*"))

    def _foreign_files(self) -> list[Path]:
        """The user's files among those that the patterns match."""
        lock: AbstractContextManager[object] = self._lock() if self._state("lock").exists() else nullcontext()
        with lock:
            listing = self._listing()
            return [file for file in self._found() if not self._is_own(file, listing)]

    @contextmanager
    def writing(self, source: Path | None = None) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files take the place of all that the last writing left.

        The `source` that they were made from stays, even if it is one of those.
        """
        check_writable(self.folder)
        made = [] if self.folder.exists() else [self.folder]
        scratch = self._state("partial")
        scratch.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._lock(), noticing_full_disk():
                shutil.rmtree(scratch, ignore_errors=True)  # A writer that was killed left it.
                try:
                    scratch.mkdir(parents=True)
                    yield scratch
                    self._replace_with(scratch, source)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
                    if not self._state("json").exists():
                        self._state("lock").unlink(missing_ok=True)
        finally:
            _delete_if_empty([scratch.parent, *made])

    def _replace_with(self, scratch: Path, source: Path | None) -> None:
        """The list takes in the new hashes first, so that a kill at any moment leaves no file that it disowns."""
        new, listing = hashes_in(scratch), self._listing()
        own = {self._name(file): file for file in self._found() if self._is_own(file, listing)}
        new = {name: sha256(file) for name, file in own.items() if source and file.samefile(source)} | new
        changed = [name for name in new if not _has_hash(self.folder / name, [new[name]])]
        _refuse([path for name in changed if name not in own and (path := _in_the_way(self.folder / name))])
        stale = [file for name, file in own.items() if name not in new]
        if not self._state("json").exists():
            self._keep_copies([*stale, *(own[name] for name in changed if name in own)])

        either = {name: [sha256(file)] for name, file in own.items()}
        self._save_listing(either | {name: [*either.get(name, ()), new[name]] for name in new})
        for name in changed:
            move(scratch / name, self.folder / name)
        for file in stale:
            file.unlink()
        _delete_if_empty({file.parent for file in stale} - {self.folder})
        if self.keeps_list:
            self._save_listing({name: [digest] for name, digest in new.items()})
        else:
            self._state("json").unlink()

    def _keep_copies(self, files: Iterable[Path]) -> None:
        """With no list to go by, an edit to one of these files could not be seen."""
        for file in files:
            if file.stat().st_size:
                copy = self._state("earlier") / self._name(file)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)

    def _found(self) -> list[Path]:
        return _files_matching(self.folder, self.patterns)

    def _is_own(self, file: Path, listing: _Listing) -> bool:
        """An empty file that the user gave by name, as `mktemp` makes one, holds nothing to lose."""
        if file.is_symlink() or not file.is_file():
            return False
        if file.name == self.kind and not file.stat().st_size:
            return True
        return _has_hash(file, listing.get(self._name(file), []))

    def _listing(self) -> _Listing:
        with suppress(CaftError, AttributeError, TypeError):  # A list that is damaged counts as none.
            return {name: list(hashes) for name, hashes in read_json(self._state("json")).items()}
        return {self._name(file): [sha256(file)] for file in self._found() if self.is_unlisted_own(file)}

    def _save_listing(self, listing: _Listing) -> None:
        """The list is made in the scratch folder, so that a kill leaves nothing outside that."""
        write_json(self._state("partial") / _STATE, listing)
        move(self._state("partial") / _STATE, self._state("json"))

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self.folder))

    def _state(self, suffix: str) -> Path:
        return self.folder / _STATE / f"{self.kind}.{suffix}"

    def _lock(self) -> FileLock:
        return FileLock(self._state("lock"))


def _files_matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """Lists, and what else caft keeps beside them, are left out."""
    found = {path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()}
    return sorted(path for path in found if _STATE not in path.relative_to(folder).parts)


def check_writable(folder: Path) -> None:
    nearest = _nearest_existing(folder)
    if not nearest.is_dir():
        raise CaftError(f"cannot write into {folder}: {nearest} is a file, not a folder")
    if not access(nearest, W_OK):
        raise CaftError(f"cannot write into {folder}: {nearest} is not writable")


def check_unused(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that holds a file under one of these names, or within a folder of such a name."""
    check_writable(folder)
    _refuse(_files_matching(folder, [pattern for name in names for pattern in (name, f"{name}/**/*")]))


def _refuse(files: Sequence[Path]) -> None:
    if files:
        more = f" (and {len(files) - 1} more)" if len(files) > 1 else ""
        raise CaftError(
            f"{files[0]}{more} is in the way, and caft did not write it or it has been edited since: "
            "move it away, or give another --out"
        )


def _in_the_way(path: Path) -> Path | None:
    """Whatever lies at `path`, or a file where it needs a folder."""
    nearest = _nearest_existing(path)
    return nearest if nearest == path or not nearest.is_dir() else None


def _nearest_existing(path: Path) -> Path:
    return next(each for each in [path, *path.absolute().parents] if each.exists() or each.is_symlink())


def _has_hash(file: Path, hashes: Sequence[str]) -> bool:
    return bool(hashes) and file.is_file() and sha256(file) in hashes


def _delete_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
