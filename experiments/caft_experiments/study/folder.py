"""The study folder: where everything lies, and which study it holds."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from caft.errors import CaftError, CaftWarning
from caft.files import write_json
from caft.reading import read_json
from caft.runs.folder import RunFolder
from caft.runs.inputs import Fingerprint, change_texts, relocate, relocate_inputs
from caft.runs.record import FORMAT, check_format, package_versions
from caft.runs.supervised import START, TUNING, SupervisedFolder
from caft_experiments.study.settings import Study
from caft_experiments.study.tables import places_of

SMOKE_MODEL = "builtin:smoke"


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "study.json"

    @property
    def tuning_file(self) -> Path:
        """It holds a tuned study as it was declared, and what was tried. study.json then holds what was chosen."""
        return self.path / "tuning.json"

    @property
    def trials(self) -> "StudyFolder":
        """The study that tunes this one lies here."""
        return StudyFolder(self.path / TUNING)

    @property
    def home(self) -> Path:
        """The start, the sources and the directions lie here. The trials share those of the study that they tune."""
        resolved = self.path.resolve()
        is_trials = resolved.name == TUNING and StudyFolder(resolved.parent).tuning_file.exists()
        return resolved.parent if is_trials else self.path

    @property
    def screen_file(self) -> Path:
        return self.home / "directions" / "screen.json"

    def screen_answers(self, row: int) -> Path:
        """This file holds the answers behind one of the screen's rows, which count from 0."""
        return self.home / "directions" / "screen" / f"row-{row}.jsonl"

    @property
    def smoke_model(self) -> Path:
        return self.home.resolve() / "model"

    @property
    def start(self) -> SupervisedFolder:
        return SupervisedFolder(self.home / START)

    def placed(self, study: Study) -> Study:
        """`study` as it runs here: a model that is made on the spot lies in this folder."""
        is_made = study.model.name == SMOKE_MODEL
        return study.but(model=study.model.but(name=str(self.smoke_model))) if is_made else study

    def locked(self, part: str) -> FileLock:
        """The lock waits for any other process that is writing this part of the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock((self.home if part == "directions" else self.path) / f".{part}.lock")

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / "runs" / f"{arm}-seed{seed}")

    def source(self, seed: int) -> RunFolder:
        return RunFolder(self.home / "sources" / f"source-seed{seed}")

    def direction(self, name: str) -> Path:
        return self.home / "directions" / f"{name}.safetensors"

    def log(self, arm: str, seed: int) -> Path:
        return self.path / "logs" / f"{self.run(arm, seed).path.name}.log"

    def all_runs(self) -> list[RunFolder]:
        """Every run and source that lies here, whatever study.json lists."""
        paths = [*self.home.glob("sources/source-seed*"), *self.path.glob("runs/*-seed*")]
        return [RunFolder(path) for path in sorted(paths)]

    def study(self) -> Study:
        """The stored study, read through today's settings, with its paths mended if its project has moved."""
        return self._parsed(self._record(), self.record_file)

    def declared_study(self) -> Study:
        """The study as its file gave it: with its sweeps, if it is tuned."""
        tuning = self.tuning()
        return self._parsed(tuning, self.tuning_file) if tuning else self.study()

    def tuning(self) -> dict[str, Any] | None:
        return _read_record(self.tuning_file) if self.tuning_file.exists() else None

    def save_tuning(self, declared: Study, arms: dict[str, Any]) -> None:
        """`arms` says what each arm has tried, and what was chosen."""
        record = {"format": FORMAT, "settings": declared.model_dump(mode="json"), "arms": arms}
        if record != self.tuning():
            write_json(self.tuning_file, record)

    def _parsed(self, record: dict[str, Any], file: Path) -> Study:
        values = record.get("settings")
        if self._relocated(values, []) != values:
            # Something has moved, so it is worth reading the hashes that tell the right files from their namesakes.
            values = self._relocated(values, self._fingerprints())
        return Study.parse(values, file)

    def _relocated(self, values: Any, fingerprints: list[Fingerprint]) -> Any:
        values = relocate_inputs(values, self.path, fingerprints, places_of)
        return change_texts(values, "source.adapters.*", self._relocated_source)

    def _relocated_source(self, reference: str) -> str:
        """The search starts above this folder, whose own runs have the same names as any other study's."""
        found = relocate(reference, self.home.resolve().parent)
        if found != reference:
            warnings.warn(f"the source {reference} is gone, so {found} is taken for it", CaftWarning, stacklevel=1)
        return found

    def stored_study(self) -> Study | None:
        return self.study() if self.record_file.exists() else None

    def versions(self) -> dict[str, str]:
        """The packages' versions when the study was begun."""
        return dict(self._record().get("versions", {}))

    def save_study(self, study: Study) -> None:
        """A study that is stored already leaves its file as it is."""
        settings = study.model_dump(mode="json")
        versions = package_versions()
        if self.record_file.exists():
            if Study.parse(self._record().get("settings"), self.record_file).model_dump(mode="json") == settings:
                return
            versions = self.versions()
        write_json(self.record_file, {"format": FORMAT, "settings": settings, "versions": versions})

    def _record(self) -> dict[str, Any]:
        if self.record_file.exists():
            return _read_record(self.record_file)
        if self.tuning_file.exists():
            raise CaftError(f"{self.path} is still being tuned, and its trials so far are in {self.trials.path}")
        raise CaftError(f"{self.path} is not a study folder: it holds no study.json")

    def _fingerprints(self) -> list[Fingerprint]:
        fingerprints: list[Fingerprint] = []
        for run in self.all_runs():
            try:
                if record := run.read_record():
                    fingerprints.append(record.fingerprint)
            except CaftError:
                continue  # A damaged record is named when its run is checked or reported.
        return fingerprints


def _read_record(file: Path) -> dict[str, Any]:
    record = read_json(file)
    check_format(record.get("format") if isinstance(record, dict) else None, file)
    return dict(record)
