"""Writing what an exported model needs to be scored on its own task: its settings, and its environment's files."""

import hashlib
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from caft.environment.base import is_path
from caft.environment.fingerprint import PACKAGES_LABEL
from caft.environment.importing import FolderImporter, code_files
from caft.errors import CaftWarning
from caft.files import sha256, write_json
from caft.runs.inputs import ENVIRONMENT_FILES
from caft.runs.matching import PRECISION, environment_of
from caft.runs.migrations import EARLY_RULES, FORMAT
from caft.runs.trained_with import SETTINGS_FILE, Exported, Stored, changed_file, file_of
from caft.settings import MAIN
from caft_experiments.export.privacy import WITHHELD, holds_secret, public

TASKS = "tasks"
_TABLES = {"model", "environment", "environments", "priming", "sampling", "training", "distilling", "evaluation"}
_OF_THIS_MACHINE = {"model": {"name", "revision", "device"}, "evaluation": {"text"}}


def write_settings(stored: Stored, folder: Path, top: Path) -> None:
    """Write settings.json into `folder`, and the environments' files under `top`. No Python file is run."""
    values = stored.settings.model_dump(mode="json", include=_TABLES, exclude=_OF_THIS_MACHINE)
    if values["priming"] and values["priming"]["data"]:
        values["priming"] = None  # Such a priming leaves no problem out, so nothing that follows training reads it.
    withheld, copies = dict.fromkeys(stored.withheld, "it was left out before"), list[str]()
    for name, table in (values.get("environments") or {MAIN: values["environment"]}).items():
        prefix = stored.settings.table_of(name)
        del table["workers"], table["unconfined"]
        for key in ENVIRONMENT_FILES:
            field, source = key.removeprefix("environment."), file_of(stored.settings, key, name)
            if not source or f"{prefix}.{field}" in withheld:
                continue
            if reason := _why_withheld(stored, key, name):
                withheld[f"{prefix}.{field}"], table[field] = reason, WITHHELD
            elif is_path(source):
                own = [os.path.relpath(copy, folder) for copy in _copy(_files_of(key, Path(source)), top)]
                table[field] = own[0]
                copies += own
        for option, value in list(table["options"].items()):
            if public(value, option) != value:
                withheld[f"{prefix}.options.{option}"] = "it looks like a secret, or a path of this machine"
                table["options"][option] = WITHHELD
    for key, reason in withheld.items():
        message = f"the export leaves out {key}, since {reason}. Whoever scores it must give that with --set"
        warnings.warn(message, CaftWarning, stacklevel=1)
    if not stored.has_task:
        del values["environment"]
    hashes = {
        label: digest
        for label, digest in stored.fingerprint.items()
        if label == PRECISION or (environment_of(label) and not label.endswith(PACKAGES_LABEL))
    }
    exported: dict[str, Any] = {"settings": values, "fingerprint": hashes, "files": copies, "withheld": list(withheld)}
    exported |= {"evaluation_seed": stored.evaluation_seed, "early_rules": stored.rules == EARLY_RULES}
    write_json(folder / SETTINGS_FILE, Exported(format=FORMAT, **exported).model_dump(mode="json"))


def _why_withheld(stored: Stored, key: str, name: str) -> str | None:
    source = file_of(stored.settings, key, name)
    if not is_path(source):
        return "its address seems to hold a key" if holds_secret(source) else None
    if not Path(source).is_file():
        return f"{source} is missing"
    if changed := changed_file(stored, key, name):
        return f"{changed} has changed since training"
    for file in _files_of(key, Path(source)).values() if key == "environment.file" else ():
        if holds_secret(file.read_text(errors="replace")):
            return f"{file} seems to hold a key"
    return None


def _files_of(key: str, file: Path) -> dict[Path, Path]:
    """The file, and then the modules that it imports from beside it, each by its place in their folder."""
    files = {Path(file.name): file}
    if key == "environment.file":
        importer = FolderImporter(file)
        beside = [module for module in code_files(importer)[1:] if module.is_relative_to(importer.folder)]
        files |= {module.relative_to(importer.folder): module for module in beside}
    return files


def _copy(files: dict[Path, Path], top: Path) -> list[Path]:
    """The folder is named by its contents, so runs that share an environment share one copy."""
    listing = "".join(f"{sha256(file)} {name}\n" for name, file in files.items())
    folder = top / TASKS / hashlib.sha256(os.fsencode(listing)).hexdigest()[:12]
    for name, file in files.items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    return [folder / name for name in files]
