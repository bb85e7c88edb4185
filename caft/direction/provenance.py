"""What a direction's files say of it: its hash, the model that it was fitted on, and what a published run removed.

The report reads these, so nothing here imports torch.
"""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import safetensors
from pydantic import NonNegativeInt, model_validator

from caft.errors import CaftError, CaftWarning
from caft.files import sha256
from caft.schema import Digest, Foreign


class DirectionSummary(NamedTuple):
    blocks: list[int]
    sha256: str
    provenance: dict[str, Any]


def digest_of(vectors: Iterable[np.ndarray]) -> str:
    """The SHA-256 of a direction's float32 vectors, which are given block by block in order."""
    digest = hashlib.sha256()
    for vector in vectors:
        digest.update(vector.tobytes())
    return digest.hexdigest()


def summarise_file(path: Path) -> DirectionSummary:
    """What a direction file that caft wrote says of itself."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            blocks = sorted(int(name.removeprefix("layer_")) for name in names)
            digest = digest_of(file.get_tensor(f"layer_{block}") for block in blocks)
            return DirectionSummary(blocks, digest, dict(json.loads(file.metadata()["caft"])["provenance"]))
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        raise CaftError(f"{path} is damaged, or was not written by caft") from None


def raise_warnings(provenance: Mapping[str, Any], name: str) -> None:
    for note in provenance.get("warnings", ()):
        warnings.warn(f"{name}: {note}", CaftWarning, stacklevel=5)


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


class _File(Foreign):
    sha256: Digest


class _Direction(Foreign):
    file: _File


class Spec(Foreign):
    """A spec.json, which says what a run of the Qwen3-4B study removed."""

    arm: str
    layers: list[NonNegativeInt]
    strength: float
    scope: Literal["response_predictors"]
    q: _Direction | None = None

    @model_validator(mode="after")
    def _names_what_it_removes(self) -> Self:
        if self.strength and not (self.layers and self.q):
            raise ValueError(f"the strength is {self.strength}, but there are no `layers` or no `q`")
        return self

    def check_direction(self, file: Path) -> None:
        if self.q and sha256(file) != self.q.file.sha256:
            raise CaftError(
                f"{file.name} of arm {self.arm} is not the one that its spec.json names: the SHA-256 differs"
            )
