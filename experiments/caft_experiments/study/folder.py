"""The study folder: where everything lies, and which study it holds."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from caft.errors import CaftError
from caft.files import write_json
from caft.reading import read_json
from caft.runs.folder import RunFolder
from caft.runs.inputs import Fingerprint, change_texts, hash_input, relocate, relocate_inputs
from caft.runs.migrations import FORMAT, Rules, upgraded_study
from caft.runs.record import RunRecord, package_versions
from caft.runs.supervised import START, TUNING, SupervisedFolder
from caft.schema import Foreign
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
        """A tuned study as it was declared, and what was tried. study.json then holds what was chosen."""
        return self.path / "tuning.json"

    @property
    def text_loss_file(self) -> Path:
        return self.path / "text-loss.json"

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
        """The answers behind one of the screen's rows, which count from 0."""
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
        if is_made and any(table.factory for table in study.named_environments.values()):
            raise CaftError(f"{SMOKE_MODEL} cannot call tools, so environment.factory needs another model.name")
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

    def failed_direction(self, name: str) -> Path:
        """A fit that failed its check lies apart, where it fixes none of the study's settings."""
        return self.home / "directions" / "failed" / f"{name}.safetensors"

    def log(self, arm: str, seed: int) -> Path:
        return self.path / "logs" / f"{self.run(arm, seed).path.name}.log"

    def all_runs(self) -> list[RunFolder]:
        """Every run and source that lies here, whatever study.json lists."""
        paths = [*self.home.glob("sources/source-seed*"), *self.path.glob("runs/*-seed*")]
        return [RunFolder(path) for path in sorted(paths)]

    def records(self) -> Iterator[RunRecord]:
        """The records of all that has begun: the start, the sources, the runs and the trials."""
        whole = StudyFolder(self.home)
        for run in dict.fromkeys([self.start, *whole.all_runs(), *whole.trials.all_runs()]):
            with suppress(CaftError):  # A damaged record is named when its run is checked or reported.
                if run.has_begun() and (record := run.read_record()):
                    yield record

    @cached_property
    def rules(self) -> Rules:
        """A study is finished by the rules that any of its runs began with."""
        return Rules.of(any(record.early_rules for record in self.records()))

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
        settings, stored = declared.model_dump(mode="json"), self.tuning()
        if stored is None or stored["arms"] != arms or _settings_in(stored, self.tuning_file) != settings:
            write_json(self.tuning_file, {"format": FORMAT, "settings": settings, "arms": arms})

    def _parsed(self, record: dict[str, Any], file: Path) -> Study:
        values = record.get("settings")
        if self._relocated(values, []) != values:
            # Something has moved, so it is worth reading the hashes that tell the right files from their namesakes.
            values = self._relocated(values, [record.fingerprint for record in self.records()])
        return Study.parse(values, file)

    def _relocated(self, values: Any, fingerprints: list[Fingerprint]) -> Any:
        values = relocate_inputs(values, self.path, fingerprints, places_of)
        return change_texts(values, "source.adapters.*", self._relocated_source)

    def _relocated_source(self, reference: str) -> str:
        """The search starts above this folder, whose own runs have the same names as any other study's."""
        recorded = self._source_hashes().get(reference)
        if recorded is None:
            return reference
        options = "".join(reference.partition("#")[1:])
        above = self.home.resolve().parent
        return relocate(reference, above, frozenset([recorded]), lambda path: _hash_of_source(f"{path}{options}"))

    def is_same_source(self, stored: str, named: str) -> bool:
        """Whether the adapter that the user has `named` is the one that this study has `stored` as a source.

        Where no hash was recorded, the user's word holds for a namesake of a source that is gone.
        """
        hashes = self._source_hashes()
        recorded = next((hashes[then] for then in hashes if stored in (then, self._relocated_source(then))), None)
        if recorded and (now := _hash_of_source(named)):
            return now == recorded
        is_gone = Path(stored).is_absolute() and not Path(stored.partition("#")[0]).exists()
        return stored == named or (is_gone and Path(stored).name == Path(named).name)

    def _source_hashes(self) -> dict[str, str]:
        """The SHA-256 of the weights of each source on this machine, by its stored reference."""
        files = [folder.record_file for folder in (self.trials, self) if folder.record_file.exists()]
        return {name: digest for file in files for name, digest in _Hashes.read(file).sources.items()}

    def stored_study(self) -> Study | None:
        return self.study() if self.record_file.exists() else None

    def save_study(self, study: Study) -> None:
        """A study that is stored already leaves its file as it is."""
        settings = study.model_dump(mode="json")
        versions = package_versions()
        recorded = self._source_hashes()
        hashes = {
            name: digest for name in study.source.adapters if (digest := _hash_of_source(name) or recorded.get(name))
        }
        if self.record_file.exists():
            is_same = _settings_in(self._record(), self.record_file) == settings
            if is_same and all(recorded.get(name, digest) == digest for name, digest in hashes.items()):
                return
            versions = self._record().get("versions", {})
        write_json(self.record_file, {"format": FORMAT, "settings": settings, "versions": versions, "sources": hashes})

    def _record(self) -> dict[str, Any]:
        if self.record_file.exists():
            return _read_record(self.record_file)
        if self.tuning_file.exists():
            raise CaftError(f"{self.path} is still being tuned, and its trials so far are in {self.trials.path}")
        raise CaftError(f"{self.path} is not a study folder: it holds no study.json")


def _settings_in(record: dict[str, Any], file: Path) -> dict[str, Any]:
    """The stored settings as they would be stored today, with the defaults of any that are newer."""
    return Study.parse(record.get("settings"), file).model_dump(mode="json")


class _Hashes(Foreign):
    sources: dict[str, str] = {}


def _hash_of_source(reference: str) -> str | None:
    """None is for a source on the hub, and for one that cannot be read, which the study's checks name."""
    if not Path(reference).is_absolute():
        return None
    from caft.runs.finding import ADAPTER_FILES, find_checkpoint  # This imports torch, which a report does without.

    try:
        return hash_input(find_checkpoint(reference).folder / ADAPTER_FILES[1])
    except CaftError:
        return None


def _read_record(file: Path) -> dict[str, Any]:
    return upgraded_study(read_json(file), file)
