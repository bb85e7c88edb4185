"""Arrays that do not name their blocks. They are numbered as their maker is known to, or as the user says."""

import pickle
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from caft.direction.record import Stored
from caft.errors import CaftError

Numbering = Literal["blocks", "hidden-states", "subspace"]

_BANK_KEY = re.compile(r"vec|unit|addcheck|rnd_s\d+")
_PERSONA_NAME = re.compile(r".+_(response_avg|prompt_avg|prompt_last)_diff\.pt")


@dataclass(frozen=True)
class Choice:
    """What the user said of a file."""

    key: str | None = None
    blocks: Sequence[int] | None = None
    numbering: Numbering | None = None


def read_numpy(path: Path, choice: Choice) -> Stored:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            key = None if isinstance(loaded, np.ndarray) else pick_key(list(loaded), choice.key)
            array = _floats(loaded[key] if key else loaded)
    except CaftError:
        raise
    except Exception as error:  # Damage comes up from zipfile, zlib and numpy's header parser in many types.
        raise CaftError(f"it is damaged, or holds Python objects, which are never unpickled ({error})") from None
    if key and _BANK_KEY.fullmatch(key) and array.ndim == 2 and not array[:1].any() and not choice.numbering:
        return Stored(_used(dict(enumerate(array[1:]))), {"layout": "bank", "key": key})
    return number(array, replace(choice, key=key))


def read_torch(path: Path, choice: Choice) -> Stored:
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CaftError("it is damaged or holds more than tensors, and Python objects are never unpickled") from None
    except Exception:  # torch gives damage no type of its own.
        raise CaftError("the PyTorch data is damaged or cut short") from None
    if not isinstance(loaded, Mapping):
        if _PERSONA_NAME.fullmatch(path.name) and not choice.numbering:
            choice = replace(choice, numbering="hidden-states")
        return number(_floats(loaded), choice)
    if {"direction", "layers"} <= loaded.keys() and not choice.key:
        return _probe(loaded, choice)
    if loaded and all(str(key).isdecimal() for key in loaded) and not choice.key:
        return _by_index({int(key): _floats(value) for key, value in loaded.items()}, choice.numbering)
    named = {str(key): value for key, value in loaded.items()}
    key = pick_key(list(named), choice.key)
    return number(_floats(named[key]), replace(choice, key=key))


def pick_key(keys: list[str], chosen: str | None) -> str:
    """A bank's `vec` and `unit` point the same way, and `vec` also has the size."""
    if chosen in keys:
        return chosen
    if chosen is None and (len(keys) == 1 or {*keys} == {"vec", "unit"}):
        return max(keys)
    listed = ", ".join(map(repr, keys[:8])) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")
    if chosen is not None or not keys:
        raise CaftError(f"it has no array {chosen!r}, only {listed}" if keys else "it holds no arrays")
    raise CaftError(f"it holds {listed}. If one of these is a direction, name it: add #key=NAME to the file's name")


def number(array: Tensor, choice: Choice) -> Stored:
    """Give the rows of a bare array their blocks."""
    if array.ndim not in (1, 2):
        raise CaftError(f"it holds an array of shape {list(array.shape)}, not a vector or a matrix")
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
    shift = int(numbering == "hidden-states")
    vectors = {index - shift: v.T if v.ndim == 2 else v for index, v in entries.items() if index >= shift}
    return Stored(_used(vectors), {"layout": "array", "numbering": numbering})


def _probe(saved: Mapping[str, Any], choice: Choice) -> Stored:
    """A mass-mean probe of rl-rewardhacking, whose `layers` index hidden_states."""
    rows = _floats(saved["direction"])
    try:
        entries = dict(zip(map(int, saved["layers"]), rows, strict=True))
    except (TypeError, ValueError):
        raise CaftError("its `layers` do not list one layer for each row of its `direction`") from None
    return _by_index(entries, choice.numbering or "hidden-states")


def _used(vectors: dict[int, Tensor]) -> dict[int, Tensor]:
    return {block: vector for block, vector in vectors.items() if vector.any()}


def _floats(value: Any) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return torch.from_numpy(value.astype(np.float64))
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach()
    raise CaftError(f"it holds {getattr(value, 'dtype', type(value).__name__)}, not an array of floats")
