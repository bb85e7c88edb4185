"""The folder of a supervised run, such as a priming or a distilling.

It is a run folder while it trains. When it ends, the adapter lies at its top, so the folder itself loads with peft.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.files import atomic, hashes_in, write_json
from caft.reading import read_json
from caft.runs.folder import RunFolder
from caft.runs.matching import read_if_whole
from caft.runs.record import START_HASH

RESULT = "result.json"
START = "start"
"""The primed start lies in a folder of this name, in a study's folder or in that of a run by itself."""
TUNING = "tuning"
"""A study's trials lie in a folder of this name within its own, and share its start."""
DATA_HASH = "SHA-256 of the data"
"""Only a record of `caft sft` has this in its fingerprint."""


@dataclass(frozen=True, repr=False)
class SupervisedFolder(RunFolder):
    def is_finished(self) -> bool:
        return (self.path / RESULT).exists()

    def holds_work(self) -> bool:
        return self.is_finished() or super().holds_work()

    def check_is_free_for(self, work: str, mark: str) -> None:
        """The folder must be new or empty, or hold the same kind of `work`, which has `mark` in its fingerprint."""
        path = self.path
        if not path.exists() or (path.is_dir() and all(file.name.startswith(".") for file in path.iterdir())):
            return
        record = self.read_record() if path.is_dir() else None
        if record is None or mark not in record.fingerprint:
            raise CaftError(f"{path} exists already, and is no {work} to go on with: give a new or empty folder")

    @contextmanager
    def finishing(self, result: dict[str, Any]) -> Iterator[Path]:
        """Yield a folder to write the adapter into. The result is written last, and marks the run as finished."""
        finished = self.path / "finished"
        with atomic(finished) as scratch:
            scratch.mkdir()
            yield scratch
        files = hashes_in(finished)
        for name in files:
            (self.path / name).parent.mkdir(exist_ok=True)
            (finished / name).replace(self.path / name)
        shutil.rmtree(finished)
        write_json(self.path / RESULT, result | {"files": files})
        for step in self.checkpoint_steps():
            self.delete_checkpoint(step)
        with suppress(OSError):
            (self.path / "checkpoints").rmdir()

    def is_whole(self) -> bool:
        """Whether it is finished, and its adapter is as it was saved."""
        return bool((read_if_whole(self.path / RESULT) or {}).get("files"))

    def result(self) -> dict[str, Any]:
        """What the finished run came to. Its `files` are the SHA-256 of the adapter's."""
        if not self.is_whole():
            raise CaftError(f"{self.path} is not as it was saved: move it away, and what made it will train it again")
        return dict(read_json(self.path / RESULT))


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
    study = run.path.resolve().parent.parent
    homes = [run.path, study, study.parent] if study.name == TUNING else [run.path, study]
    for start in (home / START for home in homes):
        if start_fingerprint(start) == {START_HASH: record.fingerprint[START_HASH]}:
            return start
    raise CaftError(f"{run.path} was trained from a primed start, which is no longer in its study's folder")
