"""The settings that a checkpoint was trained with, from its run's record or its export's settings.json."""

import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from caft.environment import EnvironmentSettings, load_environment
from caft.environment.coding.downloads import cache_folder
from caft.environment.fingerprint import PROBLEMS_LABEL, hash_files, hash_modules
from caft.environment.importing import FolderImporter
from caft.errors import CaftError
from caft.files import atomic, sha256
from caft.reading import read_json
from caft.runs.finding import Checkpoint, find_adapter_folder, find_checkpoint
from caft.runs.folder import RunFolder, origin_of, run_holding
from caft.runs.inputs import (
    ENVIRONMENT_FILES,
    MODEL,
    Fingerprint,
    change_texts,
    forms_of,
    hash_label,
    label_in,
    relocate_inputs,
)
from caft.runs.matching import PRECISION
from caft.runs.migrations import AnySettings, Rules, format_of, upgraded_study
from caft.runs.published.locations import Location, find_location
from caft.runs.record import RunRecord
from caft.runs.supervised import DATA_HASH, START
from caft.runs.trust import require_trust, risks_of
from caft.schema import Foreign
from caft.settings import MAIN, ModelSettings, RunSettings
from caft.settings.changes import merged
from caft.settings.resource_keys import is_under

Task = Literal["unused", "shown", "needed"]
"""What a call does with the environment. Where a problem is only shown, the built-in task may stand in."""


_STUDY_FILE = "study.json"
_TABLES = RunSettings.model_fields.keys() - {"remedies", "monitor"}
"""Those two are left out because they act only in the training that is over."""


SETTINGS_FILE = "settings.json"


class Exported(Foreign):
    """What an export says of how one of its models was trained, and of the task that it is scored on."""

    format: int
    settings: dict[str, Any]
    """The tables of a run, less the model's name and whatever belongs to the exporter's machine."""
    fingerprint: dict[str, str] = {}
    """The hashes of the environment's files and problems, and the precision, as the run recorded them."""
    files: tuple[str, ...] = ()
    """The environment's files lie at these paths, which count from the folder of settings.json."""
    withheld: tuple[str, ...] = ()
    """The export has only a placeholder for each of these settings, so the user must give them."""
    evaluation_seed: int | None = None
    early_rules: bool = False
    """Both are as in the run's record."""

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
        for key in (form for each in ENVIRONMENT_FILES for form in forms_of(each)):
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


@dataclass(frozen=True)
class Stored:
    """Settings as a folder has them. Only `trained_with` may hand them to anything that acts on them."""

    settings: RunSettings
    source: object
    has_task: bool = True
    fingerprint: Fingerprint = field(default_factory=dict)
    withheld: tuple[str, ...] = ()
    evaluation_seed: int | None = None
    rules: Rules = field(default_factory=Rules)


def trained_with(
    checkpoint: Checkpoint | None,
    reference: str | PathLike[str],
    given: Mapping[str, Any] = {},
    *,
    task: Task = "needed",
    trust_code: bool = False,
) -> RunSettings:
    """The settings of the checkpoint's run or export, and otherwise the defaults for its model.

    With no `checkpoint`, `reference` is a whole model. `given` holds the settings that the caller will change for the
    user, by their dotted keys. Stored settings never let code run unconfined.
    """
    stored = stored_with(checkpoint, reference, given.get(MODEL), with_files=task != "unused")
    settings = in_trained_precision(stored.settings, stored.fingerprint)
    if task == "unused":
        settings = settings.but(environment={}, environments={}, evaluation=settings.evaluation.but(primary=None))

    def is_given(name: str, *keys: str) -> bool:
        return any(f"{stored.settings.table_of(name)}.{key}" in given for key in keys)

    settings = settings.with_environments(lambda name, table: table.but(unconfined=False))
    # The ids that were left out are of another file's problems.
    settings = settings.with_environments(
        lambda name, table: table.but(exclude=()) if is_given(name, "problems", "heldout_problems") else table
    )
    if task == "needed" and not stored.has_task and not is_given(MAIN, "file", "problems"):
        raise CaftError(
            f"{reference} does not say which task it was trained on. Name one with --study STUDY, "
            "--set environment.file=FILE, or --set environment.problems=builtin for the built-in coding task. "
            "In Python, give the study before the checkpoint, or one of those keys in `set`"
        )
    if task != "unused":
        _check_files(stored, given)
    require_trust([r for r in risks_of([settings]) if not is_under(r.key, given)], stored.source, trust_code)
    for name, table in settings.named_environments.items():
        changed = [key for key in given if is_under(key, [settings.table_of(name)]) and not key.endswith(".unconfined")]
        if table.file and not changed:
            _check_problems(stored, name, table)
    return settings


def in_trained_precision(settings: AnySettings, fingerprint: Fingerprint) -> AnySettings:
    """`auto` means another precision on another kind of machine, so it gives way to the one that a run recorded."""
    if settings.model.dtype not in ("auto", "fastest") or PRECISION not in fingerprint:
        return settings
    return settings.but(model=settings.model.but(dtype=fingerprint[PRECISION]))


def rounded_as_trained(settings: AnySettings, reference: str | PathLike[str] | None) -> AnySettings:
    """Give `settings` with the model in 4 bits, if the checkpoint at `reference` records that it was trained so."""
    scheme = find_checkpoint(reference).load_in_4bit if reference else False
    return settings.but(model=settings.model.but(load_in_4bit=scheme)) if scheme else settings


def stored_with(
    checkpoint: Checkpoint | None, reference: str | PathLike[str], model: str | None = None, *, with_files: bool = True
) -> Stored:
    """`model` is the base model of a checkpoint that names none. `with_files` fetches an export's environment."""
    if checkpoint is None:
        whole = ModelSettings(name=fspath(reference))
        folder = None
        if with_files or Path(reference).is_dir():
            with suppress(CaftError):  # Loading the model says what is wrong with its name.
                folder = find_location(whole.name)
        return _of_export(folder, whole, with_files) or Stored(RunSettings(model=whole), reference)
    run = run_holding(checkpoint.folder.resolve())
    if run and (record := run.read_record()):
        record = origin_of(run).read_record() or record
        has_task, rules = DATA_HASH not in record.fingerprint, (record.evaluation_seed, record.rules)
        return Stored(_settings_of_run(run, record), run.path, has_task, record.fingerprint, (), *rules)
    if not (name := checkpoint.model or model):
        raise CaftError(
            f"which model? {reference} does not name its base model: give --model, or the setting model.name"
        )
    revision = checkpoint.revision if checkpoint.model else None
    base = ModelSettings(name=name, revision=revision, load_in_4bit=checkpoint.load_in_4bit)
    exported = _of_export(find_adapter_folder(reference), base, with_files)
    return exported or Stored(RunSettings(model=base), reference, has_task=False)


def _of_export(folder: Location | None, model: ModelSettings, with_files: bool) -> Stored | None:
    exported = Exported.find(folder) if folder else None
    if not folder or not exported:
        return None
    values = exported.with_files(folder) if with_files else exported.settings
    values = merged(values, {"model": model.model_dump(include={"name", "revision"})})
    file = folder / SETTINGS_FILE
    settings = RunSettings.parse({table: values[table] for table in _TABLES & values.keys()}, file)
    has_task = bool(values.keys() & {"environment", "environments"})
    rules = exported.evaluation_seed, Rules.of(exported.early_rules)
    return Stored(settings, file, has_task, exported.fingerprint, exported.withheld, *rules)


def _check_files(stored: Stored, given: Collection[str]) -> None:
    """Refuse to score another task than the one that was trained on. A file that the user names is taken as it is."""
    if absent := [key for key in stored.withheld if not any(is_under(own, [key]) for own in given)]:
        raise CaftError(f"{stored.source} leaves out {absent[0]}: give it with --set, or name a study with --study")
    for name in stored.settings.named_environments:
        for key in ENVIRONMENT_FILES:
            own_key = key.replace("environment", stored.settings.table_of(name))
            if own_key not in given and (file := changed_file(stored, key, name)):
                raise CaftError(
                    f"{file} has changed since {stored.source} was trained. Put it back, or use it as it is now "
                    f"with --set {own_key}={file_of(stored.settings, key, name)}"
                )


def file_of(settings: RunSettings, key: str, name: str = MAIN) -> str:
    """What the environment `name` gives for one of `ENVIRONMENT_FILES`."""
    return str(getattr(settings.named_environments[name], key.removeprefix("environment.")) or "")


def changed_file(stored: Stored, key: str, name: str = MAIN) -> str | None:
    """Name the file of the setting `key`, or a module that it imports, if that is not as it was in training."""
    file = file_of(stored.settings, key, name)
    hashes = hash_files({key.removeprefix("environment."): file})
    if hashes and key == "environment.file":
        hashes |= hash_modules(FolderImporter(Path(file)))
    for label, digest in hashes.items():
        if stored.fingerprint.get(label_in(name, label), digest) != digest:
            return file if label == hash_label(key) else f"the {label.removeprefix(hash_label(''))} of {file}"
    return None


def _check_problems(stored: Stored, name: str, table: EnvironmentSettings) -> None:
    """An environment's file may read data that no setting names, which only its problems can show."""
    if recorded := stored.fingerprint.get(label_in(name, PROBLEMS_LABEL)):
        with closing(load_environment(table)) as environment:
            if environment.fingerprint()[PROBLEMS_LABEL] != recorded:
                raise CaftError(
                    f"{table.file} gives other problems than when {stored.source} was trained. Put back the data that "
                    f"it reads, or use it as it is now with --set {stored.settings.table_of(name)}.file={table.file}"
                )


def study_holding(checkpoint: Checkpoint) -> Path | None:
    """The folder of the study that the checkpoint lies in, if it lies in one."""
    run = run_holding(checkpoint.folder.resolve())
    return _study_around(origin_of(run)) if run else None


def _settings_of_run(run: RunFolder, record: RunRecord) -> RunSettings:
    values, study = record.model_dump(mode="json", include=_TABLES), _study_around(origin_of(run))
    if study is None:  # A run by itself may have come from another machine.
        del values["model"]["device"]
    elif run.path.name == START:  # Its own record holds nothing that is set for RL, so it samples as its study does.
        stored = upgraded_study(read_json(study / _STUDY_FILE), study / _STUDY_FILE)
        values = relocate_inputs(stored["settings"], study, [record.fingerprint])
    return RunSettings.parse({table: values[table] for table in _TABLES & values.keys()}, run.path)


def _study_around(run: RunFolder) -> Path | None:
    folder = run.path.parent if run.path.name == START else run.path.parent.parent
    return folder if (folder / _STUDY_FILE).exists() else None
