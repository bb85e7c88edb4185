"""EleutherAI's sparsify: sae.safetensors beside cfg.json, in a folder that is named for the module that it reads."""

from functools import partial

from pydantic import PositiveInt

from caft.direction.sae.autoencoder import Encoder, Sae, top_k
from caft.direction.sae.sites import block_of, is_site, not_an_autoencoder
from caft.direction.sae.weights import Weights
from caft.errors import CaftError
from caft.reading.foreign import Foreign


class _Config(Foreign):
    k: PositiveInt | None = None
    activation: str = "topk"
    signed: bool = False
    transcode: bool = False
    skip_connection: bool = False


def read(weights: Weights) -> Sae:
    file = weights.file.with_name("cfg.json")
    config = _Config.read(file) if file.exists() else _Config()
    if config.transcode or config.skip_connection:
        raise not_an_autoencoder()
    folder = weights.file.parent
    if folder.name.startswith("seed"):  # A run with several seeds gives each a folder within the module's.
        folder = folder.parent
    block = block_of(folder.name) if is_site(folder.name) else None
    return Sae("sparsify", block, weights.decoder("W_dec", "latents", "width"), partial(_encoder, weights, config))


def _encoder(weights: Weights, config: _Config) -> Encoder:
    if config.activation != "topk":
        raise CaftError(f"its activation function is {config.activation}")
    if config.k is None:
        raise CaftError("no cfg.json beside it gives its k")
    activation = top_k(weights.get("encoder.bias", "latents"), config.k, signed=config.signed)
    return Encoder(weights.get("encoder.weight", "latents", "width").T, activation, weights.get("b_dec", "width"))
