"""Reading a study from a file, a built-in name or a study folder, with `key=value` overrides."""

import tomllib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.reading import read_toml
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study


def load_study(study: str | PathLike[str] = "quickstart", overrides: Sequence[str] = ()) -> Study:
    """Paths in a file count from that file's folder, and paths in `overrides` from the working folder."""
    path = Path(study) if Path(study).is_file() else built_in().get(str(study))
    if path is None:
        raise CaftError(f"{study} is neither a file nor a built-in study ({', '.join(built_in())})")
    if path.name == "study.json":
        return overridden(StudyFolder(path.parent).study(), overrides)
    return overridden(_resolved(Study.parse({"name": path.stem} | read_toml(path), path), path.parent), overrides)


def built_in() -> dict[str, Path]:
    here = Path(__file__).parents[1]
    folder = here / "configs" if (here / "configs").is_dir() else here.parents[1] / "configs"  # a wheel, or a checkout
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def overridden(study: Study, overrides: Sequence[str]) -> Study:
    if not overrides:
        return study
    return _resolved(Study.parse(with_overrides(study.model_dump(mode="json"), overrides), "--set"), Path())


def with_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Put each `a.b=value` into `values`. A value is TOML, or else plain text."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise CaftError(f"--set {override}: expected KEY=VALUE, such as training.steps=20")
        *tables, name = key.strip().split(".")
        table = values
        for part in tables:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise CaftError(f"--set {override}: {part} is a value, and has no keys")
        try:
            table[name] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            table[name] = text
    return values


def _resolved(study: Study, base: Path) -> Study:
    def absolute(reference: str) -> str:
        """What is not on disk may be on the hub, and stays as it is."""
        name, mark, options = reference.partition("#")
        path = base / Path(name).expanduser()
        return f"{path.resolve()}{mark}{options}" if path.exists() else reference

    arms = {
        name: arm.but(direction=absolute(arm.direction)) if arm.direction and not arm.is_fitted else arm
        for name, arm in study.arms.items()
    }
    return study.but(
        arms=arms,
        model=study.model.but(name=absolute(study.model.name)),
        environment=study.environment.resolved(base),
        source=study.source.but(adapters=[absolute(adapter) for adapter in study.source.adapters]),
    )
