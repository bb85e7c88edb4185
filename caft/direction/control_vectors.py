"""GGUF control vectors, as repeng and llama.cpp use them: the tensor `direction.<b>` is added to block b's output."""

import re
import warnings
from pathlib import Path

import gguf
import torch

from caft.direction.record import RECORD_KEY, Stored
from caft.errors import CaftError, CaftWarning
from caft.files import atomic

_ARCHITECTURE = "controlvector"


def read_control_vector(path: Path) -> Stored:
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


def write_control_vector(path: Path, stored: Stored, model_hint: str | None) -> None:
    """Write each vector at its original size, since the tools that read GGUF add it unscaled."""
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
