"""Finding a checkpoint, ours or published, and the removal that it was trained with."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from caft.errors import CaftError
from caft.removal import RemovalSpec


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """On this machine; it holds adapter_config.json and adapter_model.safetensors."""
    removal: RemovalSpec | None


def find_checkpoint(adapter: str | PathLike[str]) -> Checkpoint:
    folder = Path(adapter)
    if not (folder / "adapter_config.json").exists():
        raise CaftError(f"{adapter} holds no adapter_config.json")
    return Checkpoint(folder, RemovalSpec.load(folder))
