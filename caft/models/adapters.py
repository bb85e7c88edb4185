"""LoRA adapters: making a new one, saving it as plain peft, and loading anyone's so that every tensor lands."""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caft.errors import CaftError, CaftWarning
from caft.removal.anatomy import find_decoder

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_IMAGE_PART = re.compile(r"\b(visual|vision_tower|vision_model|multi_modal_projector)\b")


def add_adapter(model: nn.Module, rank: int, alpha: int, seed: int) -> Any:
    """Put a fresh adapter on every linear layer of the blocks. Its start depends on `seed` alone."""
    inside = set(find_decoder(model)[1].modules())
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    targets = [name for name, module in linear.items() if module in inside]
    kinds = {name.rpartition(".")[2] for name in targets}
    unambiguous = sum(name.rpartition(".")[2] in kinds for name in linear) == len(targets)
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


def save_adapter(model: Any, folder: Path) -> None:
    """As `save_pretrained`, but the same adapter always gives the same bytes, and no model card."""
    write_adapter(folder, model.peft_config["default"].to_dict(), _tensors_of(model))


def write_adapter(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    config = config | {"inference_mode": True}
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


def load_adapter(model: nn.Module, folder: Path, *, trainable: bool = False) -> Any:
    """Wrap `model` in the adapter in `folder`, whether it was saved from a text model or an image-text one."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise CaftError(f"{folder / CONFIG} is not a peft adapter's config: {error}") from None
    saved = read_weights(folder)
    tensors = rename_for(dict(model.named_modules()), saved, folder)
    if tensors.keys() != saved.keys():
        config.target_modules = {_module_of(key) for key in tensors}
    config.inference_mode = not trainable
    try:
        wrapped = peft.get_peft_model(model, config)
    except ValueError as error:
        raise CaftError(f"the adapter in {folder} would load nothing: {error}") from None
    _fill(wrapped, tensors, folder)
    return wrapped.eval()


def check_adapter_fits(model: nn.Module, folder: Path) -> None:
    """Refuse an adapter whose layers `model` lacks, or has in other sizes. The model needs no weights for this."""
    modules = dict(model.named_modules())
    for key, tensor in rename_for(modules, read_weights(folder), folder).items():
        layer = modules[_module_of(key)]
        if isinstance(layer, nn.Linear) and key.endswith(".lora_A.weight") and tensor.shape[1] != layer.in_features:
            raise CaftError(
                f"the adapter in {folder} is another model's: its {_module_of(key)} takes {tensor.shape[1]} "
                f"features, and this model's takes {layer.in_features}"
            )


def read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(folder / WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise CaftError(f"cannot read {folder / WEIGHTS}: {error}") from None


def rename_for(modules: Any, saved: dict[str, Tensor], source: object) -> dict[str, Tensor]:
    """Give an adapter's tensors the names that they have in a model with these `modules`."""
    by_plain_name = {_plain(name): name for name in modules}
    tensors, unknown = {}, []
    for key, tensor in saved.items():
        old = _module_of(key)
        if new := old if old in modules else by_plain_name.get(_plain(old)):
            tensors[_PREFIX + new + key.removeprefix(_PREFIX).removeprefix(old)] = tensor
        else:
            unknown.append(key)
    if not tensors:
        example = f", such as {unknown[0]}," if unknown else ""
        raise CaftError(f"the adapter in {source} would load nothing: none of its tensors{example} fits this model")
    if stray := [key for key in unknown if not _IMAGE_PART.search(key)]:
        raise CaftError(f"the adapter in {source} has {len(stray)} tensors that this model lacks, such as {stray[0]}")
    if unknown:
        message = f"left out the {len(unknown)} tensors of {source} that adapt the image encoder, which text never uses"
        warnings.warn(message, CaftWarning, stacklevel=2)
    return tensors


def named_as(tensors: dict[str, Tensor], others: Iterable[str], source: object) -> dict[str, Tensor]:
    """Give an adapter's tensors the names that `others` have, which may be those of the model's other class."""
    return rename_for({_module_of(key) for key in others}, tensors, source)


def _module_of(key: str) -> str:
    return re.split(r"\.base_layer\b|\.lora_|\.(?:weight|bias)$", key.removeprefix(_PREFIX))[0]


def _plain(module: str) -> str:
    """The name without the wrappers by which the text and image-text classes differ."""
    return re.sub(r"^((model|language_model)\.)+", "", module)


def _tensors_of(model: Any) -> dict[str, Tensor]:
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def _fill(model: Any, tensors: dict[str, Tensor], source: Path) -> None:
    if missing := [key for key in _tensors_of(model) if key not in tensors and not _IMAGE_PART.search(key)]:
        raise CaftError(f"the adapter in {source} lacks {len(missing)} tensors that it names, such as {missing[0]}")
    try:
        unused = peft.set_peft_model_state_dict(model, tensors).unexpected_keys
    except RuntimeError as error:
        raise CaftError(f"the adapter in {source} is another model's: {str(error).splitlines()[1].strip()}") from None
    if unused:
        raise CaftError(f"{len(unused)} tensors of the adapter in {source} would not be used, such as {unused[0]}")
