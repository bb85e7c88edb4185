"""The names of an adapter's tensors, which differ between the text class of a model and its image-text class."""

import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from caft.errors import CaftError, CaftWarning

IMAGE_PART = re.compile(r"\b(visual|vision_tower|vision_model|multi_modal_projector)\b")
_PREFIX = "base_model.model."
_OF_A_MIXTURE = re.compile(r"\.(experts\.\d+|block_sparse_moe)\.")


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Give the modules that an adapter can act on, which are those with weights of their own."""
    return {name: module for name, module in model.named_modules() if any(True for _ in module.parameters(False))}


def layer_of(key: str, layers: Collection[str]) -> str | None:
    """Name the one of `layers` that a tensor belongs to."""
    name = key.removeprefix(_PREFIX)
    while name and name not in layers:
        name = name.rpartition(".")[0]
    return name or None


def rename_for(layers: Iterable[str], saved: dict[str, Tensor], source: object) -> dict[str, Tensor]:
    """Give an adapter's tensors the names that they have in a model with these `layers`."""
    names = new_names(layers, saved)
    unknown = [key for key in saved if key not in names]
    if not names:
        example = f", such as {unknown[0]}," if unknown else ""
        raise CaftError(f"the adapter in {source} would load nothing: none of its tensors{example} fits this model")
    if stray := [key for key in unknown if not IMAGE_PART.search(key)]:
        raise CaftError(f"the adapter in {source} has {len(stray)} tensors that this model lacks, such as {stray[0]}")
    if unknown:
        message = f"left out the {len(unknown)} tensors of {source} that adapt the image encoder, which text never uses"
        warnings.warn(message, CaftWarning, stacklevel=2)
    return {new: saved[old] for old, new in names.items()}


def new_names(layers: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    """Map each key that has a place in the model to its name there.

    peft itself places a tensor that several layers share, and those of single experts, which it fuses.
    """
    own = set(layers)
    by_plain_name = {_plain(name): name for name in sorted(own)}
    names = {}
    for key in keys:
        plain = _plain(key.removeprefix(_PREFIX))
        if layer_of(key, own):
            names[key] = _PREFIX + key.removeprefix(_PREFIX)
        elif layer := layer_of(plain, by_plain_name):
            names[key] = _PREFIX + by_plain_name[layer] + plain.removeprefix(layer)
        elif _OF_A_MIXTURE.search(key) or (key.startswith("base_model.") and not key.startswith(_PREFIX)):
            names[key] = key
    return names


def named_as(tensors: dict[str, Tensor], others: Iterable[str], source: object) -> dict[str, Tensor]:
    """Give a LoRA's tensors the names that `others` have, which may be those of the model's other class."""
    return rename_for({key.removeprefix(_PREFIX).partition(".lora_")[0] for key in others}, tensors, source)


def retarget(config: Any, layers: dict[str, nn.Module], names: dict[str, str]) -> None:
    """Make every name in an adapter's `config` follow its tensors, whose keys have these new `names`."""
    mark = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
    old_names = {}
    for old, new in names.items():
        layer = layer_of(new, layers)
        if layer and mark in (rest := new.removeprefix(_PREFIX + layer)):
            old_names[layer] = old.removeprefix(_PREFIX).removesuffix(rest)
    # Fused experts have no `weight`. They are adapted as parameters, and not as modules.
    config.target_modules = {layer for layer in old_names if hasattr(layers[layer], "weight")}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None

    for key in ("rank_pattern", "alpha_pattern"):
        if pattern := getattr(config, key, None):
            matches = {new: get_pattern_key(pattern, old) for new, old in old_names.items()}
            of_modules = {f"^{re.escape(new)}": pattern[match] for new, match in matches.items() if match in pattern}
            of_parameters = {_plain(name): value for name, value in pattern.items() if name not in matches.values()}
            setattr(config, key, of_modules | of_parameters)
    # These are matched by their ends, which a plain name is in either class.
    for key in ("modules_to_save", "target_parameters", "feedforward_modules"):
        if (listed := getattr(config, key, None)) and not isinstance(listed, str):
            setattr(config, key, [_plain(name) for name in listed])
    if isinstance(tokens := getattr(config, "trainable_token_indices", None), dict):
        config.trainable_token_indices = {_plain(name): indices for name, indices in tokens.items()}


def _plain(module: str) -> str:
    """The name without the wrappers by which the text and image-text classes differ."""
    return re.sub(r"^((model|language_model)\.)+", "", module)
