"""The run folder, written and read in one place. docs/formats.md describes it.

A checkpoint is the only record of progress. Whatever was written after the last whole one is thrown away and made
again, so a run that is killed at any moment goes on to the same bytes.
"""

import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock

from caft.errors import CaftError, CaftWarning, RunError
from caft.files import atomic, delete_partials, sha256, write_json, write_jsonl, write_text
from caft.reading import read_json
from caft.runs.rollouts import Rollout, read_rollouts, write_rollouts
from caft.schema import differences

Metrics = dict[str, Any]
Watcher = Callable[[list[Metrics]], bool]
OPTIMIZER = "optimizer.safetensors"
_MANIFEST = "checkpoint.json"


class Busy(CaftError):
    """Another process is at work on this run."""


class Cell(NamedTuple):
    """One evaluation of a run."""

    step: int
    problem_set: str
    removal: str
    """`off` or `on`."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @contextmanager
    def claimed(self, *, wait: bool = False) -> Iterator[None]:
        """Keep other processes out. The system frees the lock when its holder dies; its holder may claim it again."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.resolve() / ".lock", is_singleton=True)
        try:
            lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise Busy(f"another process is at work on {self.path}") from None
        try:
            yield
        finally:
            lock.release()

    def check_same(self, record: dict[str, Any]) -> None:
        """Note what this run is, or refuse to go on with it as something else."""
        file = self.path / "run.json"
        if not file.exists() or not (self.checkpoint_steps() or self.cells()):
            write_json(file, record)
        elif changed := differences(self.record(), record):
            raise CaftError(f"{self.path} was started with other settings:\n" + "\n".join(changed))

    def has_begun(self) -> bool:
        """A run that failed before its first checkpoint has not: its settings may be what was wrong."""
        return (self.path / "run.json").exists() and (bool(self.checkpoint_steps()) or self.failure() is None)

    def record(self) -> dict[str, Any]:
        return dict(read_json(self.path / "run.json"))

    # Steps

    def save_step(self, metrics: Metrics, rollouts: Sequence[Rollout]) -> None:
        write_rollouts(self._rollouts(metrics["step"]), rollouts)
        write_jsonl(self.path / "metrics.jsonl", [*self.metrics(), metrics])

    def metrics(self) -> list[Metrics]:
        """A row for each step, up to any damaged line."""
        rows = []
        file = self.path / "metrics.jsonl"
        for line in file.read_bytes().splitlines() if file.exists() else ():
            try:
                rows.append(json.loads(line))
            except ValueError:
                break
        return rows

    def rollouts(self, step: int) -> list[Rollout]:
        return read_rollouts(self._rollouts(step))

    def rollout_steps(self) -> list[int]:
        return _steps_in(self.path / "rollouts")

    def _rollouts(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step}.jsonl"

    # Checkpoints

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def checkpoint_steps(self) -> list[int]:
        return _steps_in(self.path / "checkpoints")

    @contextmanager
    def saving_checkpoint(self, step: int, *, last: bool, keep: Collection[int]) -> Iterator[Path]:
        """Yield a folder for the engine to fill. Afterwards only the steps in `keep` and the latest two are left."""
        with atomic(self.checkpoint(step)) as folder:
            folder.mkdir()
            yield folder
            write_jsonl(folder / "metrics.jsonl", self.metrics()[:step])
            files = {str(f.relative_to(folder)): sha256(f) for f in sorted(folder.rglob("*")) if f.is_file()}
            (folder / _MANIFEST).write_text(json.dumps({"step": step, "last": last, "files": files}, indent=2))
        for old in set(self.checkpoint_steps()[:-2]) - set(keep):
            shutil.rmtree(self.checkpoint(old))

    def faults(self, step: int) -> dict[str, Literal["missing", "changed"]]:
        """The checkpoint's files that are not as they were saved."""
        folder, listed = self.checkpoint(step), self._manifest(step).get("files")
        if not isinstance(listed, dict):
            return {_MANIFEST: "changed" if (folder / _MANIFEST).exists() else "missing"}
        return {
            name: "changed" if (folder / name).exists() else "missing"
            for name, digest in listed.items()
            if not (folder / name).exists() or sha256(folder / name) != digest
        }

    def is_usable(self, step: int) -> bool:
        """Whether its adapter and removal are whole. What only resuming needs may have been deleted to save space."""
        return self.faults(step).keys() <= {OPTIMIZER, "metrics.jsonl"}

    def last_step(self) -> int | None:
        """The step at which training ended, or None if it has not."""
        return next((step for step in self.checkpoint_steps()[-1:] if self._manifest(step).get("last")), None)

    def rewind(self, kept: Collection[int] = ()) -> int:
        """Go back to the latest whole checkpoint, or further if a `kept` one is damaged unevaluated. Give its step.

        After damage, what came later is set aside and not deleted: on a GPU it may not come out the same again.
        """
        delete_partials(self.path)
        steps, evaluated = self.checkpoint_steps(), {cell.step for cell in self.cells()}
        last = self.last_step()
        damaged = [
            step
            for step in steps
            if not self.is_usable(step) or (step != last and step == steps[-1] and self.faults(step))
        ]
        limit = min((step for step in damaged if step in kept and step not in evaluated), default=float("inf"))
        whole = (
            step for step in steps if step < limit and step not in damaged and (step == last or not self.faults(step))
        )
        step = max(whole, default=0)
        for lost in (lost for lost in damaged if lost >= step or lost in kept):
            warnings.warn(f"{self.checkpoint(lost)} is damaged; going on from step {step}", CaftWarning, stacklevel=2)

        finished = [self.checkpoint(later) for later in reversed(steps) if later > step]
        finished += [self._evaluation(cell) for cell in self.cells() if cell.step > step]
        rollouts = [self._rollouts(later) for later in self.rollout_steps() if later > step]
        if finished:
            aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.path))
            write_jsonl(aside / "metrics.jsonl", self.metrics())
            for path in finished + rollouts:
                path.rename(aside / f"{path.parent.name}-{path.name}")
        for path in rollouts:
            path.unlink(missing_ok=True)
        self.restore_metrics(step)
        return step

    def restore_metrics(self, step: int) -> None:
        """Make metrics.jsonl what it was when the checkpoint at `step` was saved."""
        if not step or "metrics.jsonl" not in self.faults(step):
            write_text(
                self.path / "metrics.jsonl", (self.checkpoint(step) / "metrics.jsonl").read_text() if step else ""
            )

    def begin_as(self, finished: "RunFolder") -> None:
        """Start this run as a copy of a finished one, to be trained further."""
        step = finished.last_step()
        if step is None or finished.faults(step):
            raise RunError(f"{finished.path} has no whole last checkpoint to go on from")
        shutil.copytree(finished.path / "rollouts", self.path / "rollouts", dirs_exist_ok=True)
        write_jsonl(self.path / "metrics.jsonl", finished.metrics())
        with self.saving_checkpoint(step, last=False, keep=()) as folder:
            shutil.copytree(finished.checkpoint(step), folder, ignore=lambda *_: [_MANIFEST], dirs_exist_ok=True)

    def _manifest(self, step: int) -> dict[str, Any]:
        try:
            return dict(json.loads((self.checkpoint(step) / _MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    # Evaluations

    def save_evaluation(self, cell: Cell, rollouts: Sequence[Rollout]) -> None:
        write_rollouts(self._evaluation(cell), rollouts)

    def evaluation(self, cell: Cell) -> list[Rollout]:
        return read_rollouts(self._evaluation(cell))

    def cells(self) -> list[Cell]:
        found = (re.fullmatch(r"step-(\d+)-(.+)-(off|on)\.jsonl", file.name) for file in self.path.glob("evals/*"))
        return sorted(Cell(int(match[1]), match[2], match[3]) for match in found if match)

    def _evaluation(self, cell: Cell) -> Path:
        return self.path / "evals" / f"step-{cell.step}-{cell.problem_set}-{cell.removal}.jsonl"

    # Failure

    def failure(self) -> str | None:
        """Why the last attempt at this run stopped, if it failed."""
        file = self.path / "failure.txt"
        return file.read_text(encoding="utf-8") if file.exists() else None

    def set_failure(self, reason: str | None) -> None:
        if reason is None:
            (self.path / "failure.txt").unlink(missing_ok=True)
        else:
            write_text(self.path / "failure.txt", reason)


def _steps_in(folder: Path) -> list[int]:
    found = (re.fullmatch(r"step-(\d+)(\.jsonl)?", entry.name) for entry in folder.glob("step-*"))
    return sorted(int(match[1]) for match in found if match)
