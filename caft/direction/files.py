"""Reading and writing direction files, whose content tells their format.

In a GGUF control vector, as repeng and llama.cpp use it, the tensor `direction.<b>` is added to block b's output.
"""

import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import safetensors
import safetensors.torch
import torch

from caft.direction.arrays import (
    RECORD_KEY,
    Choice,
    Numbering,
    Stored,
    faults_of,
    number,
    pick_key,
    read_numpy,
    read_torch,
    refuse_lfs_pointer,
)
from caft.direction.provenance import Spec
from caft.errors import CaftError, CaftWarning
from caft.files import atomic, sha256
from caft.reading.references import split_options, whole_number

_ARCHITECTURE = "controlvector"


def write_direction(path: Path, stored: Stored, model_hint: str | None = None) -> None:
    if path.suffix.lower() == ".gguf":
        return _write_control_vector(path, stored, model_hint)
    if path.suffix.lower() in (".pt", ".pth", ".npy", ".npz"):
        raise CaftError(f"{path}: a direction is saved as .safetensors or .gguf")
    tensors = {f"layer_{block}": basis for block, basis in stored.vectors.items()}
    with atomic(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, {RECORD_KEY: stored.record()}))


def read_direction(reference: str | PathLike[str], given: Choice) -> Stored:
    """Options in the reference take the place of those that are `given` beside it."""
    name, options = split_options(reference, ("key", "blocks", "numbering", "ignore_spec"))
    path = Path(name).expanduser()
    with faults_of(path):
        numbering: Any = options.get("numbering", given.numbering)
        if numbering not in (None, *get_args(Numbering)):
            raise CaftError(f"numbering is one of {', '.join(get_args(Numbering))}, not {numbering!r}")
        blocks = given.blocks
        if "blocks" in options:
            blocks = [whole_number(block, "blocks") for block in options["blocks"].split(",")]
        ignore_spec = given.ignore_spec or options.get("ignore_spec", "").lower() == "true"
        stored = _read(path, Choice(options.get("key", given.key), blocks, numbering, ignore_spec))
        return _select_blocks(stored, blocks)


def _read(path: Path, choice: Choice) -> Stored:
    with path.open("rb") as file:
        start = file.read(64)
    refuse_lfs_pointer(start)
    if start.startswith(b"GGUF"):
        _refuse_renumbering(choice)
        stored = _read_control_vector(path)
    elif start.startswith(b"\x93NUMPY") or (start.startswith(b"PK\x03\x04") and _is_npz(path)):
        stored = read_numpy(path, choice)
    elif start[4:9] == b"\0\0\0\0{":
        stored = _read_safetensors(path, choice)
    elif start.startswith((b"PK\x03\x04", b"\x80")):
        stored = read_torch(path, choice)
    else:
        raise CaftError("this is not a direction file: caft reads safetensors, GGUF, .npz, .npy and .pt")
    if stored.sizes:
        return stored
    origin = {"method": "imported", "file": path.name, "sha256": sha256(path)}
    return replace(stored, provenance=origin | stored.provenance)


def _is_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise CaftError("the archive is damaged or cut short") from None


def _read_safetensors(path: Path, choice: Choice) -> Stored:
    with safetensors.safe_open(path, "pt") as file:
        keys, record = file.keys(), (file.metadata() or {}).get(RECORD_KEY)
        if not keys or not all(re.fullmatch(r"layer_[0-9]+", key) for key in keys):
            key = pick_key(keys, choice.key)
            return number(file.get_tensor(key), replace(choice, key=key))
        vectors = {int(key.removeprefix("layer_")): file.get_tensor(key) for key in keys}
    _refuse_renumbering(choice)
    if record is not None:
        return Stored.with_record(vectors, record)
    if not choice.ignore_spec:
        for folder in {path.parent, path.resolve().parent}:  # In the hub's cache, the file is a link.
            _check_against_spec(path, folder / "spec.json")
    return Stored(vectors, {"layout": "q.safetensors"})


def _check_against_spec(path: Path, spec_file: Path) -> None:
    """The Qwen3-4B study's baselines hold the joint direction at strength 0, and only their spec.json says so."""
    if not spec_file.exists() or "q.safetensors" not in (path.name, path.resolve().name):
        return
    spec = Spec.read(spec_file)
    spec.check_direction(path)
    if spec.strength == 0:
        raise CaftError(
            f"its run ({spec.arm}) never removed this direction: the spec.json beside it gives strength 0. "
            "To use the direction all the same, add #ignore_spec=true to the file's name"
        )


def _refuse_renumbering(choice: Choice) -> None:
    if choice.key or choice.numbering not in (None, "blocks"):
        raise CaftError("it names its own blocks, so `key` and `numbering` do not apply; `blocks` picks among them")


def _select_blocks(stored: Stored, blocks: Sequence[int] | None) -> Stored:
    if not stored.vectors:
        raise CaftError("it holds no vector but zeros")
    if missing := [block for block in blocks or () if block not in stored.vectors]:
        raise CaftError(f"it has no block {missing[0]}, only {', '.join(map(str, sorted(stored.vectors)))}")
    return stored if blocks is None else replace(stored, vectors={block: stored.vectors[block] for block in blocks})


def _read_control_vector(path: Path) -> Stored:
    import gguf

    try:
        reader = gguf.GGUFReader(path)
        fields = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise CaftError(f"the GGUF data is damaged or cut short ({error})") from None
    if (architecture := fields.get("general.architecture")) != _ARCHITECTURE:
        raise CaftError(f"it is not a control vector: its architecture is {architecture!r}")
    vectors = {}
    for tensor in reader.tensors:
        name = re.fullmatch(r"direction\.([0-9]+)", tensor.name)
        if not name or tensor.data.ndim != 1 or tensor.data.dtype.kind != "f":
            raise CaftError(f"its tensor {tensor.name!r} is not a vector of floats named direction.<block>")
        vectors[int(name[1])] = torch.tensor(tensor.data.tolist())
    if RECORD_KEY in fields:
        return Stored.with_record(vectors, fields[RECORD_KEY])
    used = {block: vector for block, vector in vectors.items() if vector.any()}
    return Stored(used, {"layout": "control vector", "model_hint": fields.get(f"{_ARCHITECTURE}.model_hint")})


def _write_control_vector(path: Path, stored: Stored, model_hint: str | None) -> None:
    """Write each vector at its original size, since the tools that read GGUF add it unscaled."""
    import gguf

    if any(basis.shape[1] > 1 for basis in stored.vectors.values()):
        raise CaftError(f"{path}: GGUF holds one vector a block, and this direction is a subspace; use .safetensors")
    if 0 in stored.vectors:
        warnings.warn(f"{path} has a vector at block 0, which llama.cpp cannot apply", CaftWarning, stacklevel=3)
    with atomic(path) as scratch:
        writer = gguf.GGUFWriter(scratch, _ARCHITECTURE)
        writer.add_string(f"{_ARCHITECTURE}.model_hint", model_hint or stored.provenance.get("model_hint") or "unknown")
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(stored.vectors))
        writer.add_string(RECORD_KEY, stored.record())
        for block, basis in stored.vectors.items():
            writer.add_tensor(f"direction.{block}", (basis[:, 0] * stored.sizes[block][0]).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
