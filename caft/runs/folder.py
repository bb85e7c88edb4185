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
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock

from caft.environment.base import EnvironmentInfo
from caft.errors import CaftError, CaftWarning, RunError
from caft.files import append_jsonl, atomic, delete_partials, hashes_in, sha256, write_json, write_jsonl, write_text
from caft.outputs import check_unused
from caft.reading import read_json
from caft.runs.diagnostics import DiagnosticsFolder
from caft.runs.matching import read_if_whole, require_same
from caft.runs.migrations import Rules, idle_counts
from caft.runs.record import RunRecord, package_versions
from caft.runs.rollouts import Rollout, headline_names, read_rollouts, write_rollouts
from caft.settings import MAIN
from caft.settings.extras import to_frame

Metrics = dict[str, Any]
"""A line of metrics.jsonl. docs/formats.md lists its keys."""
Watcher = Callable[[list[Metrics]], bool]
OPTIMIZER = "optimizer.safetensors"
FORGET = "forget.safetensors"
ON = "on"
"""Under the scope `weights`, this folder within a run's last checkpoint holds the adapter with the edit inside it."""
_MANIFEST = "checkpoint.json"
_METRICS = "metrics.jsonl"
_RECORD = "run.json"
_FINDING = "finding.json"
_FOLDERS = ("rollouts", "checkpoints", "evals", "refits", "distilled", "diagnostics", "start")


class Busy(CaftError):
    """Another process is at work on this run."""


class EvalKey(NamedTuple):
    """One evaluation of a run."""

    step: int
    variant: str
    removal: str
    """Either `off` or `on`."""
    environment: str = MAIN

    @property
    def problem_set(self) -> str:
        """The manual's name for `variant`."""
        return self.variant


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __repr__(self) -> str:
        parts = [repr(str(self.path))]
        if rows := self.metrics():
            last = rows[-1]
            parts.append(f"step {last['step']}")
            has_reward = last.get("reward") is not None
            parts.append(f"reward {last['reward']:.3g}" if has_reward else f"loss {last['loss']:.3g}")
            parts += [f"{name} {last[name] / last['answers']:.1%}" for name in headline_names(last, self._info())]
            parts += [f"{name} {mean:.3g}" for name, mean in last.get("metrics", {}).items()]
        return f"Run({', '.join(parts)})"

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

    # The record

    def check_same(self, values: dict[str, Any]) -> RunRecord:
        """Note what this run is, or refuse to go on with it as something else. Give the record that then stands."""
        file = self.path / _RECORD
        wanted = RunRecord.from_json(values, file)
        stored = self.read_record() if self.holds_work() else None
        if stored is None:
            write_json(file, values)
            return wanted
        self.require_same(wanted)
        if (updated := stored.updated_by(wanted)) is not stored:
            write_json(file, updated.to_json())
        return updated

    def require_same(self, wanted: RunRecord) -> None:
        """Refuse a run that has begun as another than `wanted`."""
        if stored := self.begun_record():
            scored = self.scored_environments()
            require_same(stored.identity(scored), wanted.identity(scored), f"{self.path} was begun with")

    def begun_record(self) -> RunRecord | None:
        """The record of a run that has begun, which must have one."""
        if self.has_begun() and not (self.path / _RECORD).exists():
            raise CaftError(
                f"{self.path} has no run.json, so nothing says how it was trained: put that back, or move the run"
            )
        return self.read_record() if self.has_begun() else None

    def is_ours(self) -> bool:
        """Whether caft began a run here. Other trainers use the names `run.json` and `checkpoints` too."""
        if any(is_our_checkpoint(self.checkpoint(step)) for step in self.checkpoint_steps()):
            return True
        with suppress(CaftError, TypeError, ValueError):
            return self.record().keys() >= {"model", "training", "removal"}
        return False

    def check_is_free(self) -> None:
        """Refuse a folder in which a new run would overwrite, delete or take over the user's files."""
        if not self.is_ours():
            check_unused(self.path, [_RECORD, _METRICS, "verl.yaml", *_FOLDERS])

    def holds_work(self) -> bool:
        return bool(self.checkpoint_steps() or self.cells())

    def has_begun(self) -> bool:
        """A run that failed before its first checkpoint has not: its settings may be what was wrong."""
        if self.holds_work():
            return True
        return (self.path / _RECORD).exists() and self.failure() is None

    def record(self) -> dict[str, Any]:
        """What run.json holds, just as it was stored."""
        return dict(read_json(self.path / _RECORD))

    def read_record(self) -> RunRecord | None:
        """The record in today's format, if the run has one."""
        file = self.path / _RECORD
        return RunRecord.from_json(read_json(file), file) if file.exists() else None

    def rules(self) -> Rules:
        record = self.read_record()
        return record.rules if record else Rules()

    def evaluation_seed(self) -> int | None:
        record = self.read_record()
        return record.evaluation_seed if record else None

    # Steps

    def save_step(self, metrics: Metrics, rollouts: Sequence[Rollout]) -> None:
        write_rollouts(self._rollouts(metrics["step"]), rollouts)
        self.save_metrics(metrics)

    def save_metrics(self, metrics: Metrics) -> None:
        append_jsonl(self.path / _METRICS, metrics)

    def metrics(self) -> list[Metrics]:
        """A row for each step, up to any damaged line."""
        rows = []
        for line in self._metric_lines():
            try:
                rows.append(json.loads(line))
            except ValueError:
                break
        return rows

    def to_pandas(self) -> Any:
        """The metrics, with a row for each step. Counts stay counts, so divide them by `answers` for shares.

        run.to_pandas().plot(x="step", y="reward")
        """
        rows = self.metrics()
        left_out = idle_counts(rows, self._info())
        return to_frame({key: value for key, value in row.items() if key not in left_out} for row in rows)

    def _info(self) -> EnvironmentInfo:
        """The primary environment's description. A run's metrics can be read even if its record cannot."""
        with suppress(CaftError):
            if record := self.read_record():
                return record.environment_info[record.primary]
        return EnvironmentInfo()

    def _metric_lines(self) -> list[bytes]:
        file = self.path / _METRICS
        return file.read_bytes().splitlines(keepends=True) if file.exists() else []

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
            (folder / _METRICS).write_bytes(b"".join(self._metric_lines()[:step]))
            manifest = {"step": step, "last": last, "files": hashes_in(folder), "versions": package_versions()}
            (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        for old in set(self.checkpoint_steps()[:-2]) - set(keep):
            self.delete_checkpoint(old)

    def delete_checkpoint(self, step: int) -> None:
        """A checkpoint into which the user has put a file is set aside instead."""
        folder = self.checkpoint(step)
        names = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
        if names <= {_MANIFEST, *(self._manifest(step).get("files") or ())}:
            shutil.rmtree(folder)
        else:
            self._set_aside([folder])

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
        return self.faults(step).keys() <= {OPTIMIZER, FORGET, _METRICS}

    def last_step(self) -> int | None:
        """The step at which training ended, or None if it has not."""
        return next((step for step in self.checkpoint_steps()[-1:] if self._manifest(step).get("last")), None)

    def resume_step(self, kept: Collection[int]) -> int:
        """The latest step that training can go on from, or at which it has ended, or else 0.

        A damaged checkpoint that is `kept` and still to be evaluated must be made again, so nothing after it counts.
        """
        awaited, reached = {*kept} - {key.step for key in self.cells()}, 0
        for step in self.checkpoint_steps():
            if not self.faults(step) or (step == self.last_step() and self.is_usable(step)):
                reached = step
            elif step in awaited and not self.is_usable(step):
                break
        return reached

    def rewind(self, kept: Collection[int] = ()) -> int:
        """Go back to the latest whole checkpoint, or further if a `kept` one is damaged unevaluated. Give its step.

        After damage, what came later is set aside and not deleted: on a GPU it may not come out the same again.
        """
        delete_partials(self.path, _FOLDERS)
        step = self.resume_step(kept)
        for each in self.checkpoint_steps():
            if (each > step and self.faults(each)) or (each in kept and not self.is_usable(each)):
                message = f"{self.checkpoint(each)} is damaged; going on from step {step}"
                warnings.warn(message, CaftWarning, stacklevel=2)

        checkpoints = [self.checkpoint(later) for later in reversed(self.checkpoint_steps()) if later > step]
        evaluations = [self._evaluation(cell) for cell in self.cells() if cell.step > step]
        rollouts = [self._rollouts(later) for later in self.rollout_steps() if later > step]
        made_from_them = [self.refit(later) for later in self.refit_steps() if later > step]
        if self.distilled.exists() and step != self.last_step():
            made_from_them.append(self.distilled)
        if checkpoints:
            made_from_them += self._diagnostics()
        if checkpoints or evaluations or made_from_them:
            self._set_aside(made_from_them + checkpoints + evaluations + rollouts)
        else:
            for path in rollouts:
                path.unlink()
        self.restore_metrics(step)
        return step

    def _set_aside(self, paths: list[Path]) -> None:
        aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=self.path))
        write_jsonl(aside / _METRICS, self.metrics())
        for path in paths:
            path.rename(aside / f"{path.parent.name}-{path.name}")

    def restore_metrics(self, step: int) -> None:
        """Make metrics.jsonl what it was when the checkpoint at `step` was saved."""
        if not step:
            write_text(self.path / _METRICS, "")
        elif _METRICS not in self.faults(step):
            write_text(self.path / _METRICS, (self.checkpoint(step) / _METRICS).read_text())

    def begin_as(self, finished: "RunFolder") -> None:
        """Start this run as a copy of a finished one, to be trained further."""
        step = finished.last_step()
        if step is None or finished.faults(step):
            raise RunError(f"{finished.path} has no whole last checkpoint to go on from")
        shutil.copytree(finished.path / "rollouts", self.path / "rollouts", dirs_exist_ok=True)
        write_jsonl(self.path / _METRICS, finished.metrics())
        with self.saving_checkpoint(step, last=False, keep=()) as folder:
            shutil.copytree(finished.checkpoint(step), folder, ignore=lambda *_: [_MANIFEST], dirs_exist_ok=True)

    def _manifest(self, step: int) -> dict[str, Any]:
        try:
            return dict(json.loads((self.checkpoint(step) / _MANIFEST).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    # What is made from checkpoints

    @property
    def distilled(self) -> Path:
        """In a run that distils, this folder holds the shipped model."""
        return self.path / "distilled"

    def refit(self, step: int) -> Path:
        """The folder of what re-fitting found after `step`, and the removal to go on with."""
        return self.path / "refits" / f"step-{step}"

    def refit_steps(self) -> list[int]:
        return _steps_in(self.path / "refits")

    def set_aside_distilled(self) -> None:
        """Make way for a new student. The old one gave the last step's evaluations with the removal off."""
        keys = [key for key in self.cells() if (key.step, key.removal) == (self.last_step(), "off")]
        paths = [path for path in [*map(self._evaluation, keys), self.distilled] if path.exists()]
        if paths:
            self._set_aside(paths + self._diagnostics())

    def _diagnostics(self) -> list[Path]:
        """Findings go aside with any model that is made again, so that no report takes them for the new one's."""
        folder = DiagnosticsFolder.within(self.path).path
        return [folder] if folder.exists() else []

    # Evaluations

    def save_evaluation(self, cell: EvalKey, rollouts: Sequence[Rollout]) -> None:
        """An evaluation that was there already is set aside."""
        if self._evaluation(cell).exists():
            self._set_aside([self._evaluation(cell)])
        write_rollouts(self._evaluation(cell), rollouts)

    def evaluation_size(self, cell: EvalKey) -> int:
        """How many whole lines, and so answers, the evaluation's file holds. It is 0 if there is no file."""
        file = self._evaluation(cell)
        return file.read_bytes().count(b"\n") if file.exists() else 0

    def evaluation(self, cell: EvalKey) -> list[Rollout]:
        return read_rollouts(self._evaluation(cell))

    def cells(self) -> list[EvalKey]:
        pattern = r"step-(\d+)-(?:([^.]+)\.)?([^.]+)-(off|on)\.jsonl"
        found = (re.fullmatch(pattern, file.name) for file in self.path.glob("evals/*"))
        return sorted(EvalKey(int(match[1]), match[3], match[4], match[2] or MAIN) for match in found if match)

    def scored_environments(self) -> set[str]:
        return {key.environment for key in self.cells()}

    def _evaluation(self, key: EvalKey) -> Path:
        scored = key.variant if key.environment == MAIN else f"{key.environment}.{key.variant}"
        return self.path / "evals" / f"step-{key.step}-{scored}-{key.removal}.jsonl"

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


@contextmanager
def saving_refit(run: RunFolder, step: int, finding: dict[str, Any]) -> Iterator[Path]:
    """Yield a folder in which to save the removal that a run goes on with after a re-fit."""
    with atomic(run.refit(step)) as folder:
        folder.mkdir()
        yield folder
        write_json(folder / _FINDING, finding | {"files": hashes_in(folder)})


def read_finding(run: RunFolder, step: int) -> dict[str, Any] | None:
    """What re-fitting found after `step`, if that and its removal are just as they were saved."""
    finding = read_if_whole(run.refit(step) / _FINDING)
    return finding if finding and finding.pop("files") else None


def run_holding(checkpoint: Path) -> RunFolder | None:
    """The run that the folder `checkpoint` belongs to, if it is one of ours."""
    if (checkpoint / _RECORD).exists():  # A supervised run's adapter lies at its top.
        return RunFolder(checkpoint)
    if checkpoint.name == ON:
        return run_holding(checkpoint.parent)
    run = checkpoint.parent.parent
    return RunFolder(run) if checkpoint.parent.name == "checkpoints" and (run / _RECORD).exists() else None


def origin_of(run: RunFolder) -> RunFolder:
    """The run that `run` was distilled from, whose settings and start it has, or else `run` itself."""
    parent = RunFolder(run.path.resolve().parent)
    return parent if run.path.resolve() == parent.distilled and is_run(parent.path) else run


def is_run(folder: Path) -> bool:
    return (folder / _RECORD).exists() or bool(RunFolder(folder).checkpoint_steps())


def is_our_checkpoint(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


def _steps_in(folder: Path) -> list[int]:
    found = (re.fullmatch(r"step-(\d+)(\.jsonl)?", entry.name) for entry in folder.glob("step-*"))
    return sorted(int(match[1]) for match in found if match)
