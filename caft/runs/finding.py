"""Finding a checkpoint, ours or published, with the removal that it was trained with and the rollouts that led to it.

A reference is a folder or `owner/repo[/sub/folder][@revision]`. It names one adapter, or a run: then it means the
run's shipped model, or the checkpoint given by `#step=N` at its end. The shipped model is the last checkpoint, or what
was distilled from that.
"""

import re
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.reading.references import split_options, whole_number
from caft.removal.spec import DIRECTION_FILE, OPTIONS_FILE, RemovalSpec
from caft.runs.folder import RunFolder, is_our_checkpoint, is_run, origin_of
from caft.runs.published.backups import BackupRun
from caft.runs.published.locations import Location, find_location
from caft.runs.published.manifests import Manifest
from caft.runs.rollouts import Rollout
from caft.runs.supervised import START, SupervisedFolder, start_of
from caft.schema import Foreign
from caft.settings.run import FourBits

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
REMOVAL_FILES = (OPTIONS_FILE, DIRECTION_FILE)
ATTACHED_MODEL_FILE = "attached-model.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """A folder on this machine, which holds adapter_config.json and adapter_model.safetensors."""
    removal: RemovalSpec | None
    model: str | None = None
    """The base model, where the checkpoint's files name it."""
    revision: str | None = None
    load_in_4bit: FourBits = False
    """Whether it was trained on that model in 4 bits, and by which scheme, as far as its files say."""


class WholeModel(CaftError):
    """The reference names a model, and not an adapter."""


def find_checkpoint(reference: str | PathLike[str]) -> Checkpoint:
    """The adapter that `reference` names, with its removal and its base model.

    removal = find_checkpoint("out/study/runs/joint-seed1#step=100").removal
    """
    return _locate(reference).checkpoint()


def find_adapter_folder(reference: str | PathLike[str]) -> Location | None:
    """Where the adapter lies, here or on the hub, unless it lies in a run's folder."""
    found = _locate(reference)
    return found.folder if isinstance(found, _Alone) else None


def find_rollouts(reference: str | PathLike[str], limit: int | None = None) -> list[Rollout]:
    """Up to `limit` of the training rollouts that led to a checkpoint, the latest steps first. It may have none."""
    return list(islice(_locate(reference).rollouts(), limit))


def find_rollouts_in(reference: str | PathLike[str], environment: str, limit: int) -> list[Rollout]:
    """As `find_rollouts`, for one environment. Of a run that mixed none of that name, these are its primary's."""
    found = _locate(reference)
    if isinstance(found, _InRun) and (record := found.run.read_record()):
        name = environment if environment in record.weights else record.primary
        return list(islice((rollout for rollout in found.rollouts() if rollout.environment == name), limit))
    return list(islice(found.rollouts(), limit))


def find_earlier(reference: str | PathLike[str]) -> list[str]:
    """References to the trained checkpoints that one of our runs has kept before this one, the latest first."""
    found = _locate(reference)
    if not isinstance(found, _InRun):
        return []
    steps = [step for step in found.run.checkpoint_steps() if 0 < step < (found.step or 0)]
    return [str(found.run.checkpoint(step)) for step in reversed(steps) if found.run.is_usable(step)]


def find_start(reference: str | PathLike[str]) -> Path | None:
    """The adapter of the primed start that a checkpoint was trained from, if its run or its export names one."""
    found = _locate(reference)
    if isinstance(found, _Alone):
        return found.start()
    return start_of(origin_of(found.run)) if isinstance(found, _InRun) else None


class AttachedModel(Foreign):
    """What `caft.attach` saves of a model in 4 bits, since peft's own files do not say that it was."""

    load_in_4bit: FourBits


class _AdapterConfig(Foreign):
    base_model_name_or_path: str | None = None
    revision: str | None = None


def _described(
    folder: Path, removal: RemovalSpec | None, model: str | None, revision: str | None, load_in_4bit: FourBits = False
) -> Checkpoint:
    """An adapter's own config often names a path on its maker's machine, so it comes second."""
    config = _AdapterConfig.read(folder / ADAPTER_FILES[0])
    model = model or config.base_model_name_or_path or None
    return Checkpoint(folder, removal, model, revision or config.revision, load_in_4bit)


@dataclass(frozen=True)
class _InRun:
    """A checkpoint in one of our run folders or, with no `step`, the adapter that a supervised run ended with."""

    run: RunFolder
    step: int | None = None

    def checkpoint(self) -> Checkpoint:
        folder = self.run.path if self.step is None else self.run.checkpoint(self.step)
        if self.step is None:
            SupervisedFolder(folder).result()  # This refuses files that are damaged.
        elif not self.run.is_usable(self.step):
            raise CaftError(f"{folder} is damaged: its files are not those that its checkpoint.json lists")
        record = self.run.read_record()
        base = (record.model.name, record.model.revision, record.model.load_in_4bit) if record else (None, None, False)
        return _described(folder, RemovalSpec.load(folder), *base)

    def rollouts(self) -> Iterator[Rollout]:
        for step in reversed(self.run.rollout_steps()):
            if step <= (self.step or 0):
                yield from self.run.rollouts(step)


def _in_run(run: RunFolder, step: int | None, location: Location) -> _InRun:
    if SupervisedFolder(run.path).is_finished():
        return _InRun(run)
    record = run.read_record()
    if step is None and record and record.remedies.distill:
        if SupervisedFolder(run.distilled).is_finished():
            return _InRun(RunFolder(run.distilled))
        raise CaftError(f"{location} is not distilled yet: finish it, or add #step=N for a checkpoint of its RL")
    return _InRun(run, _chosen(step, run.checkpoint_steps(), location))


@dataclass(frozen=True)
class _InBackups:
    run: BackupRun
    member: str
    step: int

    def checkpoint(self) -> Checkpoint:
        removal = self.removal()
        config, _ = [self.run.fetch(self.run.adapter(self.member, self.step) / name) for name in ADAPTER_FILES]
        return _described(config.parent, removal, *_base_of(self.run.manifest))

    def removal(self) -> RemovalSpec | None:
        spec, file = self.run.spec(self.member)
        return RemovalSpec(Direction.load(file, blocks=spec.layers, ignore_spec=True), spec.strength) if file else None

    def rollouts(self) -> Iterator[Rollout]:
        return self.run.rollouts(self.member, self.step)


class _Alone:
    """An adapter's folder. A manifest above it may list its files, and name its run in the backups."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        above = (Manifest.find(folder.up(levels)) for levels in range(1, 4))
        self.manifest = next((manifest for manifest in above if manifest and manifest.adapter(folder)), None)
        self.listed = self.manifest.adapter(folder) if self.manifest else None

    def checkpoint(self) -> Checkpoint:
        carries = REMOVAL_FILES[0] in [*self.folder.names(), *(self.listed.files if self.listed else ())]
        fetch = self.manifest.fetch if self.manifest else Location.fetch
        names = ADAPTER_FILES + REMOVAL_FILES if carries else ADAPTER_FILES
        config, *_ = [fetch(self.folder / name) for name in names]
        if not self.manifest:
            for name in {*_TOKENIZER_FILES} & {*self.folder.names()}:
                fetch(self.folder / name)  # The adapter may have new tokens.
        removal = RemovalSpec.load(config.parent) or self._removal()
        load_in_4bit = self.listed.load_in_4bit if self.listed else False
        if (attached := self.folder / ATTACHED_MODEL_FILE).exists():
            load_in_4bit = AttachedModel.read(fetch(attached)).load_in_4bit
        return _described(config.parent, removal, *_base_of(self.manifest), load_in_4bit)

    def rollouts(self) -> Iterator[Rollout]:
        original = self._original()
        return original.rollouts() if original else iter(())

    def start(self) -> Path | None:
        if not self.manifest or not self.listed or self.listed.dst == START:
            return None
        start = self.manifest.folder / START
        return _Alone(start).checkpoint().folder if self.manifest.adapter(start) else None

    def _removal(self) -> RemovalSpec | None:
        if not self.listed or not self.listed.had_removal:
            return None
        if original := self._original():
            return original.removal()
        message = f"{self.folder} is of arm {self.listed.arm}, but its removal is in the backups, which are not there"
        warnings.warn(message, CaftWarning, stacklevel=4)
        return None

    def _original(self) -> _InBackups | None:
        step = step_named(self.folder.name)
        if not self.manifest or not self.listed or not self.listed.run or step is None:
            return None
        folder = self.manifest.folder / "backups" / self.listed.dst.partition("/")[0] / "runs" / self.listed.run
        return _in_backups(folder, step) if BackupRun.holding(folder) else None


def _locate(reference: str | PathLike[str]) -> _InRun | _InBackups | _Alone:
    name, options = split_options(reference, ["step"])
    step = whole_number(options["step"], "step") if options else None
    location = find_location(name)
    backup = BackupRun.holding(location)
    if step is not None and ((location / ADAPTER_FILES[0]).exists() or (backup and backup.step is not None)):
        raise CaftError(f"{name} is one checkpoint already: #step goes after the name of a run")
    if backup:
        folder, own_step = backup
        return _in_backups(folder, step) if own_step is None else _at_backup_checkpoint(folder, own_step)
    if not location.repository:
        path, own_step = Path(location.path), step_named(location.name)
        run = RunFolder(path.parent.parent)
        if own_step is not None and run.checkpoint(own_step) == path and is_our_checkpoint(path):
            return _InRun(run, own_step)
        if is_run(path):
            return _in_run(RunFolder(path), step, location)
    if (location / ADAPTER_FILES[0]).exists():
        return _Alone(location)
    by_step = {number: name for name in location.names() if (number := step_named(name)) is not None}
    if not by_step and (location / "config.json").exists():
        raise WholeModel(f"{name} is a whole model, and not an adapter or a run: give it as the model (--model)")
    if not by_step:
        raise CaftError(f"{name} holds no {ADAPTER_FILES[0]}, and is not a run{_suggestion(location)}")
    return _Alone(location / by_step[_chosen(step, by_step, location)])


def _in_backups(folder: Location, step: int | None) -> _InBackups:
    run = BackupRun(folder)
    members = run.checkpoints()
    step = _chosen(step, members, folder)
    return _InBackups(run, members[step], step)


def _at_backup_checkpoint(folder: Location, step: int) -> _InBackups:
    run = BackupRun(folder)
    if run.checkpoints().get(step) != folder.name:
        message = f"step {step} of {folder} is unfinished, or was made again after a resume"
        warnings.warn(f"{message}; `#step=` finds the real one", CaftWarning, stacklevel=4)
    return _InBackups(run, folder.name, step)


def _chosen(step: int | None, steps: Collection[int], run: Location) -> int:
    if not steps:
        raise CaftError(f"{run} has no checkpoint yet")
    if step is not None and step not in steps:
        raise CaftError(f"{run} has no checkpoint at step {step}, only at {', '.join(map(str, sorted(steps)))}")
    return max(steps) if step is None else step


def step_named(name: str) -> int | None:
    found = re.fullmatch(r"step[-_](\d+)", name)
    return int(found[1]) if found else None


def _base_of(manifest: Manifest | None) -> tuple[str | None, str | None]:
    return (manifest.contents.base_model, manifest.contents.base_revision) if manifest else (None, None)


def _suggestion(location: Location) -> str:
    manifest = Manifest.find(location)
    inside = [adapter.dst for adapter in manifest.contents.adapters] if manifest else []
    inside = inside or [f"runs/{name}" for name in (location / "runs").names()] or location.names()
    shown = [*inside[:4], "..."] if len(inside) > 4 else inside
    return f"; it holds {', '.join(shown)}" if shown else ""
