"""The study of a checkpoint, for the commands that take a checkpoint and no study."""

import json
from collections.abc import Sequence

from caft.errors import CaftError
from caft.runs.finding import find_checkpoint
from caft.runs.inputs import MODEL
from caft.runs.trained_with import Task, study_holding, trained_with
from caft.settings.changes import flattened
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.loading import overridden, with_overrides
from caft_experiments.study.settings import Study


def study_of_checkpoint(
    checkpoint: str | None,
    model: str | None,
    overrides: Sequence[str] = (),
    *,
    task: Task = "needed",
    trust_code: bool = False,
) -> Study:
    """The settings that the checkpoint was trained with, and its study's `[fit]` if it lies in one.

    The caller makes the `overrides`, which here only tell what the user has named.
    """
    reference = checkpoint or model
    if not reference:
        raise CaftError("which model? Give a checkpoint, --model or --study")
    found = find_checkpoint(checkpoint) if checkpoint else None
    given = flattened(with_overrides({}, overrides)) | {MODEL: model}
    values = dict(trained_with(found, reference, given, task=task, trust_code=trust_code))
    if found and (folder := study_holding(found)):
        study = StudyFolder(folder).study()
        values |= {"name": study.name, "fit": study.fit}
    return Study.parse(values, reference)


def with_model(study: Study, model: str | None) -> Study:
    """`study` on another model, to which the first model's revision does not apply."""
    if model in (None, study.model.name):
        return study
    return overridden(study.but(model=study.model.but(revision=None)), [f"model.name={json.dumps(model)}"])
