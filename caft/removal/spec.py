"""The spec of a removal: what to do, apart from any model, and its two files in a checkpoint."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from torch import Tensor

from caft.direction import Direction
from caft.direction.provenance import digest_of
from caft.errors import CaftError
from caft.files import write_json
from caft.reading import read_json
from caft.removal.formula import Edit, added_step
from caft.removal.positions import IN_WEIGHTS, Scope, fault_with_scope
from caft.schema import Settings

Mode = Literal["remove", "add"]
OPTIONS_FILE = "removal.json"
DIRECTION_FILE = "direction.safetensors"
ONLY_IN_TRAINING = 'scope = "adapter" only constrains training, and does nothing to a model: use "weights"'


class _Options(Settings):
    strength: float
    scope: Scope
    mode: Mode


@dataclass(frozen=True)
class RemovalSpec:
    """What to do at a direction's blocks: `h - strength (q·h) q`, or in mode `add`, `h + strength size q`.

    spec = caft.RemovalSpec(direction, strength=0.5)
    """

    direction: Direction
    strength: float = 1.0
    scope: Scope = "response"
    mode: Mode = "remove"

    def __post_init__(self) -> None:
        if not isinstance(self.direction, Direction):
            raise CaftError(f"expected a caft.Direction, not {type(self.direction).__name__}")
        if self.scope not in get_args(Scope):
            raise CaftError(f"the scope is 'response', 'all', 'weights' or 'adapter', not {self.scope!r}")
        if self.mode not in get_args(Mode):
            raise CaftError(f"the mode is 'remove' or 'add', not {self.mode!r}")
        if not math.isfinite(self.strength):
            raise CaftError(f"the strength must be finite, not {self.strength}")
        if fault := fault_with_scope(self.scope, self.strength, self.mode):
            raise CaftError(fault)
        if self.in_weights and not all(self.direction[block].equal(self.basis) for block in self.direction.blocks):
            raise CaftError(
                f'scope = "{self.scope}" takes one basis for the whole model, '
                f"and this direction has different ones at blocks {self.direction.blocks}"
            )

    @property
    def in_weights(self) -> bool:
        return self.scope in IN_WEIGHTS

    @property
    def basis(self) -> Tensor:
        """The vectors [width, k] of a removal that is `in_weights`, for which a block's number is only a label."""
        return self.direction[self.direction.blocks[0]]

    def step(self, block: int) -> Tensor:
        """What mode `add` adds at `block`."""
        return self.strength * added_step(self.direction[block], self.direction.sizes[block])

    def describe(self) -> dict[str, Any]:
        """Plain values that differ whenever two removals do."""
        blocks = self.direction.blocks
        vectors = [self.step(block) if self.mode == "add" else self.direction[block] for block in blocks]
        return self._options() | {"blocks": blocks, "sha256": digest_of(vector.numpy() for vector in vectors)}

    def _options(self) -> dict[str, Any]:
        return {"strength": self.strength, "scope": self.scope, "mode": self.mode}

    def save(self, folder: str | PathLike[str]) -> None:
        self.direction.save(Path(folder, DIRECTION_FILE))
        write_json(Path(folder, OPTIONS_FILE), self._options())

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> "RemovalSpec | None":
        """The removal that the checkpoint or merged model in `folder` was trained with, if any."""
        if not Path(folder).is_dir():
            raise CaftError(f"{folder}: no such folder")
        file = Path(folder, OPTIONS_FILE)
        if not file.exists():
            return None
        options = _Options.parse(read_json(file), file)
        return cls(Direction.load(Path(folder, DIRECTION_FILE)), **dict(options))


def edits_of(removal: RemovalSpec) -> dict[int, Edit]:
    """What `removal` does at each of its blocks."""
    if removal.in_weights:
        raise CaftError(f'a removal of scope "{removal.scope}" has no hook, and this needs one')
    blocks = removal.direction.blocks
    if removal.mode == "add":
        return {block: Edit(step=removal.step(block)) for block in blocks}
    return {block: Edit(removal.direction[block], removal.strength) for block in blocks}


def as_spec(value: object, argument: str) -> RemovalSpec | None:
    """The removal that a public call's `argument` stands for. A bare direction means its plain removal."""
    if isinstance(value, Direction):
        return RemovalSpec(value)
    if value is None or isinstance(value, RemovalSpec):
        return value
    raise CaftError(f"`{argument}` takes a caft.Direction or a caft.RemovalSpec, not a {type(value).__name__}")


class RemovalSettings(Settings):
    """A removal as the settings of someone else's job name it."""

    direction: str
    """A direction's file, as `Direction.load` takes it."""
    strength: float = 1.0
    scope: Scope = "response"
    mode: Mode = "remove"

    def load(self) -> RemovalSpec:
        if self.scope in IN_WEIGHTS:
            raise CaftError(
                f'the plug-ins hold a hook, and scope = "{self.scope}" has none. To serve such a run, give vLLM the '
                'adapter in its last checkpoint\'s folder `on`. To train one on verl, use a study with engine = "verl"'
            )
        return RemovalSpec(Direction.load(self.direction), self.strength, self.scope, self.mode)
