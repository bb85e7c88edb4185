"""dictionary_learning, which trained the CAFT paper's SAEs: ae.pt beside config.json."""

import re
from functools import partial
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from caft.direction.sae.autoencoder import Encoder, Sae, gated, jump_relu, relu, top_k
from caft.direction.sae.sites import block_before, not_a_block_output, not_an_autoencoder
from caft.direction.sae.weights import Weights
from caft.errors import CaftError
from caft.reading.foreign import Foreign

# A submodule's name is free text, such as `resid_post_layer_12` or `mlp_out_layer_3`.
_OTHER_SITE = re.compile(r"mlp|attn|attention|embed|resid_mid", re.IGNORECASE)
# The library's own release names the site only in a folder, as in `mlp_out_layer1/10_32768/ae.pt`.
_SITE_FOLDER = re.compile(r"(?:mlp|attn|attention|resid)\w*layer_?\d+|embed", re.IGNORECASE)


class _Trainer(Foreign):
    dict_class: str | None = None
    layer: NonNegativeInt | None = None
    submodule_name: str | None = None
    k: PositiveInt | None = None


class _Buffer(Foreign):
    io: str = "out"


class _Config(Foreign):
    trainer: _Trainer = _Trainer()
    buffer: _Buffer = _Buffer()


def read(weights: Weights) -> Sae:
    file = weights.file.with_name("config.json")
    config = _Config.read(file) if file.exists() else _Config()
    block = _block(config, weights.file)
    # Most of its classes hold linear layers. The JumpReLU and Matryoshka ones hold matrices, the other way round.
    if "W_dec" in weights:
        decoder = weights.decoder("W_dec", "latents", "width")
    else:
        decoder = weights.decoder("decoder.weight", "width", "latents")
    return Sae("dictionary_learning", block, decoder, partial(_encoder, weights, config.trainer))


def _block(config: _Config, file: Path) -> int | None:
    folders = (folder.name for folder in file.parents[:2] if _SITE_FOLDER.fullmatch(folder.name))
    layer, site = config.trainer.layer, config.trainer.submodule_name or next(folders, "")
    if config.buffer.io not in ("in", "out"):
        raise not_an_autoencoder()
    if _OTHER_SITE.search(site):
        raise not_a_block_output(site)
    reads_input = config.buffer.io == "in" or "resid_pre" in site
    return block_before(layer) if layer is not None and reads_input else layer


def _encoder(weights: Weights, trainer: _Trainer) -> Encoder:
    def vector(name: str) -> Tensor:
        return weights.get(name, "latents")

    def linear() -> Tensor:
        return weights.get("encoder.weight", "latents", "width").T

    match trainer.dict_class:
        case "AutoEncoder":
            return Encoder(linear(), relu(vector("encoder.bias")), weights.get("bias", "width"))
        case "AutoEncoderNew":
            return Encoder(linear(), relu(vector("encoder.bias")))
        case "GatedAutoEncoder":
            activation = gated(vector("gate_bias"), vector("r_mag"), vector("mag_bias"))
            return Encoder(linear(), activation, weights.get("decoder_bias", "width"))
        case "AutoEncoderTopK":
            if trainer.k is None:
                raise CaftError("its config.json gives no k")
            return Encoder(linear(), top_k(vector("encoder.bias"), trainer.k), weights.get("b_dec", "width"))
        case "BatchTopKSAE":
            activation = jump_relu(vector("encoder.bias"), _batch_threshold(weights))
            return Encoder(linear(), activation, weights.get("b_dec", "width"))
        case "MatryoshkaBatchTopKSAE":
            activation = jump_relu(vector("b_enc"), _batch_threshold(weights))
            return Encoder(weights.get("W_enc", "width", "latents"), activation, weights.get("b_dec", "width"))
        case "JumpReluAutoEncoder":
            return Encoder(weights.get("W_enc", "width", "latents"), jump_relu(vector("b_enc"), vector("threshold")))
        case None:
            raise CaftError("no config.json beside it gives its trainer.dict_class")
        case _:
            raise CaftError(f"its class is {trainer.dict_class}")


def _batch_threshold(weights: Weights) -> Tensor:
    """After training, one threshold stands in for the top k of a batch."""
    threshold = weights.get("threshold")
    if threshold < 0:
        raise CaftError("its training ended before its threshold was set")
    return threshold
