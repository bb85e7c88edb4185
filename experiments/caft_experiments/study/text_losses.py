"""text-loss.json: each shipped model's loss on `evaluation.text`, beside its start's. Nothing here imports torch."""

import warnings
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt

from caft.errors import CaftError, CaftWarning
from caft.files import write_json
from caft.runs.inputs import EVALUATION_TEXT, hash_input, hash_label
from caft.runs.matching import changes
from caft.runs.migrations import FORMAT, format_of
from caft.runs.supervised import SupervisedFolder
from caft.schema import Foreign
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study


class TextLoss(Foreign):
    """One run's row. Its losses are in nats a token."""

    arm: str
    seed: int
    loss: float
    start: float
    tokens: PositiveInt
    adapter: str
    """The SHA-256 of the weights that were scored."""
    model: dict[str, Any]
    """The identity of the model beneath, in which an arm may differ from the others."""


class TextLosses(Foreign):
    """All the rows are of one text."""

    format: int = FORMAT
    text: dict[str, str] = {}
    """The identity of that text: its path and its hash."""
    runs: list[TextLoss] = []

    @classmethod
    def current(cls, study: Study, folder: StudyFolder, *, as_scored: bool = False) -> Self:
        """The stored rows that hold for the study's text, and for its models as they are now.

        With `as_scored`, a file that has been edited since counts as it was, as every input does in a report.
        """
        file, path = folder.text_loss_file, study.evaluation.text
        if path is None:
            return cls()
        text = {EVALUATION_TEXT: path}
        if not as_scored and Path(path).is_file():
            text[hash_label(EVALUATION_TEXT)] = hash_input(Path(path))
        if not file.exists():
            return cls(text=text)
        try:
            stored = cls.read(file)
        except CaftError as error:
            warnings.warn(f"the stored losses on the text are left out, since {error}", CaftWarning, stacklevel=2)
            return cls(text=text)
        format_of(dict(stored), file)
        if changes(stored.text, text):
            return cls(text=text)
        return cls(text=stored.text | text, runs=[row for row in stored.runs if _is_current(row, study, folder)])

    def of(self, run: RunId) -> TextLoss | None:
        return next((row for row in self.runs if (row.arm, row.seed) == run), None)

    def save(self, folder: StudyFolder) -> None:
        write_json(folder.text_loss_file, self.model_dump())


def shipped_adapter(study: Study, folder: StudyFolder, run_id: RunId) -> Path | None:
    """The folder of the run's shipped adapter, if that is whole. It holds any primed start too."""
    run, last = folder.run(*run_id), study.steps_of(run_id.arm)
    if study.origin(run_id.arm).distill:
        return run.distilled if SupervisedFolder(run.distilled).is_whole() else None
    return run.checkpoint(last) if run.is_usable(last) else None


def hash_adapter(adapter: Path) -> str:
    return hash_input(adapter / "adapter_model.safetensors")


def _is_current(row: TextLoss, study: Study, folder: StudyFolder) -> bool:
    """A loss outlives a model that was deleted to save space, as its evaluations do."""
    if (run := RunId(row.arm, row.seed)) not in study.runs():
        return False
    adapter = shipped_adapter(study, folder, run)
    return hash_adapter(adapter) == row.adapter if adapter else bool(folder.run(*run).cells())
