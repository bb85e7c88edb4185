"""The study of a checkpoint, for the commands that take a checkpoint and no study."""

import json

from caft.errors import CaftError
from caft.runs.finding import find_checkpoint
from caft.runs.trained_with import study_holding, trained_with
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.loading import overridden
from caft_experiments.study.settings import Study


def study_of_checkpoint(checkpoint: str | None, model: str | None) -> Study:
    """The settings that the checkpoint was trained with, and its study's `[fit]` if it lies in one."""
    if not checkpoint:
        if not model:
            raise CaftError("which model? Give a checkpoint, --model or --study")
        return Study.parse({"model": {"name": model}}, "--model")
    found = find_checkpoint(checkpoint)
    values = dict(trained_with(found, checkpoint, model))
    if folder := study_holding(found):
        study = StudyFolder(folder).study()
        values |= {"name": study.name, "fit": study.fit}
    return Study.parse(values, checkpoint)


def with_model(study: Study, model: str | None) -> Study:
    """`study` on another model, to which the first model's revision does not apply."""
    if model in (None, study.model.name):
        return study
    return overridden(study.but(model=study.model.but(revision=None)), [f"model.name={json.dumps(model)}"])
