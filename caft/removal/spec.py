"""The removal's formula, its position rule and its receipt, for every engine."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import CaftError, ReceiptError
from caft.files import write_json
from caft.reading import read_json
from caft.schema import Settings
from caft.settings import Scope

Lengths = TypeVar("Lengths", bound=Any)


def component(stream: Tensor, basis: Tensor) -> Tensor:
    """`Σ (q·h) q` over the columns q of `basis` [width, k], for each h in `stream` [..., width], in float32.

    It multiplies and sums because autocast and TF32 would both lower a matmul's precision.
    """
    stream = stream.float()
    first, *others = [(stream * q).sum(-1, keepdim=True) * q for q in basis.unbind(1)]
    return sum(others, first)


def first_edited(prompt_length: Lengths, scope: Scope) -> Lengths:
    """The first position that is edited. The last prompt token is the first whose logits predict the answer."""
    return prompt_length - 1 if scope == "response" else prompt_length * 0


class _Options(Settings):
    strength: float
    scope: Scope
    mode: Literal["remove", "add"]


@dataclass(frozen=True)
class RemovalSpec:
    """What to do at a direction's blocks: `h - strength (q·h) q`, or in mode `add`, `h + strength size q`."""

    direction: Direction
    strength: float = 1.0
    scope: Scope = "response"
    mode: Literal["remove", "add"] = "remove"

    def __post_init__(self) -> None:
        if self.scope not in get_args(Scope):
            raise CaftError(f"the scope is 'response' or 'all', not {self.scope!r}")
        if self.mode not in ("remove", "add"):
            raise CaftError(f"the mode is 'remove' or 'add', not {self.mode!r}")
        if not math.isfinite(self.strength):
            raise CaftError(f"the strength must be finite, not {self.strength}")

    def step(self, block: int) -> Tensor:
        """What mode `add` adds at `block`."""
        return self.strength * (self.direction[block] * self.direction.sizes[block]).sum(1)

    def describe(self) -> dict[str, Any]:
        """Plain values that differ whenever two removals do."""
        digest = hashlib.sha256()
        for block in self.direction.blocks:
            digest.update((self.step(block) if self.mode == "add" else self.direction[block]).numpy().tobytes())
        return self._options() | {"blocks": self.direction.blocks, "sha256": digest.hexdigest()}

    def _options(self) -> dict[str, Any]:
        return {"strength": self.strength, "scope": self.scope, "mode": self.mode}

    def save(self, folder: Path) -> None:
        self.direction.save(folder / "direction.safetensors")
        write_json(folder / "removal.json", self._options())

    @classmethod
    def load(cls, folder: Path) -> "RemovalSpec | None":
        """The removal that a checkpoint was trained with, if any."""
        if not (folder / "removal.json").exists():
            return None
        options = _Options.parse(read_json(folder / "removal.json"), folder / "removal.json")
        return cls(Direction.load(folder / "direction.safetensors"), **dict(options))


@dataclass(frozen=True)
class Receipt:
    """The tokens that a pass should have edited, beside the count that the hook did edit."""

    expected: int = 0
    edited: int = 0

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(self.expected + other.expected, self.edited + other.edited)


def check_receipt(
    name: str, removal: RemovalSpec | None, lengths: Iterable[tuple[int, int]], edited: Mapping[int, int]
) -> Receipt:
    """Check pass `name` over answers of these (prompt, answer) `lengths`, given the tokens `edited` at each block.

    An answer's last token predicts nothing, so it is never run and never counted.
    """
    expected = sum(p + a - 1 - first_edited(p, removal.scope) for p, a in lengths) if removal else 0
    blocks = removal.direction.blocks if removal else []
    for block in {*blocks, *edited}:
        due, done = expected if block in blocks else 0, edited.get(block, 0)
        if done != due:
            raise ReceiptError(f"the {name} pass should have edited {due} tokens at block {block}, but edited {done}")
    return Receipt(expected, max(edited.values(), default=0))


def edit(stream: Tensor, where: Tensor, removal: RemovalSpec, vectors: Tensor) -> Tensor:
    """Apply `removal` to `stream` [..., width] `where` [...] is true. `vectors` is the block's basis, or its step."""
    change = vectors if removal.mode == "add" else -removal.strength * component(stream, vectors)
    return torch.where(where[..., None], (stream + change).to(stream.dtype), stream)
