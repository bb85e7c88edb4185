"""Finding an SAE's weights file, settling its block, and taking latents' decoder vectors from it."""

from collections import Counter
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from caft.direction.arrays import Stored, faults_of
from caft.direction.sae.autoencoder import Encoder, Weights
from caft.direction.sae.formats import READERS
from caft.errors import CaftError
from caft.files import sha256


class OpenSae:
    """An SAE whose block is settled. Each of its errors names its file."""

    def __init__(self, path: str | PathLike[str], block: int | None, device: str | torch.device = "cpu") -> None:
        if block is not None:
            block = _index(block, "block")
        self.file = _weights_file(Path(path).expanduser(), block)
        (read,) = [read for pattern, read in READERS.items() if self.file.match(pattern)]
        with faults_of(self.file):
            self._sae = read(Weights(self.file, torch.device(device)))
            self.block = _settled(self._sae.block, block)
            if self._sae.doubt and block is None:
                raise CaftError(self._sae.doubt)
        self.format = self._sae.format
        self.decoder = self._sae.decoder

    def encoder(self) -> Encoder:
        with faults_of(f"cannot compute the latents of {self.file}"):
            return self._sae.read_encoder()


def read_latents(path: str | PathLike[str], latents: Iterable[int], block: int | None) -> Stored:
    """The decoder vectors of `latents`. Making them orthonormal mixes them, so their ids go in the provenance."""
    ids = _latent_ids(latents)
    sae = OpenSae(path, block)
    count, width = sae.decoder.shape
    if max(ids) >= count:
        raise CaftError(f"{sae.file}: it has no latent {max(ids)}, only 0 to {count - 1}")
    if len(ids) > width:
        raise CaftError(f"{len(ids)} latents are too many for a direction in a stream of width {width}")
    provenance = {"method": "sae", "layout": sae.format, "file": sae.file.name, "sha256": sha256(sae.file)}
    return Stored({sae.block: sae.decoder[ids].T}, provenance | {"latents": ids})


def _latent_ids(latents: Iterable[int]) -> list[int]:
    if isinstance(latents, str) or not isinstance(latents, Iterable):
        raise CaftError(f"latents must be a list of ids, such as [3, 70], not {latents!r}")
    ids = [_index(latent, "a latent's id") for latent in latents]
    if not ids:
        raise CaftError("a direction needs at least one latent")
    if repeated := [latent for latent, times in Counter(ids).items() if times > 1]:
        raise CaftError(f"latent {repeated[0]} is given more than once")
    return ids


def _index(value: Any, name: str) -> int:
    """Integers of numpy and torch will do, but a mask's booleans will not."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if type(plain) is not int or plain < 0:
        raise CaftError(f"{name} must be a whole number, counted from 0, not {value!r}")
    return plain


def _weights_file(path: Path, block: int | None) -> Path:
    """The file itself is not resolved, since in the hub's cache it is a link to a blob whose name tells nothing."""
    names = ", ".join(READERS)
    if not path.exists():
        raise CaftError(f"{path}: no such file or folder. An SAE on the hub must be downloaded first")
    if not path.is_dir():
        if not any(map(path.match, READERS)):
            raise CaftError(f"{path}: an SAE's format is told by the name of its weights file, which is one of {names}")
        return path.parent.resolve() / path.name
    files = sorted(file for pattern in READERS for file in path.resolve().glob(pattern))
    if not files:
        raise CaftError(f"{path} holds none of {names}: give the folder of one SAE")
    if len(files) > 1:
        of_block = [file for file in files if file.name == f"layer{block}.sae.pt"]
        if not of_block:
            raise CaftError(f"{path} holds {len(files)} SAEs, such as {files[0].name}: give the file of one")
        return of_block[0]
    return files[0]


def _settled(stated: int | None, given: int | None) -> int:
    if given is None:
        if stated is None:
            raise CaftError("its files do not say which block's output it reads: give `block`, counted from 0")
        return stated
    if stated not in (None, given):
        raise CaftError(f"by its own files it reads the output of block {stated}, but block={given} was given")
    return given
