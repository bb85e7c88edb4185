"""The folder of a supervised run, such as a priming or a distilling.

It is a run folder while it trains. When it ends, the adapter lies at its top, so the folder itself loads with peft.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.files import atomic, sha256, write_json
from caft.reading import read_json
from caft.runs.folder import RunFolder
from caft.runs.record import START_HASH

RESULT = "result.json"
START = "start"
"""The primed start lies in a folder of this name, in a study's folder or in that of a run by itself."""


@dataclass(frozen=True)
class SupervisedFolder(RunFolder):
    def is_finished(self) -> bool:
        return (self.path / RESULT).exists()

    def holds_work(self) -> bool:
        return self.is_finished() or super().holds_work()

    @contextmanager
    def finishing(self, result: dict[str, Any]) -> Iterator[Path]:
        """Yield a folder to write the adapter into. The result is written last, and marks the run as finished."""
        with atomic(self.path / "finished") as scratch:
            scratch.mkdir()
            yield scratch
        files = {}
        for file in sorted((self.path / "finished").iterdir()):
            files[file.name] = sha256(file.replace(self.path / file.name))
        (self.path / "finished").rmdir()
        write_json(self.path / RESULT, result | {"files": files})
        shutil.rmtree(self.path / "checkpoints", ignore_errors=True)

    def result(self) -> dict[str, Any]:
        """What the finished run came to. Its `files` are the SHA-256 of the adapter's, which are checked here."""
        result = read_json(self.path / RESULT)
        if not isinstance(result, dict) or not isinstance(result.get("files"), dict):
            raise CaftError(f"{self.path / RESULT} is damaged: move {self.path} away, and it is trained again")
        for name, digest in result["files"].items():
            if not (self.path / name).exists() or sha256(self.path / name) != digest:
                raise CaftError(f"{self.path / name} is not as it was saved: move {self.path} away to train it again")
        return result


def start_fingerprint(start: Path | None) -> dict[str, str]:
    """What a run's record says of the start in this folder. It says nothing until the start is finished."""
    if start is None or not SupervisedFolder(start).is_finished():
        return {}
    return {START_HASH: SupervisedFolder(start).result()["files"]["adapter_model.safetensors"]}


def start_of(run: RunFolder) -> Path | None:
    """The folder of the primed start that `run` was trained from, or None if it was trained from the model as it is."""
    record = run.read_record()
    if record is None or START_HASH not in record.fingerprint:
        return None
    for start in (run.path / START, run.path.resolve().parent.parent / START):
        if start_fingerprint(start) == {START_HASH: record.fingerprint[START_HASH]}:
            return start
    raise CaftError(f"{run.path} was trained from a primed start, which is no longer in its study's folder")
