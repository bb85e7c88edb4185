"""Gemma Scope: params.npz in the first release, and params.safetensors beside config.json in the second."""

import re
from collections.abc import Sequence
from functools import partial

from caft.direction.sae.autoencoder import Encoder, Sae, jump_relu
from caft.direction.sae.sites import block_of, not_a_block_output, not_an_autoencoder
from caft.direction.sae.weights import Weights
from caft.errors import CaftError
from caft.reading.foreign import Foreign

# The first release has a repository for each site, and the second has a folder for each.
_SITE_OF_FIRST = re.compile(r"gemma-scope-\w+-\w+-(res|mlp|att|transcoders)\b|^(embedding)$")
_SITE_OF_SECOND = re.compile(r"^(resid_post|mlp_out|attn_out|transcoder|crosscoder|clt)(?:_all)?$")
_LAYER = re.compile(r"^layer_(\d+)")

_DOUBT = (
    "its path does not say whether it reads the residual stream, an MLP or attention. "
    "If it reads the residual stream, give `block` to confirm that"
)


class _Config(Foreign):
    architecture: str = "jump_relu"
    hf_hook_point_in: str | None = None
    hf_hook_point_out: str | None = None


def read_first(weights: Weights) -> Sae:
    folders = [folder.name for folder in weights.file.parents]
    block, doubt = _block_by_path(_nearest(_SITE_OF_FIRST, folders), _nearest(_LAYER, folders[:3]))
    decoder = weights.decoder("W_dec", "latents", "width")
    return Sae("Gemma Scope", block, decoder, partial(_encoder, weights, "W_enc", _Config()), doubt)


def read_second(weights: Weights) -> Sae:
    file = weights.file.with_name("config.json")
    config = _Config.read(file) if file.exists() else _Config()
    if config.hf_hook_point_out not in (None, config.hf_hook_point_in):
        raise not_an_autoencoder()
    block: int | None
    if config.hf_hook_point_in:
        block, doubt = block_of(config.hf_hook_point_in), None
    else:
        folders = [folder.name for folder in weights.file.parents]
        block, doubt = _block_by_path(_nearest(_SITE_OF_SECOND, folders[:2]), _nearest(_LAYER, folders[:1]))
    decoder = weights.decoder("w_dec", "latents", "width")
    return Sae("Gemma Scope 2", block, decoder, partial(_encoder, weights, "w_enc", config), doubt)


def _nearest(pattern: re.Pattern[str], folders: Sequence[str]) -> str | None:
    for folder in folders:
        if found := pattern.search(folder):
            return found[found.lastindex or 0]
    return None


def _block_by_path(site: str | None, layer: str | None) -> tuple[int | None, str | None]:
    """The block, and any doubt about it. Only the path tells an MLP's SAE, whose files and shapes are the same."""
    if site not in (None, "res", "resid_post"):
        raise not_a_block_output(f"the site that its path calls {site!r}")
    return (None if layer is None else int(layer)), (None if site else _DOUBT)


def _encoder(weights: Weights, name: str, config: _Config) -> Encoder:
    if config.architecture != "jump_relu":
        raise CaftError(f"its architecture is {config.architecture}")
    activation = jump_relu(weights.get("b_enc", "latents"), weights.get("threshold", "latents"))
    return Encoder(weights.get(name, "width", "latents"), activation)
