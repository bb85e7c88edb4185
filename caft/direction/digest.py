"""The hash by which a record names a direction, and reading it from our own file without torch."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from caft.errors import CaftError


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
