"""Qwen-Scope: a file layerN.sae.pt for each block, beside a config.json that gives the k of its TopK."""

import re
from functools import partial
from pathlib import Path

from pydantic import PositiveInt

from caft.direction.sae.autoencoder import Encoder, Sae, top_k
from caft.direction.sae.weights import Weights
from caft.errors import CaftError
from caft.reading.foreign import Foreign

_REPOSITORY = re.compile(r"SAE-Res-.+-L0_(\d+)", re.IGNORECASE)


class _Config(Foreign):
    k: PositiveInt | None = None


def read(weights: Weights) -> Sae:
    found = re.fullmatch(r"layer(\d+)\.sae\.pt", weights.file.name)
    block = int(found[1]) if found else None
    return Sae("Qwen-Scope", block, weights.decoder("W_dec", "width", "latents"), partial(_encoder, weights))


def _encoder(weights: Weights) -> Encoder:
    activation = top_k(weights.get("b_enc", "latents"), _k_of(weights.file))
    return Encoder(weights.get("W_enc", "latents", "width").T, activation)


def _k_of(file: Path) -> int:
    """One file may have been downloaded without the config. The repository's name ends with k too."""
    config = file.with_name("config.json")
    if config.exists() and (k := _Config.read(config).k):
        return k
    for folder in file.parents:
        if found := _REPOSITORY.search(folder.name):
            return int(found[1])
    raise CaftError("nothing gives its k: put its repository's config.json beside it")
