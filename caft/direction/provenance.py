"""Reading a direction's record of how it was made."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def other_model_warning(
    provenance: Mapping[str, Any], name: str, revision: str | None, sha256: str | None
) -> str | None:
    """What to say if the direction was fitted on another model than this one. `sha256` is a model folder's hash."""
    fitted = provenance.get("model")
    if not isinstance(fitted, dict) or not isinstance(fitted.get("name"), str):
        return None
    if sha256 and fitted.get("sha256"):
        is_same = sha256 == fitted["sha256"]
    else:
        revisions = {revision, fitted.get("revision")} - {None}
        is_same = _may_be_one_place(Path(fitted["name"]), Path(name)) and len(revisions) < 2
    if is_same:
        return None
    theirs = _described(fitted["name"], fitted.get("revision"))
    ours = _described(name, revision)
    if theirs == ours:
        theirs += " as it was before its files changed"
    return f"it was fitted on {theirs}, and is used here on {ours}, where it may mean nothing"


def _may_be_one_place(then: Path, now: Path) -> bool:
    """Format 1 kept no hash of a model, so a folder that is gone is taken to have moved to its namesake."""
    has_moved = then.is_absolute() and not then.exists() and then.name == now.name
    return has_moved or then.resolve() == now.resolve()


def _described(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name
