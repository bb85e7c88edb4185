"""A `diagnostics/` folder: what `caft diagnose` found, apart from a run's evaluations. docs/formats.md describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from caft.errors import CaftError
from caft.files import sha256, write_json
from caft.reading import read_json
from caft.runs.matching import Identity, read_if_whole, require_same
from caft.runs.migrations import FORMAT, format_of
from caft.runs.rollouts import Rollout, read_rollouts, write_rollouts

Diagnostic = Literal["projection", "gap", "leak", "forced-prefix", "re-elicitation"]
DIAGNOSTICS: tuple[Diagnostic, ...] = get_args(Diagnostic)
FOLDER = "diagnostics"
_INPUTS = "inputs"

Finding = dict[str, Any]
"""What one diagnostic found in one model."""
Answers = Mapping[str, Sequence[Rollout]]
"""The graded answers behind a record, under names of its own choice."""


class Stage(NamedTuple):
    """One of a run's models. Step 0 is the start."""

    step: int
    distilled: bool = False

    def __str__(self) -> str:
        return "distilled" if self.distilled else f"step-{self.step}"

    @classmethod
    def of(cls, finding: Finding) -> "Stage":
        return cls(finding["step"], finding["distilled"])


START = Stage(0)


@dataclass(frozen=True)
class DiagnosticsFolder:
    """A study's holds the inputs and what was sampled from the start. Each run's holds what is that run's own."""

    path: Path

    @classmethod
    def within(cls, study_or_run: Path) -> "DiagnosticsFolder":
        return cls(study_or_run / FOLDER)

    def save_inputs(self, record: dict[str, Any], answers: Answers) -> None:
        self._save(_INPUTS, record, answers)

    def inputs(self) -> dict[str, Any] | None:
        """Give the record of the inputs, with the `digest` that each finding on them carries. It may not be there."""
        file = self._file(_INPUTS)
        if not file.exists():
            return None
        if record := self._whole(file):
            return record | {"digest": sha256(file)}
        raise CaftError(f"{self.path} is damaged: move it away, and `caft diagnose` will make it again")

    def save_identity(self, identity: Identity) -> None:
        """Note the model, problems and sampling with which the inputs were made, and the start is diagnosed."""
        write_json(self._file("made-with"), identity)

    def require_same(self, identity: Identity) -> None:
        if (file := self._file("made-with")).exists():
            advice = f"Move {self.path} away to diagnose everything anew."
            require_same(read_json(file), identity, f"{self.path} was made with", advice)

    def save_finding(self, stage: Stage, name: Diagnostic, finding: Finding, answers: Answers) -> None:
        self._save(f"{stage}-{name}", {"name": name, **stage._asdict(), **finding}, answers)

    def finding(self, stage: Stage, name: Diagnostic) -> Finding | None:
        """None, unless the finding and its answers are there, just as they were saved."""
        return self._whole(self._file(f"{stage}-{name}"))

    def findings(self, digest: str) -> list[Finding]:
        """Give the whole findings on the inputs with this `digest`, stage after stage."""
        found = [self._whole(file) for name in DIAGNOSTICS for file in self.path.glob(f"*-{name}.json")]
        return sorted((each for each in found if each and each["of"]["inputs"] == digest), key=Stage.of)

    def answers(self, record: dict[str, Any], name: str) -> list[Rollout]:
        """Give the answers that were saved under `name` with the inputs, or with a finding."""
        return read_rollouts(self.path / record["answers"][name])

    def _save(self, stem: str, record: dict[str, Any], answers: Answers) -> None:
        """The record is written last, so it stands only when all is there."""
        names = {name: f"{stem}.{name}.jsonl" for name in answers}
        for name, rollouts in answers.items():
            write_rollouts(self.path / names[name], rollouts)
        files = {file: sha256(self.path / file) for file in names.values()}
        write_json(self._file(stem), {"format": FORMAT, **record, "answers": names, "files": files})

    def _whole(self, file: Path) -> dict[str, Any] | None:
        if record := read_if_whole(file):
            format_of(record, file)
        return record

    def _file(self, stem: str) -> Path:
        return self.path / f"{stem}.json"
