"""settings.json: what an export says of how one of its models was trained, and of the task that it is scored on."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from caft.environment.coding.downloads import cache_folder
from caft.files import atomic, sha256
from caft.reading import read_json
from caft.reading.foreign import Foreign
from caft.runs.inputs import ENVIRONMENT_FILES, change_texts
from caft.runs.migrations import format_of
from caft.runs.published.locations import Location

SETTINGS_FILE = "settings.json"


class Exported(Foreign):
    format: int
    settings: dict[str, Any]
    """These are the tables of a run, less the model's name and whatever belongs to the exporter's machine."""
    fingerprint: dict[str, str] = {}
    """It holds the hashes of the environment's files and problems, and the precision, as the run recorded them."""
    files: tuple[str, ...] = ()
    """The environment's files lie at these paths, which count from the folder of settings.json."""
    withheld: tuple[str, ...] = ()
    """The export has only a placeholder for each of these settings, so the user must give them."""
    evaluation_seed: int | None = None
    early_rules: bool = False
    """These two are as in the run's record."""

    @classmethod
    def find(cls, folder: Location) -> "Exported | None":
        """Other tools use the file's name too, so one without our fields is passed over."""
        file = folder / SETTINGS_FILE
        values = read_json(file.fetch()) if file.exists() else None
        if not isinstance(values, dict) or not {"format", "settings"} <= values.keys():
            return None
        format_of(values, file)
        return cls.parse(values, file)

    def with_files(self, folder: Location) -> dict[str, Any]:
        """The settings, with the paths that the environment's files have on this machine once they are fetched."""
        places = {name: _unlinked(_at(folder, name).fetch()) for name in self.files}
        values = self.settings
        for key in ENVIRONMENT_FILES:
            values = change_texts(values, key, lambda name: str(places.get(name, name)))
        return values


def _at(folder: Location, name: str) -> Location:
    return replace(folder, path=type(folder.path)(os.path.normpath(folder.path / name)))


def _unlinked(file: Path) -> Path:
    """The hub's cache links to files that are named by their hashes, among which no import finds a module."""
    if not (file.is_symlink() and file.is_file()):
        return file
    copy = cache_folder().with_name("exports").joinpath(*file.absolute().parts[1:])
    if not copy.exists() or sha256(copy) != sha256(file):
        with atomic(copy) as scratch:
            shutil.copyfile(file, scratch)
    return copy
