"""The settings that a checkpoint was trained with, for the calls and commands that are given nothing else."""

import re
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

from caft.errors import CaftError, CaftWarning
from caft.reading import read_json
from caft.reading.foreign import Foreign
from caft.runs.finding import Checkpoint
from caft.runs.folder import RunFolder, is_run, run_holding
from caft.runs.inputs import ENVIRONMENT_FILES, hash_input, hash_label, relocate_inputs
from caft.runs.record import RunRecord, check_format
from caft.runs.supervised import START
from caft.settings import ModelSettings, RunSettings
from caft.settings.changes import changed, merged

_STUDY_FILE = "study.json"
_TABLES = RunSettings.model_fields.keys() - {"remedies", "monitor"}
"""Those two are left out because they act only in the training that is over."""


def trained_with(checkpoint: Checkpoint, reference: str | PathLike[str], model: str | None = None) -> RunSettings:
    """The settings of the checkpoint's own run if it is one of ours, and otherwise the defaults for its model.

    `model` is the base model of a checkpoint that names none. Stored settings never let code run unconfined.
    """
    run = run_holding(checkpoint.folder.resolve())
    record = run.read_record() if run else None
    if run and record:
        settings = _settings_of_run(run, record)
        _warn_of_changed_files(settings, record, run)
        return settings.but(environment=settings.environment.but(unconfined=False))
    if name := checkpoint.model or model:
        revision = checkpoint.revision if checkpoint.model else None
        return RunSettings(model=ModelSettings(name=name, revision=revision, load_in_4bit=checkpoint.load_in_4bit))
    raise CaftError(f"which model? {reference} does not name its base model: give --model, or the setting model.name")


def study_holding(checkpoint: Checkpoint) -> Path | None:
    """The folder of the study that the checkpoint lies in, if it lies in one."""
    run = run_holding(checkpoint.folder.resolve())
    return _study_around(_origin(run)) if run else None


class _Arm(Foreign):
    set: dict[str, Any] = {}
    continues: str | None = None
    seeds: tuple[int, ...] | None = None


class _Source(Foreign):
    seeds: tuple[int, ...] = ()


class _Runs(Foreign):
    """What a stored study says of which runs it has, and of how their settings differ from its own."""

    seeds: tuple[int, ...]
    arms: dict[str, _Arm]
    source: _Source = _Source()

    def changes_of(self, run: RunFolder) -> dict[str, Any] | None:
        """None is for a run that only lies among the study's."""
        if run.path.name == START:
            return {}
        match = re.fullmatch(r"(runs|sources)/(.+)-seed(\d+)", f"{run.path.parent.name}/{run.path.name}")
        if match is None:
            return None
        kind, arm, seed = match[1], match[2], int(match[3])
        if kind == "sources":
            return {} if seed in self.source.seeds else None
        is_listed = arm in self.arms and seed in (self.arms[arm].seeds or self.seeds)
        return self._set_by(arm) if is_listed else None

    def _set_by(self, arm: str) -> dict[str, Any]:
        parent = self.arms[arm].continues
        return merged(self._set_by(parent) if parent else {}, self.arms[arm].set)


def _settings_of_run(run: RunFolder, record: RunRecord) -> RunSettings:
    """A run's record leaves out what may change as it goes on, such as `[evaluation]`, so its study comes first."""
    recorded = record.model_dump(mode="json", include=_TABLES)
    origin = _origin(run)
    study = _study_around(origin)
    if study is None:
        return RunSettings.parse(recorded, run.path)

    file = study / _STUDY_FILE
    stored = read_json(file)
    check_format(stored.get("format") if isinstance(stored, dict) else None, file)
    changes = _Runs.parse(stored.get("settings"), file).changes_of(origin)
    if changes is None:
        return RunSettings.parse(recorded, run.path)
    if origin.path.name != START:
        changes = merged(changes, {"training": {key: recorded["training"][key] for key in ("steps", "checkpoints")}})
    values = relocate_inputs(changed(stored["settings"], changes), study, [record.fingerprint])
    return RunSettings.parse({table: values[table] for table in _TABLES & values.keys()}, file)


def _origin(run: RunFolder) -> RunFolder:
    """What was distilled from a run has that run's settings."""
    parent = RunFolder(run.path.parent)
    return parent if run.path == parent.distilled and is_run(parent.path) else run


def _study_around(run: RunFolder) -> Path | None:
    folder = run.path.parent if run.path.name == START else run.path.parent.parent
    return folder if (folder / _STUDY_FILE).exists() else None


def _warn_of_changed_files(settings: RunSettings, record: RunRecord, run: RunFolder) -> None:
    for key in ENVIRONMENT_FILES:
        file = Path(getattr(settings.environment, key.removeprefix("environment.")) or "")
        recorded = record.fingerprint.get(hash_label(key))
        if recorded and file.is_file() and hash_input(file) != recorded:
            warnings.warn(f"{file} has changed since {run.path.name} was trained", CaftWarning, stacklevel=3)
