"""SAELens: sae_weights.safetensors beside cfg.json, as versions before and after 6 write it."""

from functools import partial
from typing import Any, cast, get_args

from pydantic import AliasChoices, AliasPath, Field, PositiveFloat
from torch import Tensor

from caft.direction.sae.autoencoder import Activation, Encoder, Normalisation, Sae, gated, jump_relu, relu, top_k
from caft.direction.sae.sites import block_of, not_an_autoencoder
from caft.direction.sae.weights import Weights
from caft.errors import CaftError
from caft.reading.foreign import Foreign


def _found_at(*places: str) -> Any:
    """A field that versions keep in different places. A dot steps into an object."""
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*place.split(".")) for place in places)))


class _Config(Foreign):
    architecture: str = "standard"
    apply_b_dec_to_input: bool = True
    normalize_activations: str | bool | None = None
    rescale_acts_by_decoder_norm: bool = False
    hook_name: str | None = _found_at("metadata.hook_name", "hook_name", "hook_point")
    activation_fn: str | None = _found_at("activation_fn_str", "activation_fn")
    k: PositiveFloat | None = _found_at("k", "activation_fn_kwargs.k")
    """For BatchTopK in training it is a mean over tokens, and need not be whole."""
    signed: bool | None = _found_at("activation_fn_kwargs.signed")
    centres_stream: bool | None = _found_at(
        "metadata.model_from_pretrained_kwargs.center_writing_weights",
        "model_from_pretrained_kwargs.center_writing_weights",
    )


def read(weights: Weights) -> Sae:
    file = weights.file.with_name("cfg.json")
    config = _Config.read(file) if file.exists() else _Config()
    if "transcoder" in config.architecture:
        raise not_an_autoencoder()
    if config.normalize_activations == "covariance_whitening":
        raise CaftError("its decoder is in whitened space (covariance_whitening): save it with the whitening folded in")
    block = block_of(config.hook_name) if config.hook_name else None
    decoder = weights.decoder("W_dec", "latents", "width")
    norms = None
    if config.rescale_acts_by_decoder_norm:
        norms = decoder.norm(dim=1)
        decoder = decoder / norms[:, None].clamp(min=1e-8)
    return Sae("SAELens", block, decoder, partial(_encoder, weights, config if file.exists() else None, norms))


def _encoder(weights: Weights, config: _Config | None, norms: Tensor | None) -> Encoder:
    if config is None:
        raise CaftError("there is no cfg.json beside it, to say how it encodes")
    if config.centres_stream:
        raise CaftError("it reads a stream that TransformerLens has centred (center_writing_weights)")
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in weights and (weights.get(name, "latents") != 1).any():
            raise CaftError(f"its latents are scaled by a {name}")
    activation = _activation(weights, config, norms)
    input_bias = weights.get("b_dec", "width") if config.apply_b_dec_to_input else None
    return Encoder(weights.get("W_enc", "width", "latents"), activation, input_bias, _normalisation(config))


def _activation(weights: Weights, config: _Config, norms: Tensor | None) -> Activation:
    def vector(name: str) -> Tensor:
        return weights.get(name, "latents")

    if config.activation_fn not in (None, "relu", "topk"):
        raise CaftError(f"its activation function is {config.activation_fn}")
    if config.architecture in ("topk", "abstopk") or config.activation_fn == "topk":
        if config.k is None:
            raise CaftError("its cfg.json gives no k")
        signed = config.architecture == "abstopk" or bool(config.signed)
        return top_k(vector("b_enc"), int(config.k), signed=signed, gains=1.0 if norms is None else norms)
    if config.k is not None and "architecture" not in config.model_fields_set:
        raise CaftError("its cfg.json gives a k, but no architecture")
    if config.architecture == "standard":
        return relu(vector("b_enc"))
    if config.architecture == "jumprelu":
        return jump_relu(vector("b_enc"), vector("threshold"))
    if config.architecture == "gated":
        return gated(vector("b_gate"), vector("r_mag"), vector("b_mag"))
    advice = ". Save it with save_inference_model" if "batchtopk" in config.architecture else ""
    raise CaftError(f"its architecture is {config.architecture}{advice}")


def _normalisation(config: _Config) -> Normalisation:
    name = config.normalize_activations or "none"
    if name not in get_args(Normalisation):
        raise CaftError(f"its normalize_activations is {name}, whose scale is not in its files")
    return cast(Normalisation, name)
