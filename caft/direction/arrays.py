"""Reading tensors from other tools' files, and giving blocks to arrays that do not name them.

Nothing is unpickled beyond plain tensors. The user says how an array is numbered, or else a known layout is assumed.
"""

import json
import math
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import torch
from torch import Tensor

from caft.errors import CaftError, CaftWarning, about

FORMAT = 1
RECORD_KEY = "caft"

Numbering = Literal["blocks", "hidden-states", "bank", "subspace"]

_BANK_KEY = re.compile(r"vec|unit|addcheck|rnd_s\d+")
_PERSONA_NAME = re.compile(r".+_(response_avg|prompt_avg|prompt_last)_diff\.pt")


@dataclass(frozen=True)
class Stored:
    """What every direction file is read into."""

    vectors: dict[int, Tensor]
    """By block: [width] or [width, k]."""
    provenance: dict[str, Any]
    sizes: dict[int, list[float]] = field(default_factory=dict)
    """The vectors' lengths, where the file holds them normalised."""

    def record(self) -> str:
        return json.dumps({"format": FORMAT, "sizes": self.sizes, "provenance": self.provenance})

    @classmethod
    def with_record(cls, vectors: dict[int, Tensor], text: str) -> "Stored":
        try:
            record = json.loads(text)
            if (version := int(record["format"])) <= FORMAT:
                sizes = {block: _sizes(record["sizes"][str(block)], vector) for block, vector in vectors.items()}
                return cls(vectors, dict(record["provenance"]), sizes)
        except (ValueError, KeyError, TypeError, OverflowError):
            raise CaftError("its record of how it was made is damaged") from None
        raise CaftError(f"it has format {version}, and this caft reads up to {FORMAT}: upgrade")


def _sizes(given: Any, vectors: Tensor) -> list[float]:
    sizes = [float(size) for size in given]
    if len(sizes) != math.prod(vectors.shape[1:]) or not all(0 < size < math.inf for size in sizes):
        raise ValueError(f"{sizes} are not the sizes of these vectors")
    return sizes


@dataclass(frozen=True)
class Choice:
    """The options that the user gave for reading a file."""

    key: str | None = None
    blocks: Sequence[int] | None = None
    numbering: Numbering | None = None
    ignore_spec: bool = False


def read_numpy(path: Path, choice: Choice) -> Stored:
    with numpy_faults(), path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        key = None if isinstance(loaded, np.ndarray) else pick_key(list(loaded), choice.key)
        array = _floats(loaded[key] if key else loaded)
    if key and _BANK_KEY.fullmatch(key) and array.ndim == 2 and not array[:1].any() and not choice.numbering:
        choice = _guessed(choice, "bank", path, f"its key {key!r} and empty first row suggest a direction bank")
    return number(array, replace(choice, key=key))


def load_torch(path: Path) -> Any:
    """What a PyTorch file holds, provided that it is only tensors and plain containers."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CaftError("it is damaged or holds more than tensors, and Python objects are never unpickled") from None
    except Exception:  # PyTorch has no one type of error for a damaged file.
        raise CaftError("the PyTorch data is damaged or cut short") from None


def read_torch(path: Path, choice: Choice) -> Stored:
    loaded = load_torch(path)
    if not isinstance(loaded, Mapping):
        if _PERSONA_NAME.fullmatch(path.name) and not choice.numbering:
            choice = _guessed(choice, "hidden-states", path, "its name suggests a persona vector")
        return number(_floats(loaded), choice)
    if {"direction", "layers"} <= loaded.keys() and not choice.key:
        if not choice.numbering:
            choice = _guessed(choice, "hidden-states", path, "its keys suggest a probe of rl-rewardhacking")
        return _probe(loaded, choice)
    if loaded and all(str(key).isdecimal() for key in loaded) and not choice.key:
        return _by_index({int(key): _floats(value) for key, value in loaded.items()}, choice.numbering)
    named = {str(key): value for key, value in loaded.items()}
    key = pick_key(list(named), choice.key)
    return number(_floats(named[key]), replace(choice, key=key))


def _guessed(choice: Choice, numbering: Numbering, path: Path, evidence: str) -> Choice:
    """Assume a numbering, with a warning, since a wrong guess moves the direction by one block."""
    message = (
        f"{path}: entry b+1 is taken as block b's output, since {evidence}. "
        f"Add #numbering={numbering} to its name to confirm that, or #numbering=blocks if entry b is block b's"
    )
    warnings.warn(message, CaftWarning, stacklevel=6)
    return replace(choice, numbering=numbering)


def pick_key(keys: list[str], chosen: str | None) -> str:
    """Choose among a file's arrays. A bank's `vec` and `unit` point the same way, and `vec` also has the size."""
    if chosen in keys:
        return chosen
    if chosen is None and len(keys) == 1:
        return keys[0]
    if chosen is None and {*keys} == {"vec", "unit"}:
        return "vec"
    if not keys:
        raise CaftError("it holds no arrays")
    listed = ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")
    if chosen is not None:
        raise CaftError(f"it has no array {chosen!r}, only {listed}")
    raise CaftError(f"it holds {listed}. If one of these is a direction, name it: add #key=NAME to the file's name")


def number(array: Tensor, choice: Choice) -> Stored:
    """Give the rows of a bare array their blocks."""
    if array.ndim not in (1, 2):
        raise CaftError(f"it holds an array of shape {list(array.shape)}, not a vector or a matrix")
    if choice.numbering == "bank" and array.ndim == 2:
        return Stored(_nonzero(dict(enumerate(array[1:]))), {"layout": "bank", "key": choice.key})
    one_vector = array.ndim == 1 or 1 in array.shape
    if one_vector or choice.numbering == "subspace":
        if not choice.blocks:
            raise CaftError("it does not say which block it belongs to: add #blocks=N, counted from 0, to its name")
        vectors = dict.fromkeys(choice.blocks, array.flatten() if one_vector else array.T)
        return Stored(vectors, {"layout": "array", "key": choice.key})
    if choice.numbering == "hidden-states":
        if len(array) - 2 in (choice.blocks or ()):
            raise CaftError(f"its last row comes after the final norm, so it is not block {len(array) - 2}'s output")
        array = array[:-1]
    stored = _by_index(dict(enumerate(array)), choice.numbering)
    return replace(stored, provenance=stored.provenance | {"key": choice.key})


def _by_index(entries: dict[int, Tensor], numbering: Numbering | None) -> Stored:
    if numbering not in ("blocks", "hidden-states"):
        raise CaftError(
            "it does not say how its entries are numbered. Add to the file's name #numbering=blocks if entry b is "
            "block b's output, #numbering=hidden-states if entry b+1 is (as in transformers' hidden_states), or, for "
            "one matrix whose rows all belong to block N, #numbering=subspace,blocks=N"
        )
    shift = 1 if numbering == "hidden-states" else 0
    vectors = {index - shift: v.T if v.ndim == 2 else v for index, v in entries.items() if index >= shift}
    return Stored(_nonzero(vectors), {"layout": "array", "numbering": numbering})


def _probe(saved: Mapping[str, Any], choice: Choice) -> Stored:
    """Read a mass-mean probe of rl-rewardhacking, whose `layers` index hidden_states."""
    rows = _floats(saved["direction"])
    try:
        entries = dict(zip(map(int, saved["layers"]), rows, strict=True))
    except (TypeError, ValueError):
        raise CaftError("its `layers` do not list one layer for each row of its `direction`") from None
    return _by_index(entries, choice.numbering)


def _nonzero(vectors: dict[int, Tensor]) -> dict[int, Tensor]:
    return {block: vector for block, vector in vectors.items() if vector.any()}


def _floats(value: Any) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return torch.from_numpy(value.astype(np.float64))
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach()
    raise CaftError(f"it holds {getattr(value, 'dtype', type(value).__name__)}, not an array of floats")


@contextmanager
def faults_of(subject: object) -> Iterator[None]:
    """Begin the message of any fault within the `with` block with `subject`."""
    try:
        with about(subject):
            yield
    except safetensors.SafetensorError as error:
        raise CaftError(f"{subject}: the safetensors data is damaged or cut short ({error})") from None
    except OSError as error:
        raise CaftError(f"{subject}: {(error.strerror or str(error)).lower()}") from None


@contextmanager
def numpy_faults() -> Iterator[None]:
    try:
        yield
    except CaftError:
        raise
    except Exception as error:  # Damage comes up from zipfile, zlib and numpy's header parser in many types.
        raise CaftError(f"it is damaged, or holds Python objects, which are never unpickled ({error})") from None


def refuse_lfs_pointer(start: bytes) -> None:
    """`start` is the file's first bytes."""
    if start.startswith(b"version https://git-lfs"):
        raise CaftError("this is a Git LFS pointer, not the file itself: run `git lfs pull`")
