"""The settings that a checkpoint was trained with, for the calls and commands that are given nothing else."""

from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, TypeVar

from caft.environment import EnvironmentSettings, load_environment
from caft.environment.fingerprint import PROBLEMS_LABEL, hash_files, hash_modules
from caft.environment.importing import FolderImporter
from caft.errors import CaftError
from caft.reading import read_json
from caft.runs.exported import SETTINGS_FILE, Exported
from caft.runs.finding import Checkpoint, find_adapter_folder, find_checkpoint
from caft.runs.folder import RunFolder, is_run, run_holding
from caft.runs.inputs import ENVIRONMENT_FILES, MODEL, Fingerprint, hash_label, relocate_inputs
from caft.runs.matching import PRECISION
from caft.runs.migrations import upgraded_study
from caft.runs.published.locations import Location, find_location
from caft.runs.record import RunRecord
from caft.runs.supervised import DATA_HASH, START
from caft.runs.trust import require_trust, risks_of
from caft.settings import ModelSettings, RunSettings
from caft.settings.changes import merged
from caft.settings.resource_keys import is_under

Task = Literal["unused", "shown", "needed"]
"""What a call does with the environment. Where a problem is only shown, the built-in task may stand in."""

AnySettings = TypeVar("AnySettings", bound=RunSettings)

_STUDY_FILE = "study.json"
_TABLES = RunSettings.model_fields.keys() - {"remedies", "monitor"}
"""Those two are left out because they act only in the training that is over."""
_NAMING_A_TASK = ("environment.file", "environment.problems")


@dataclass(frozen=True)
class Stored:
    """Settings as a folder has them. Only `trained_with` may hand them to anything that acts on them."""

    settings: RunSettings
    source: object
    has_task: bool = True
    fingerprint: Fingerprint = field(default_factory=dict)
    withheld: tuple[str, ...] = ()
    evaluation_seed: int | None = None
    early_rules: bool = False


def trained_with(
    checkpoint: Checkpoint | None,
    reference: str | PathLike[str],
    given: Mapping[str, Any] = {},
    *,
    task: Task = "needed",
    trust_code: bool = False,
) -> RunSettings:
    """The settings of the checkpoint's run or export, and otherwise the defaults for its model.

    With no `checkpoint`, `reference` is a whole model. `given` holds the settings that the caller will change for the
    user, by their dotted keys. Stored settings never let code run unconfined.
    """
    stored = stored_with(checkpoint, reference, given.get(MODEL), with_files=task != "unused")
    environment = EnvironmentSettings() if task == "unused" else stored.settings.environment.but(unconfined=False)
    if given.keys() & {"environment.problems", "environment.heldout_problems"}:
        environment = environment.but(exclude=())  # Those ids are of another file's problems.
    settings = in_trained_precision(stored.settings, stored.fingerprint).but(environment=environment)
    if task == "needed" and not stored.has_task and not given.keys() & _NAMING_A_TASK:
        raise CaftError(
            f"{reference} does not say which task it was trained on. Name one with --study STUDY, "
            "--set environment.file=FILE, or --set environment.problems=builtin for the built-in coding task. "
            "In Python, give the study before the checkpoint, or one of those keys in `set`"
        )
    if task != "unused":
        _check_files(stored, given)
    require_trust([r for r in risks_of([settings]) if not is_under(r.key, given)], stored.source, trust_code)
    if environment.file and not any(
        is_under(key, ["environment"]) for key in given.keys() - {"environment.unconfined"}
    ):
        _check_problems(stored, environment)
    return settings


def in_trained_precision(settings: AnySettings, fingerprint: Fingerprint) -> AnySettings:
    """`auto` means another precision on another kind of machine, so it gives way to the one that a run recorded."""
    if settings.model.dtype != "auto" or PRECISION not in fingerprint:
        return settings
    return settings.but(model=settings.model.but(dtype=fingerprint[PRECISION]))


def rounded_as_trained(settings: AnySettings, reference: str | PathLike[str] | None) -> AnySettings:
    """Give `settings` with the model in 4 bits, if the checkpoint at `reference` records that it was trained so."""
    scheme = find_checkpoint(reference).load_in_4bit if reference else False
    return settings.but(model=settings.model.but(load_in_4bit=scheme)) if scheme else settings


def stored_with(
    checkpoint: Checkpoint | None, reference: str | PathLike[str], model: str | None = None, *, with_files: bool = True
) -> Stored:
    """`model` is the base model of a checkpoint that names none. `with_files` fetches an export's environment."""
    if checkpoint is None:
        whole = ModelSettings(name=fspath(reference))
        folder = None
        if with_files or Path(reference).is_dir():
            with suppress(CaftError):  # Loading the model says what is wrong with its name.
                folder = find_location(whole.name)
        return _of_export(folder, whole, with_files) or Stored(RunSettings(model=whole), reference)
    run = run_holding(checkpoint.folder.resolve())
    if run and (record := run.read_record()):
        record = _origin(run).read_record() or record
        has_task, rules = DATA_HASH not in record.fingerprint, (record.evaluation_seed, record.early_rules)
        return Stored(_settings_of_run(run, record), run.path, has_task, record.fingerprint, (), *rules)
    if not (name := checkpoint.model or model):
        raise CaftError(
            f"which model? {reference} does not name its base model: give --model, or the setting model.name"
        )
    revision = checkpoint.revision if checkpoint.model else None
    base = ModelSettings(name=name, revision=revision, load_in_4bit=checkpoint.load_in_4bit)
    exported = _of_export(find_adapter_folder(reference), base, with_files)
    return exported or Stored(RunSettings(model=base), reference, has_task=False)


def _of_export(folder: Location | None, model: ModelSettings, with_files: bool) -> Stored | None:
    exported = Exported.find(folder) if folder else None
    if not folder or not exported:
        return None
    values = exported.with_files(folder) if with_files else exported.settings
    values = merged(values, {"model": model.model_dump(include={"name", "revision"})})
    file = folder / SETTINGS_FILE
    settings = RunSettings.parse({table: values[table] for table in _TABLES & values.keys()}, file)
    rules = exported.evaluation_seed, exported.early_rules
    return Stored(settings, file, "environment" in values, exported.fingerprint, exported.withheld, *rules)


def _check_files(stored: Stored, given: Collection[str]) -> None:
    """Refuse to score another task than the one that was trained on. A file that the user names is taken as it is."""
    if absent := [key for key in stored.withheld if not any(is_under(own, [key]) for own in given)]:
        raise CaftError(f"{stored.source} leaves out {absent[0]}: give it with --set, or name a study with --study")
    for key in ENVIRONMENT_FILES:
        if key not in given and (file := changed_file(stored, key)):
            raise CaftError(
                f"{file} has changed since {stored.source} was trained. Put it back, or use it as it is now "
                f"with --set {key}={file_of(stored.settings, key)}"
            )


def file_of(settings: RunSettings, key: str) -> str:
    """What the settings give for one of `ENVIRONMENT_FILES`."""
    return str(getattr(settings.environment, key.removeprefix("environment.")) or "")


def changed_file(stored: Stored, key: str) -> str | None:
    """Name the file of the setting `key`, or a module that it imports, if that is not as it was in training."""
    file = file_of(stored.settings, key)
    hashes = hash_files({key.removeprefix("environment."): file})
    if hashes and key == "environment.file":
        hashes |= hash_modules(FolderImporter(Path(file)))
    for label, digest in hashes.items():
        if stored.fingerprint.get(label, digest) != digest:
            return file if label == hash_label(key) else f"the {label.removeprefix(hash_label(''))} of {file}"
    return None


def _check_problems(stored: Stored, settings: EnvironmentSettings) -> None:
    """An environment's file may read data that no setting names, which only its problems can show."""
    if recorded := stored.fingerprint.get(PROBLEMS_LABEL):
        with closing(load_environment(settings)) as environment:
            if environment.fingerprint()[PROBLEMS_LABEL] != recorded:
                raise CaftError(
                    f"{settings.file} gives other problems than when {stored.source} was trained. Put back the data "
                    f"that it reads, or use it as it is now with --set environment.file={settings.file}"
                )


def study_holding(checkpoint: Checkpoint) -> Path | None:
    """The folder of the study that the checkpoint lies in, if it lies in one."""
    run = run_holding(checkpoint.folder.resolve())
    return _study_around(_origin(run)) if run else None


def _settings_of_run(run: RunFolder, record: RunRecord) -> RunSettings:
    """The start's own record holds nothing that is set for RL, so it is sampled as its study samples."""
    values = record.model_dump(mode="json", include=_TABLES)
    if run.path.name == START and (study := _study_around(run)):
        stored = upgraded_study(read_json(study / _STUDY_FILE), study / _STUDY_FILE)
        values = relocate_inputs(stored["settings"], study, [record.fingerprint])
    return RunSettings.parse({table: values[table] for table in _TABLES & values.keys()}, run.path)


def _origin(run: RunFolder) -> RunFolder:
    """What was distilled from a run has that run's settings."""
    parent = RunFolder(run.path.parent)
    return parent if run.path == parent.distilled and is_run(parent.path) else run


def _study_around(run: RunFolder) -> Path | None:
    folder = run.path.parent if run.path.name == START else run.path.parent.parent
    return folder if (folder / _STUDY_FILE).exists() else None
