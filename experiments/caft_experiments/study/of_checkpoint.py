"""The settings that a checkpoint was trained with, for the commands that take a checkpoint and no study."""

import json
import warnings
from pathlib import Path

from caft.errors import CaftError, CaftWarning
from caft.runs.finding import find_checkpoint
from caft.runs.folder import RunFolder, is_run, run_holding
from caft.runs.inputs import ENVIRONMENT_FILES, hash_input, hash_label
from caft.runs.record import RunRecord
from caft.runs.supervised import START
from caft.settings import RunSettings
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.loading import overridden
from caft_experiments.study.settings import Study


def study_of_checkpoint(checkpoint: str | None, model: str | None) -> Study:
    """The settings of the checkpoint's own run if it is one of ours, and otherwise the defaults for its model."""
    found = find_checkpoint(checkpoint) if checkpoint else None
    run = run_holding(found.folder.resolve()) if found else None
    if run and (record := run.read_record()):
        study = _study_of_run(run, record)
        _warn_of_changed_files(study, record, run)
        return study
    if found and found.model:
        return Study.parse({"model": {"name": found.model, "revision": found.revision}}, checkpoint)
    if model:
        return Study.parse({"model": {"name": model}}, "--model")
    raise CaftError("which model? Give a checkpoint, --model or --study")


def with_model(study: Study, model: str | None) -> Study:
    """`study` on another model, to which the first model's revision does not apply."""
    if model in (None, study.model.name):
        return study
    return overridden(study.but(model=study.model.but(revision=None)), [f"model.name={json.dumps(model)}"])


def _study_of_run(run: RunFolder, record: RunRecord) -> Study:
    """A run's own settings, with its study's `[fit]` if it lies in one."""
    is_start = run.path.name == START and StudyFolder(run.path.parent).record_file.exists()
    if run.path == RunFolder(run.path.parent).distilled and is_run(run.path.parent):
        run = RunFolder(run.path.parent)
    folder = StudyFolder(run.path.parent if is_start else run.path.parent.parent)
    settings: RunSettings = record
    others = {}
    if study := folder.stored_study():
        others = {"name": study.name, "fit": study.fit}
        by_folder = {folder.run(*each).path: study.settings_of(each.arm) for each in study.runs()}
        by_folder |= {folder.source(seed).path: study.source_settings() for seed in study.source.seeds}
        by_folder |= {folder.start.path: study}
        settings = by_folder.get(run.path, record)
    values = {key: getattr(settings, key) for key in RunSettings.model_fields.keys() - {"remedies", "monitor"}}
    return Study.parse(values | others, run.path)


def _warn_of_changed_files(settings: RunSettings, record: RunRecord, run: RunFolder) -> None:
    for key in ENVIRONMENT_FILES:
        file = Path(getattr(settings.environment, key.removeprefix("environment.")) or "")
        recorded = record.fingerprint.get(hash_label(key))
        if recorded and file.is_file() and hash_input(file) != recorded:
            warnings.warn(f"{file} has changed since {run.path.name} was trained", CaftWarning, stacklevel=3)
