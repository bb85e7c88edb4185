"""The study folder: where everything lies, and which study it holds."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from filelock import FileLock

from caft.errors import CaftError
from caft.files import write_json
from caft.reading import read_json
from caft.runs.folder import RunFolder
from caft_experiments.study.settings import Study

FORMAT = 1
SMOKE_MODEL = "builtin:smoke"
_PACKAGES = ("caft-rl", "torch", "transformers", "peft", "nnsight", "vllm", "verl")


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "study.json"

    @property
    def screen_file(self) -> Path:
        return self.path / "directions" / "screen.json"

    @property
    def smoke_model(self) -> Path:
        return self.path.resolve() / "model"

    def placed(self, study: Study) -> Study:
        """`study` as it runs here: a model that is made on the spot lies in this folder."""
        is_made = study.model.name == SMOKE_MODEL
        return study.but(model=study.model.but(name=str(self.smoke_model))) if is_made else study

    def locked(self, part: str) -> FileLock:
        """Waits for any other process that is writing this part of the folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / f".{part}.lock")

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / "runs" / f"{arm}-seed{seed}")

    def source(self, seed: int) -> RunFolder:
        return RunFolder(self.path / "sources" / f"source-seed{seed}")

    def direction(self, name: str) -> Path:
        return self.path / "directions" / f"{name}.safetensors"

    def study(self) -> Study:
        if not self.record_file.exists():
            raise CaftError(f"{self.path} is not a study folder: it holds no study.json")
        record = read_json(self.record_file)
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            raise CaftError(f"{self.record_file} is not a study's record: it gives no format version")
        if record["format"] > FORMAT:
            raise CaftError(f"{self.path} has format {record['format']}, and this caft reads up to {FORMAT}: upgrade")
        return Study.parse(record.get("settings"), self.record_file)

    def save_study(self, study: Study) -> None:
        record = {"format": FORMAT, "settings": study.model_dump(mode="json"), "versions": _versions()}
        write_json(self.record_file, record)


def _versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
