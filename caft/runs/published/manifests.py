"""MANIFEST.json, in both of its published shapes: by adapter at a repository's top, and by file in its backups."""

import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import Field

from caft.errors import CaftError, CaftWarning
from caft.files import sha256
from caft.reading import read_json
from caft.runs.published.locations import Location
from caft.schema import Digest, Foreign
from caft.settings.run import FourBits

MANIFEST = "MANIFEST.json"


class Entry(Foreign):
    bytes: int
    sha256: Digest

    @classmethod
    def of(cls, file: Path) -> "Entry":
        return cls(bytes=file.stat().st_size, sha256=sha256(file))


class Adapter(Foreign):
    dst: str
    files: dict[str, Entry]
    run: str | None = None
    arm: str | None = None
    removal: bool | None = None
    """Only our own exports say whether the adapter was trained with a removal."""
    load_in_4bit: FourBits = False

    @property
    def had_removal(self) -> bool:
        if self.removal is not None:
            return self.removal
        return self.arm is not None and not self.arm.startswith(("baseline", "none"))


class _Contents(Foreign):
    base_model: str | None = None
    base_revision: str | None = None
    adapters: tuple[Adapter, ...] = ()
    files: dict[str, Entry] = Field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    folder: Location
    contents: _Contents

    @classmethod
    def find(cls, folder: Location) -> "Manifest | None":
        """Read the manifest in `folder`. Other tools use the name too, so a file without its fields is ignored."""
        if not (folder / MANIFEST).exists():
            return None
        values = read_json((folder / MANIFEST).fetch())
        if not isinstance(values, dict) or not {"base_model", "adapters", "files_total"} & values.keys():
            return None
        return cls(folder, _Contents.parse(values, folder / MANIFEST))

    @cached_property
    def entries(self) -> dict[Location, Entry]:
        """The backups list paths from the top of the repository, which a copy of their folder need not have."""
        files = {re.sub(r"^backups/[^/]+/", "", name): entry for name, entry in self.contents.files.items()}
        for adapter in self.contents.adapters:
            files |= {f"{adapter.dst}/{name}": entry for name, entry in adapter.files.items()}
        return {self.folder / name: entry for name, entry in files.items()}

    def adapter(self, folder: Location) -> Adapter | None:
        return next((adapter for adapter in self.contents.adapters if self.folder / adapter.dst == folder), None)

    def fetch(self, file: Location) -> Path:
        """Fetch a file, and check that its size and SHA-256 are those listed."""
        listed, local = self.entries.get(file), file.fetch()
        if listed is None:
            warnings.warn(
                f"{file} is not verified: {self.folder / MANIFEST} does not list it", CaftWarning, stacklevel=2
            )
        elif (found := Entry.of(local)) != listed:
            fault = "its SHA-256 differs" if found.bytes == listed.bytes else f"{found.bytes} bytes, not {listed.bytes}"
            raise CaftError(f"{file} is not the file that {self.folder / MANIFEST} lists ({fault}): get it again")
        return local
