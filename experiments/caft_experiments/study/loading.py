"""Reading a study from a file, a built-in name, a study's folder or a checkpoint, with `key=value` overrides."""

import copy
import json
import tomllib
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

from caft.environment.base import is_path
from caft.errors import CaftError
from caft.reading import read_toml
from caft.runs.finding import find_checkpoint
from caft.runs.inputs import (
    ENVIRONMENT_FILES,
    EVALUATION_TEXT,
    MODEL,
    MONITOR_FILE,
    PRIMING_DATA,
    PROBE_DIRECTION,
    change_texts,
    forms_of,
)
from caft.runs.trained_with import Task, study_holding, trained_with
from caft.runs.trust import require_trust, risks_of
from caft.settings.changes import flattened, nested
from caft.settings.monitors import MonitorSettings
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.presets import PRESET_DIRECTIONS
from caft_experiments.study.settings import Study, labelling_settings, risks_in
from caft_experiments.study.tables import places_of
from caft_probes.settings import METHODS

Values = dict[str, Any]
_WITHDRAWN = {"quickstart": "demo", "cpu": "drills", "remedies": "drills"}
"""Studies that earlier releases had built in, each with its successor."""


def load_study(
    study: str | PathLike[str] = "demo", overrides: Sequence[str] = (), *, trust_code: bool = False
) -> Study:
    """Read a study file, a built-in study by its name, or the study in a folder.

    Paths in a file count from that file's folder, and paths in `overrides` from the working folder. `trust_code`
    allows a Python file that only a study's folder names.

        study = load_study("smoke", ["seeds=[1, 2, 3]"])
    """
    path = find_study(study)
    if path.name in ("study.json", "tuning.json"):
        stored = overridden(StudyFolder(path.parent).declared_study(), overrides)
        check_stored(stored, path, overrides, trust_code)
        return stored
    values = _with_nested_changes({"name": path.stem} | read_toml(path))
    # The overrides may complete the file, so the two are validated together.
    names = _direction_names(_with_study_overrides(values, overrides))
    values = _resolved(values, path.parent, names)
    if not overrides:
        return Study.parse(values, path)
    return Study.parse(_resolved(_with_study_overrides(values, overrides), Path(), names), f"{path} with --set")


def check_stored(study: Study, source: Path, overrides: Sequence[str], trust_code: bool) -> None:
    """Put a stored study through the gate. What the user has typed in `overrides` needs no trust."""
    given = flattened(_resolved(_with_nested_changes(with_overrides({}, overrides)), Path(), ()))
    typed = [
        (key.rpartition(".")[2], each)
        for key, value in given.items()
        for each in ([value, *value] if isinstance(value, list) else [value])
    ]
    stored = [risk for risk in risks_in(study) if (risk.key.rpartition(".")[2], risk.value) not in typed]
    require_trust(stored, source, trust_code)


def find_study(study: str | PathLike[str]) -> Path:
    if Path(study).is_file():
        return Path(study)
    if str(study) in built_in():
        return built_in()[str(study)]
    for record in (StudyFolder(Path(study)).record_file, StudyFolder(Path(study)).tuning_file):
        if record.is_file():
            return record
    if successor := _WITHDRAWN.get(str(study)):
        raise CaftError(
            f"the built-in study {study} was withdrawn: run {successor} instead. "
            f"To finish one that has begun, give its folder, such as out/{study}"
        )
    raise CaftError(f"{study} is not a study file, a study's folder or a built-in study ({', '.join(built_in())})")


def built_in() -> dict[str, Path]:
    package = Path(str(files("caft_experiments")))
    # A wheel holds the studies inside the package, and a checkout holds them at its top.
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def overridden(study: Study, overrides: Sequence[str]) -> Study:
    if not overrides:
        return study
    values = _with_study_overrides(study.model_dump(mode="json"), overrides)
    return Study.parse(_resolved(values, Path(), _direction_names(values)), "--set")


def study_of_checkpoint(
    checkpoint: str | None,
    model: str | None,
    overrides: Sequence[str] = (),
    *,
    task: Task = "needed",
    trust_code: bool = False,
) -> Study:
    """The settings that the checkpoint was trained with, and its study's `[fit]` if it lies in one.

    The caller makes the `overrides`, which here only tell what the user has named.
    """
    reference = checkpoint or model
    if not reference:
        raise CaftError("which model? Give a checkpoint, --model or --study")
    found = find_checkpoint(checkpoint) if checkpoint else None
    given = flattened(with_overrides({}, overrides)) | {MODEL: model}
    values = dict(trained_with(found, reference, given, task=task, trust_code=trust_code))
    if found and (folder := study_holding(found)):
        study = StudyFolder(folder).study()
        values |= {"name": study.name, "fit": study.fit}
    return Study.parse(values, reference)


def labels_of_checkpoint(checkpoint: str, trust_code: bool) -> MonitorSettings | None:
    """The monitor that labels the fits of the study that the checkpoint lies in, once it is through the gate."""
    folder = study_holding(find_checkpoint(checkpoint))
    study = StudyFolder(folder).study() if folder else None
    if study is None or study.labels is None:
        return None
    risks = [risk for risk in risks_of([labelling_settings(study)]) if risk.key.startswith("monitor.")]
    require_trust(risks, folder, trust_code)
    return study.labels


def with_model(study: Study, model: str | None) -> Study:
    """`study` on another model, to which the first model's revision does not apply."""
    if model in (None, study.model.name):
        return study
    return overridden(study.but(model=study.model.but(revision=None)), [f"model.name={json.dumps(model)}"])


def with_overrides(values: Values, overrides: Sequence[str], defaults: Values | None = None) -> Values:
    """A copy of `values` with each `a.b=value` put in. A value is TOML, or else plain text.

    A table that `values` lacks starts as it is in `defaults`.
    """
    values = copy.deepcopy(values)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise CaftError(f"--set {override}: expected KEY=VALUE, such as training.steps=20")
        *tables, name = (part.strip("\"'") for part in key.strip().split("."))
        table: Any = values
        default: Any = defaults or {}
        for part in tables:
            default = default.get(part) or {}
            if table.get(part) is None:
                table[part] = copy.deepcopy(default)
            table = table[part]
            if not isinstance(table, dict):
                raise CaftError(f"--set {override}: {part} is a value, and has no keys")
        try:
            table[name] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            table[name] = text
    return values


def _with_study_overrides(values: Values, overrides: Sequence[str]) -> Values:
    tables = Study.parse({"model": {"name": ""}}, "").model_dump(include={"arms": True, "model": {"template"}})
    return _with_nested_changes(with_overrides(values, overrides, tables))


def _with_nested_changes(values: Values) -> Values:
    """Nest each `set` and `sweep`, so that its paths can be found and its keys overridden."""
    arms = values.get("arms")
    for table in [*(arms.values() if isinstance(arms, dict) else ()), values.get("tuning")]:
        for key in ("set", "sweep"):
            if isinstance(table, dict) and isinstance(table.get(key), dict):
                with suppress(ValueError):  # Validation names the key that is given twice.
                    table[key] = nested(table[key])
    return values


def _direction_names(values: Values) -> set[str]:
    named = values.get("directions")
    return {*METHODS, *PRESET_DIRECTIONS, *(named if isinstance(named, dict) else ())}


def _resolved(values: Values, base: Path, direction_names: Collection[str]) -> Values:
    """Make every relative path absolute, from the folder `base`."""

    def absolute(path: str) -> str:
        return str((base / Path(path).expanduser()).resolve())

    def problems(source: str) -> str:
        return absolute(source) if source and is_path(source) else source

    def direction(reference: str) -> str:
        name, mark, options = reference.partition("#")
        return absolute(name) + mark + options if name and reference not in direction_names else reference

    def path_or_hub_id(reference: str) -> str:
        """What is not on disk may be on the hub, and stays as it is."""
        name, mark, options = reference.partition("#")
        return absolute(name) + mark + options if Path(absolute(name)).exists() else reference

    def file(path: str) -> str:
        return path and absolute(path)

    kinds = {
        MODEL: path_or_hub_id,
        PRIMING_DATA: file,
        MONITOR_FILE: file,
        EVALUATION_TEXT: file,
        PROBE_DIRECTION: direction,
    }
    for key, change in (kinds | dict.fromkeys(ENVIRONMENT_FILES, problems)).items():
        for place in (place for form in forms_of(key) for place in places_of(form)):
            values = change_texts(values, place, change)
    for key in ("direction", "modify_direction"):
        for place in (f"arms.*.{key}", f"arms.*.sweep.{key}.*", f"tuning.sweep.{key}.*"):
            values = change_texts(values, place, direction)
    return change_texts(values, "source.adapters.*", path_or_hub_id)
