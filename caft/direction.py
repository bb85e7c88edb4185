"""A direction: for each of some blocks, a unit vector or an orthonormal set."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from caft.errors import CaftError
from caft.files import atomic

FORMAT = 1


class Direction:
    """Vectors in the residual stream, by the block whose output they lie in.

        direction = Direction({19: q})   # q is [width] or [width, k]
        direction[19]                    # float32 [width, k], orthonormal columns
        direction.sizes[19]              # [k], how long the vectors were: the step that adding them takes
    """

    def __init__(self, vectors: Mapping[int, Any], provenance: Mapping[str, Any] | None = None) -> None:
        if not vectors:
            raise CaftError("a direction needs at least one block")
        self.provenance = dict(provenance or {})
        self.sizes: dict[int, Tensor] = {}
        self._bases: dict[int, Tensor] = {}
        for block in sorted(vectors):
            if int(block) != block or block < 0:
                raise CaftError(f"block {block!r} is out of range: blocks count from 0")
            self._bases[int(block)], self.sizes[int(block)] = _orthonormalise(vectors[block], block)
        if len(widths := {len(basis) for basis in self._bases.values()}) > 1:
            raise CaftError(f"the direction's blocks differ in width: {sorted(widths)}")

    def __getitem__(self, block: int) -> Tensor:
        return self._bases[block]

    def __repr__(self) -> str:
        return f"Direction({ {block: list(basis.shape) for block, basis in self._bases.items()} })"

    @property
    def blocks(self) -> list[int]:
        return list(self._bases)

    @property
    def width(self) -> int:
        return len(self[self.blocks[0]])

    def check_fits(self, blocks: int, width: int) -> None:
        if self.width != width:
            raise CaftError(f"the direction has width {self.width}, but the model's residual stream has width {width}")
        if self.blocks[-1] >= blocks:
            raise CaftError(f"block {self.blocks[-1]} is out of range: the model has blocks 0 to {blocks - 1}")

    def save(self, path: str | PathLike[str]) -> None:
        sizes = {block: size.tolist() for block, size in self.sizes.items()}
        record = json.dumps({"format": FORMAT, "sizes": sizes, "provenance": self.provenance})
        tensors = {f"layer_{block}": basis for block, basis in self._bases.items()}
        with atomic(Path(path)) as scratch:
            scratch.write_bytes(safetensors.torch.save(tensors, {"caft": record}))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Direction":
        with safetensors.safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["caft"])
            vectors = {int(key.removeprefix("layer_")): file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        direction = cls(vectors, record["provenance"])
        direction.sizes = {int(block): torch.tensor(size) for block, size in record["sizes"].items()}
        return direction


def _orthonormalise(given: Any, block: int) -> tuple[Tensor, Tensor]:
    vectors = torch.as_tensor(given).detach().to("cpu", torch.float64)
    if vectors.ndim == 1:
        vectors = vectors[:, None]
    if vectors.ndim != 2 or not 0 < vectors.shape[1] <= vectors.shape[0]:
        raise CaftError(f"block {block}: a direction is [width] or [width, k], not {list(vectors.shape)}")
    if not vectors.isfinite().all():
        raise CaftError(f"block {block}: the direction holds NaN or infinity")
    sizes = vectors.norm(dim=0)
    if not sizes.all():
        raise CaftError(f"block {block}: the direction holds a vector of length 0")
    # What is orthonormal already stays as it is, so that a saved direction loads bit for bit.
    if not torch.allclose(vectors.T @ vectors, torch.eye(len(sizes), dtype=torch.float64), rtol=0, atol=1e-6):
        vectors, triangle = torch.linalg.qr(vectors / sizes)
        if triangle.diagonal().abs().min() < 1e-6:
            raise CaftError(f"block {block}: the direction's vectors are not linearly independent")
        vectors = vectors * triangle.diagonal().sign()
    return vectors.float().contiguous(), sizes.float()
