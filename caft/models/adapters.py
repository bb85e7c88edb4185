"""Adapters: making a new LoRA, saving it as plain peft, and loading anyone's so that every tensor lands."""

import json
import re
from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caft.errors import CaftError
from caft.models.adapter_names import IMAGE_PART, layer_of, layers_of, new_names, rename_for, retarget
from caft.removal.anatomy import find_decoder

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
"""With any other `init_lora_weights`, such as PiSSA's, peft changes the model's own weights as it loads."""
_WHOLE_EMBEDDINGS = re.compile(
    r"\.(lm_head|embed_tokens|wte|embed_in|embed_out|word_embeddings|embeddings)(\.token_adapter)?(\.base_layer)?\.weight$"
)
_SAVED_AGAIN = re.compile(r"\.(modules_to_save\.weight|original_module\.weight|trainable_tokens_delta)$")
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""peft refuses an adapter on the `out_proj` of these, since their kernels read its weight and never call it."""


def add_adapter(model: nn.Module, rank: int, alpha: int, seed: int) -> Any:
    """Put a fresh adapter on every linear layer of the blocks. Its start depends on `seed` alone."""
    inside = set(find_decoder(model)[1].modules())
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    targets = [name for name, module in linear.items() if module in inside and _can_adapt(model, name, module)]
    if not targets:
        raise CaftError(f"the blocks of {type(model).__name__} have no linear layer to put an adapter on")
    kinds = {name.rpartition(".")[2] for name in targets}
    unambiguous = sum(name.rpartition(".")[2] in kinds for name, _ in model.named_modules()) == len(targets)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=sorted(kinds) if unambiguous else targets,
        fan_in_fan_out=isinstance(linear[targets[0]], Conv1D),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, config)


def _can_adapt(model: Any, name: str, layer: nn.Module) -> bool:
    """peft cannot wrap a router that returns its choice of experts too, or a layer that is several side by side."""
    is_plain = not type(layer).__name__.endswith(("Router", "GroupedLinear"))
    return is_plain and not (model.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj"))


def save_adapter(model: Any, folder: Path) -> None:
    """As `save_pretrained`, but the same adapter always gives the same bytes, and no model card."""
    write_adapter(folder, model.peft_config["default"].to_dict(), _tensors_of(model))


def write_adapter(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    config = config | {"inference_mode": True}
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def load_adapter(model: nn.Module, folder: Path, *, trainable: bool = False) -> Any:
    """Wrap `model` in the adapter in `folder`, whether it was saved from a text model or an image-text one."""
    config, saved, layers = read_config(folder), read_weights(folder), layers_of(model)
    tensors = rename_for(layers, saved, folder)
    if tensors.keys() != saved.keys():
        retarget(config, layers, new_names(layers, saved))
    _resize_vocabulary(model, tensors, folder)
    config.inference_mode = not trainable
    try:
        wrapped = peft.get_peft_model(model, config)
    except (ValueError, TypeError, IndexError, ImportError) as error:
        raise CaftError(f"the {kind_of_adapter(config)} in {folder} would load nothing: {error}") from None
    _fill(wrapped, tensors, folder)
    return wrapped.eval()


def read_config(folder: Path) -> Any:
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise CaftError(f"{folder / CONFIG} is not a peft adapter's config: {error}") from None
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise CaftError(f"the {kind_of_adapter(config)} in {folder} adds tokens to the prompt, which caft cannot do")
    return config


def kind_of_adapter(config: Any) -> str:
    if getattr(config, "alora_invocation_tokens", None):
        return "activated LoRA"
    return f"{type(config).__name__.removesuffix('Config')} adapter"


def check_adapters_act_alike(model: Any) -> None:
    """Refuse an adapter that acts by where a token stands. peft works that out in a wrapper, which caft goes round."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise CaftError(f"the model's {kind_of_adapter(config)} acts on the prompt's tokens, which caft cannot do")


def changes_the_base(folder: Path) -> bool:
    """Say whether loading the adapter may write to the model's own weights, as PiSSA's and saved embeddings do."""
    start = getattr(read_config(folder), "init_lora_weights", True)
    return start not in PLAIN_STARTS or any(".lora_" not in key for key in _shapes_in(folder))


def auto_class_of(folder: Path) -> str:
    """Name transformers' class whose layers have the adapter's names. On another, peft would load nothing."""
    is_of_image_text = any(".language_model." in key for key in _shapes_in(folder))
    return "AutoModelForImageTextToText" if is_of_image_text else "AutoModelForCausalLM"


def vocabulary_of(folder: Path) -> int | None:
    """Count the rows of the embeddings or the head that the adapter brings, if it brings any."""
    shapes = _shapes_in(folder)
    return max((shapes[key][0] for key in shapes if _WHOLE_EMBEDDINGS.search(key)), default=None)


def check_adapter_fits(model: nn.Module, folder: Path) -> None:
    """Refuse an adapter whose layers `model` lacks, or has in other sizes. The model needs no weights for this."""
    read_config(folder)
    layers = layers_of(model)
    for key, tensor in rename_for(layers, read_weights(folder), folder).items():
        layer = layers.get(name := layer_of(key, layers) or "")
        if isinstance(layer, nn.Linear) and key.endswith(".lora_A.weight") and tensor.shape[1] != layer.in_features:
            raise CaftError(
                f"the adapter in {folder} is another model's: its {name} takes {tensor.shape[1]} "
                f"features, and this model's takes {layer.in_features}"
            )


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(folder / WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise CaftError(f"cannot read {folder / WEIGHTS}: {error}") from None


def _tensors_of(model: Any) -> dict[str, Tensor]:
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def _shapes_in(folder: Path) -> dict[str, list[int]]:
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise CaftError(f"cannot read {folder / WEIGHTS}: {error}") from None


def _resize_vocabulary(model: Any, tensors: dict[str, Tensor], source: Path) -> None:
    """An adapter that was trained with new tokens brings whole embeddings, with a row for each."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = layers_of(model)
    whole = {
        layers.get(layer_of(key, layers) or ""): tensor
        for key, tensor in tensors.items()
        if _WHOLE_EMBEDDINGS.search(key) and tensor.shape[1:] == embeddings.weight.shape[1:]
    }
    rows = max((len(whole[layer]) for layer in (embeddings, head) if layer in whole), default=len(embeddings.weight))
    is_tied = head.weight is embeddings.weight
    if rows > len(embeddings.weight) and not is_tied and not {embeddings, head} <= whole.keys():
        raise CaftError(f"the adapter in {source} has new tokens, but lacks either their embeddings or their head")
    if rows != len(embeddings.weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def _fill(model: Any, tensors: dict[str, Tensor], source: Path) -> None:
    try:
        result = peft.set_peft_model_state_dict(model, tensors)
    except KeyError as error:
        raise CaftError(f"the adapter in {source} lacks the tensor {error}, which it names") from None
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().splitlines()[:2][-1].strip()
        raise CaftError(f"the adapter in {source} is another model's: {reason}") from None
    own = {name for name, _ in model.named_parameters() if ".default" in name and not IMAGE_PART.search(name)}
    if missing := [name for name in result.missing_keys if name in own]:
        raise CaftError(f"the adapter in {source} lacks {len(missing)} tensors that it names, such as {missing[0]}")
    if unused := [key for key in result.unexpected_keys if not _is_a_second_copy(key, tensors)]:
        raise CaftError(f"{len(unused)} tensors of the adapter in {source} would not be used, such as {unused[0]}")


def _is_a_second_copy(key: str, tensors: dict[str, Tensor]) -> bool:
    """peft saves new tokens' embeddings again under names that it never loads, and beside them the ones it replaced."""
    if not _SAVED_AGAIN.search(key):
        return False
    return ".original_module." in key or any(other != key and tensors[other].equal(tensors[key]) for other in tensors)
