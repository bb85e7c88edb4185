"""Scoring a study's shipped models, and their start, on `evaluation.text`."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from caft.errors import CaftError, CaftWarning, about
from caft.evaluation.text_loss import text_loss, windows_of
from caft.models.identity import model_fingerprint
from caft.models.loading import check_weights, device_of, dtype_of
from caft.progress import Display
from caft.runs.inputs import MODEL
from caft.runs.matching import PRECISION, Identity, changes
from caft.runs.supervised import start_fingerprint
from caft.settings import ModelSettings
from caft_experiments.runner.plan import RunWork, Task, counted
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study
from caft_experiments.study.text_losses import TextLoss, TextLosses, hash_adapter, shipped_adapter


def check_text(study: Study, folder: StudyFolder, work: Mapping[RunId, RunWork]) -> list[Task]:
    """Refuse a text that cannot be scored, if any of these runs still needs it, and give the task of scoring it."""
    if (path := study.evaluation.text) is None:
        return []
    stored = TextLosses.current(study, folder)
    left = [run for run in work if not (work[run].is_finished and stored.of(run))]
    if left and not Path(path).is_file():  # A pipe would not do, since the text is read more than once.
        raise CaftError(f"evaluation.text: {path} is not a file")
    for model in {repr(model): model for model in (study.settings_of(run.arm).model for run in left)}.values():
        check_weights(model)
        with about("evaluation.text"):
            windows_of(path, model)
    return [Task("loss on the text", counted(len(left), "shipped model") if left else "")]


def score_text(study: Study, folder: StudyFolder, runs: Sequence[RunId], display: Display) -> None:
    """Score those of `runs` that have shipped, and lack a loss on the text as it is now."""
    if (path := study.evaluation.text) is None:
        return
    start = folder.start.path if study.priming else None
    windows_for = cache(lambda arm: windows_of(path, study.settings_of(arm).model))

    def score(arm: str, adapter: Path | None, name: str) -> float:
        windows, doing = windows_for(arm), f"scoring {name} on the text"
        loss = text_loss(
            study.settings_of(arm), adapter, windows, lambda done: display.doing(doing, done, len(windows))
        )
        display.say(f"{name}  loss on the text {loss:.3f} nats a token")
        return loss

    with folder.locked("text-loss"):
        losses = TextLosses.current(study, folder)
        if losses.runs:
            losses.save(folder)  # The text may have moved.
        for run in [run for run in runs if not losses.of(run) and folder.run(*run).failure() is None]:
            adapter = shipped_adapter(study, folder, run)
            if adapter is None or (start and not folder.start.is_whole()):
                if folder.run(*run).cells():
                    message = f"{run} is left without a loss on the text: its shipped model or its start is gone"
                    warnings.warn(message, CaftWarning, stacklevel=2)
                continue
            model = _identity(study.settings_of(run.arm).model) | start_fingerprint(start)
            known = [row.start for row in losses.runs if not changes(row.model, model)]
            row = TextLoss(
                **run._asdict(),
                start=known[0] if known else score(run.arm, start, "the start"),
                loss=score(run.arm, adapter, folder.run(*run).path.name),
                tokens=sum(len(window.answer) for window in windows_for(run.arm)),
                adapter=hash_adapter(adapter),
                model=model,
            )
            losses.runs.append(row)
            losses.save(folder)


def _identity(model: ModelSettings) -> Identity:
    precision = dtype_of(model, on_gpu=device_of(model).type == "cuda")
    return {MODEL: model.name, "load_in_4bit": model.load_in_4bit, PRECISION: precision} | model_fingerprint(model)
