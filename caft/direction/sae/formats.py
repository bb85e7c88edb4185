"""The formats in which other tools save an SAE, and the block whose output each says that it reads."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, cast, get_args

from pydantic import AliasChoices, AliasPath, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from caft.direction.sae.autoencoder import (
    Activation,
    Encoder,
    Normalisation,
    Sae,
    Weights,
    gated,
    jump_relu,
    relu,
    top_k,
)
from caft.errors import CaftError
from caft.schema import Foreign

# Gemma Scope's first release has a repository for each site, and the second has a folder for each.
_GEMMA_SITE = re.compile(r"gemma-scope-\w+-\w+-(res|mlp|att|transcoders)\b|^(embedding)$")
_GEMMA_2_SITE = re.compile(r"^(resid_post|mlp_out|attn_out|transcoder|crosscoder|clt)(?:_all)?$")
_GEMMA_LAYER = re.compile(r"^layer_(\d+)")

_GEMMA_DOUBT = (
    "its path does not say whether it reads the residual stream, an MLP or attention. "
    "If it reads the residual stream, give `block` to confirm that"
)

# In dictionary_learning a submodule's name is free text, such as `resid_post_layer_12` or `mlp_out_layer_3`.
_OTHER_SITE = re.compile(r"mlp|attn|attention|embed|resid_mid", re.IGNORECASE)
# The library's own release names the site only in a folder, as in `mlp_out_layer1/10_32768/ae.pt`.
_SITE_FOLDER = re.compile(r"(?:mlp|attn|attention|resid)\w*layer_?\d+|embed", re.IGNORECASE)

_QWEN_REPOSITORY = re.compile(r"SAE-Res-.+-L0_(\d+)", re.IGNORECASE)

_IN_A_BLOCK = re.compile(r"(?:\w+\.)*(?:blocks|layers|h)[._](\d+)(?:\.(.+))?")
_OUTPUTS = (None, "output", "hook_resid_post", "hook_out")
_INPUTS = ("input", "hook_resid_pre", "hook_in")


class _Config(Foreign):
    @classmethod
    def beside(cls, weights: Weights, name: str) -> Self:
        """Read the file of this name beside the weights. If there is none, every field has its default."""
        file = weights.file.with_name(name)
        return cls.read(file) if file.exists() else cls()


def _found_at(*places: str) -> Any:
    """A field that versions keep in different places. A dot steps into an object."""
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*place.split(".")) for place in places)))


class _SaeLensConfig(_Config):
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


def _read_saelens(weights: Weights) -> Sae:
    """SAELens keeps sae_weights.safetensors beside cfg.json, whose keys moved in version 6."""
    config = _SaeLensConfig.beside(weights, "cfg.json")
    if "transcoder" in config.architecture:
        raise _not_an_autoencoder()
    if config.normalize_activations == "covariance_whitening":
        raise CaftError("its decoder is in whitened space (covariance_whitening): save it with the whitening folded in")
    block = _block_of(config.hook_name) if config.hook_name else None
    decoder = weights.decoder("W_dec", "latents", "width")
    norms = None
    if config.rescale_acts_by_decoder_norm:
        norms = decoder.norm(dim=1)
        decoder = decoder / norms[:, None].clamp(min=1e-8)
    return Sae("SAELens", block, decoder, partial(_saelens_encoder, weights, config, norms))


def _saelens_encoder(weights: Weights, config: _SaeLensConfig, norms: Tensor | None) -> Encoder:
    if not weights.file.with_name("cfg.json").exists():
        raise CaftError("there is no cfg.json beside it, to say how it encodes")
    if config.centres_stream:
        raise CaftError("it reads a stream that TransformerLens has centred (center_writing_weights)")
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in weights and (weights.vector(name) != 1).any():
            raise CaftError(f"its latents are scaled by a {name}")
    activation = _saelens_activation(weights, config, norms)
    input_bias = weights.get("b_dec", "width") if config.apply_b_dec_to_input else 0.0
    return Encoder(weights.get("W_enc", "width", "latents"), activation, input_bias, _normalisation(config))


def _saelens_activation(weights: Weights, config: _SaeLensConfig, norms: Tensor | None) -> Activation:
    if config.activation_fn not in (None, "relu", "topk"):
        raise CaftError(f"its activation function is {config.activation_fn}")
    if config.architecture in ("topk", "abstopk") or config.activation_fn == "topk":
        if config.k is None:
            raise CaftError("its cfg.json gives no k")
        signed = config.architecture == "abstopk" or bool(config.signed)
        return top_k(weights.vector("b_enc"), int(config.k), signed=signed, gains=1.0 if norms is None else norms)
    if config.k is not None and "architecture" not in config.model_fields_set:
        raise CaftError("its cfg.json gives a k, but no architecture")
    if config.architecture == "standard":
        return relu(weights.vector("b_enc"))
    if config.architecture == "jumprelu":
        return jump_relu(weights.vector("b_enc"), weights.vector("threshold"))
    if config.architecture == "gated":
        return gated(weights.vector("b_gate"), weights.vector("r_mag"), weights.vector("b_mag"))
    advice = ". Save it with save_inference_model" if "batchtopk" in config.architecture else ""
    raise CaftError(f"its architecture is {config.architecture}{advice}")


def _normalisation(config: _SaeLensConfig) -> Normalisation:
    name = config.normalize_activations or "none"
    if name not in get_args(Normalisation):
        raise CaftError(f"its normalize_activations is {name}, whose scale is not in its files")
    return cast(Normalisation, name)


class _SparsifyConfig(_Config):
    k: PositiveInt | None = None
    activation: str = "topk"
    signed: bool = False
    transcode: bool = False
    skip_connection: bool = False


def _read_sparsify(weights: Weights) -> Sae:
    """EleutherAI's sparsify keeps sae.safetensors beside cfg.json, in a folder named for the module that it reads."""
    config = _SparsifyConfig.beside(weights, "cfg.json")
    if config.transcode or config.skip_connection:
        raise _not_an_autoencoder()
    folder = weights.file.parent
    if folder.name.startswith("seed"):  # A run with several seeds gives each a folder within the module's.
        folder = folder.parent
    is_site = _IN_A_BLOCK.fullmatch(folder.name) or folder.name.endswith(("embed_tokens", "embed_in", "wte"))
    block = _block_of(folder.name) if is_site else None

    def encoder() -> Encoder:
        if config.activation != "topk":
            raise CaftError(f"its activation function is {config.activation}")
        if config.k is None:
            raise CaftError("no cfg.json beside it gives its k")
        activation = top_k(weights.vector("encoder.bias"), config.k, signed=config.signed)
        return Encoder(weights.get("encoder.weight", "latents", "width").T, activation, weights.get("b_dec", "width"))

    return Sae("sparsify", block, weights.decoder("W_dec", "latents", "width"), encoder)


class _GemmaConfig(_Config):
    architecture: str = "jump_relu"
    hf_hook_point_in: str | None = None
    hf_hook_point_out: str | None = None


def _read_gemma_scope(weights: Weights) -> Sae:
    """Gemma Scope's first release has params.npz alone."""
    folders = [folder.name for folder in weights.file.parents]
    block, doubt = _block_by_path(_nearest(_GEMMA_SITE, folders), _nearest(_GEMMA_LAYER, folders[:3]))
    decoder = weights.decoder("W_dec", "latents", "width")
    return Sae("Gemma Scope", block, decoder, partial(_jump_relu_encoder, weights, "W_enc"), doubt)


def _read_gemma_scope_2(weights: Weights) -> Sae:
    """Gemma Scope's second release keeps params.safetensors beside config.json."""
    config = _GemmaConfig.beside(weights, "config.json")
    if config.hf_hook_point_out not in (None, config.hf_hook_point_in):
        raise _not_an_autoencoder()
    block: int | None
    if config.hf_hook_point_in:
        block, doubt = _block_of(config.hf_hook_point_in), None
    else:
        folders = [folder.name for folder in weights.file.parents]
        block, doubt = _block_by_path(_nearest(_GEMMA_2_SITE, folders[:2]), _nearest(_GEMMA_LAYER, folders[:1]))
    decoder = weights.decoder("w_dec", "latents", "width")
    encoder = partial(_jump_relu_encoder, weights, "w_enc", config.architecture)
    return Sae("Gemma Scope 2", block, decoder, encoder, doubt)


def _nearest(pattern: re.Pattern[str], folders: Sequence[str]) -> str | None:
    for folder in folders:
        if found := pattern.search(folder):
            return found[found.lastindex or 0]
    return None


def _block_by_path(site: str | None, layer: str | None) -> tuple[int | None, str | None]:
    """The block, and any doubt about it. Only the path tells an MLP's SAE, whose files and shapes are the same."""
    if site not in (None, "res", "resid_post"):
        raise _not_a_block_output(f"the site that its path calls {site!r}")
    return (None if layer is None else int(layer)), (None if site else _GEMMA_DOUBT)


def _jump_relu_encoder(weights: Weights, name: str, architecture: str = "jump_relu") -> Encoder:
    if architecture != "jump_relu":
        raise CaftError(f"its architecture is {architecture}")
    activation = jump_relu(weights.vector("b_enc"), weights.vector("threshold"))
    return Encoder(weights.get(name, "width", "latents"), activation)


class _Trainer(Foreign):
    dict_class: str | None = None
    layer: NonNegativeInt | None = None
    submodule_name: str | None = None
    k: PositiveInt | None = None


class _Buffer(Foreign):
    io: str = "out"


class _DictionaryConfig(_Config):
    trainer: _Trainer = _Trainer()
    buffer: _Buffer = _Buffer()


def _read_dictionary_learning(weights: Weights) -> Sae:
    """dictionary_learning, which trained the CAFT paper's SAEs, keeps ae.pt beside config.json."""
    config = _DictionaryConfig.beside(weights, "config.json")
    block = _dictionary_block(config, weights.file)
    # Most of its classes hold linear layers. The JumpReLU and Matryoshka ones hold matrices, the other way round.
    if "W_dec" in weights:
        decoder = weights.decoder("W_dec", "latents", "width")
    else:
        decoder = weights.decoder("decoder.weight", "width", "latents")
    return Sae("dictionary_learning", block, decoder, partial(_dictionary_encoder, weights, config.trainer))


def _dictionary_block(config: _DictionaryConfig, file: Path) -> int | None:
    folders = (folder.name for folder in file.parents[:2] if _SITE_FOLDER.fullmatch(folder.name))
    layer, site = config.trainer.layer, config.trainer.submodule_name or next(folders, "")
    if config.buffer.io not in ("in", "out"):
        raise _not_an_autoencoder()
    if _OTHER_SITE.search(site):
        raise _not_a_block_output(site)
    reads_input = config.buffer.io == "in" or "resid_pre" in site
    return _block_before(layer) if layer is not None and reads_input else layer


def _dictionary_encoder(weights: Weights, trainer: _Trainer) -> Encoder:
    def linear() -> Tensor:
        return weights.get("encoder.weight", "latents", "width").T

    match trainer.dict_class:
        case "AutoEncoder":
            return Encoder(linear(), relu(weights.vector("encoder.bias")), weights.get("bias", "width"))
        case "AutoEncoderNew":
            return Encoder(linear(), relu(weights.vector("encoder.bias")))
        case "GatedAutoEncoder":
            activation = gated(weights.vector("gate_bias"), weights.vector("r_mag"), weights.vector("mag_bias"))
            return Encoder(linear(), activation, weights.get("decoder_bias", "width"))
        case "AutoEncoderTopK":
            if trainer.k is None:
                raise CaftError("its config.json gives no k")
            return Encoder(linear(), top_k(weights.vector("encoder.bias"), trainer.k), weights.get("b_dec", "width"))
        case "BatchTopKSAE":
            activation = jump_relu(weights.vector("encoder.bias"), _batch_threshold(weights))
            return Encoder(linear(), activation, weights.get("b_dec", "width"))
        case "MatryoshkaBatchTopKSAE":
            activation = jump_relu(weights.vector("b_enc"), _batch_threshold(weights))
            return Encoder(weights.get("W_enc", "width", "latents"), activation, weights.get("b_dec", "width"))
        case "JumpReluAutoEncoder":
            return _jump_relu_encoder(weights, "W_enc")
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


class _QwenConfig(_Config):
    k: PositiveInt | None = None


def _read_qwen_scope(weights: Weights) -> Sae:
    """Qwen-Scope has a file layerN.sae.pt for each block, beside a config.json that gives the k of its TopK."""
    found = re.fullmatch(r"layer(\d+)\.sae\.pt", weights.file.name)
    block = int(found[1]) if found else None
    return Sae("Qwen-Scope", block, weights.decoder("W_dec", "width", "latents"), partial(_qwen_encoder, weights))


def _qwen_encoder(weights: Weights) -> Encoder:
    """One file may have been downloaded without the config. The repository's name ends with k too."""
    folders = [folder.name for folder in weights.file.parents]
    k = _QwenConfig.beside(weights, "config.json").k or _nearest(_QWEN_REPOSITORY, folders)
    if k is None:
        raise CaftError("nothing gives its k: put its repository's config.json beside it")
    return Encoder(weights.get("W_enc", "latents", "width").T, top_k(weights.vector("b_enc"), int(k)))


def _block_of(site: str) -> int:
    """`site` is a hook of TransformerLens, as `blocks.3.hook_resid_pre` is, or a module, as `model.layers.3` is."""
    found = _IN_A_BLOCK.fullmatch(site)
    if found and found[2] in _OUTPUTS:
        return int(found[1])
    if found and found[2] in _INPUTS:
        return _block_before(int(found[1]))
    raise _not_a_block_output(site)


def _block_before(block: int) -> int:
    """The block whose output is the input of `block`."""
    if block == 0:
        raise _not_a_block_output("the input of block 0")
    return block - 1


def _not_a_block_output(site: str) -> CaftError:
    return CaftError(f"it reads {site}, and caft needs an SAE of the residual stream at a block's output")


def _not_an_autoencoder() -> CaftError:
    return CaftError("it is a transcoder or a crosscoder, and caft needs an SAE of the residual stream at one block")


READERS: dict[str, Callable[[Weights], Sae]] = {
    "sae_weights.safetensors": _read_saelens,
    "sae.safetensors": _read_sparsify,
    "params.npz": _read_gemma_scope,
    "params.safetensors": _read_gemma_scope_2,
    "ae.pt": _read_dictionary_learning,
    "layer*.sae.pt": _read_qwen_scope,
}
"""The name of an SAE's weights file tells its format."""
