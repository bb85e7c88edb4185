"""Qwen-Scope: a file layerN.sae.pt for each block, in a repository whose name ends with the k of its TopK."""

import re
from functools import partial

from caft.direction.sae.autoencoder import Encoder, Sae, top_k
from caft.direction.sae.weights import Weights
from caft.errors import CaftError

_REPOSITORY = re.compile(r"SAE-Res-.+-L0_(\d+)", re.IGNORECASE)


def read(weights: Weights) -> Sae:
    found = re.fullmatch(r"layer(\d+)\.sae\.pt", weights.file.name)
    block = int(found[1]) if found else None
    return Sae("Qwen-Scope", block, weights.decoder("W_dec", "width", "latents"), partial(_encoder, weights))


def _encoder(weights: Weights) -> Encoder:
    for folder in weights.file.parents:
        if found := _REPOSITORY.search(folder.name):
            activation = top_k(weights.get("b_enc", "latents"), int(found[1]))
            return Encoder(weights.get("W_enc", "latents", "width").T, activation)
    raise CaftError("its k is told by its repository's name: keep it in a folder such as SAE-Res-Qwen3-8B-W64K-L0_50")
