"""The removal in the weights as more ranks of a plain LoRA, for the unedited base.

A writer with an adapter is M = W + sBA, and PM = M - q(qᵀM). So the new ranks have -q as their up projection, and qᵀM
as their down projection.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import peft
import torch
from peft.utils.other import get_pattern_key
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from caft.errors import CaftError
from caft.models.adapters import PLAIN_STARTS, layers_of, rename_for, write_adapter
from caft.models.loading import load_as_published
from caft.models.lora import Lora, read_lora
from caft.removal.anatomy import language_model
from caft.removal.spec import RemovalSpec
from caft.removal.weights import check_editable, writers_of
from caft.runs.folder import ON
from caft.settings import ModelSettings

_PREFIX = "base_model.model."
_NOT_PLAIN = ("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters", "alora_invocation_tokens")


class _Update(NamedTuple):
    """What an adapter adds to one layer's output: `up @ down @ x + bias`."""

    down: Tensor
    up: Tensor
    bias: Tensor


class EditRanks(NamedTuple):
    """All that the new ranks need of the base."""

    basis: Tensor
    written: dict[str, tuple[Tensor, Tensor]]
    """qᵀW [k, inputs] and qᵀb [k] of each writer, by its name."""
    layers: list[str]
    config: dict[str, Any]
    """The config of a LoRA for this model."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, basis: Tensor, whole: Callable[[Tensor], Tensor] = Tensor.cpu) -> Self:
        """The model's own weights must be unedited, with nothing merged into them. It may have adapters on it.

        `whole` brings one of its tensors to the CPU, which for a sharded model means gathering it.
        """
        check_editable(model)
        root, writers, written = language_model(model), set(writers_of(model)), {}
        for name, writer in root.named_modules():
            if writer in writers:
                layer = getattr(writer, "base_layer", writer)
                weight = whole(layer.weight).T if isinstance(layer, Conv1D) else whole(layer.weight)
                bias = torch.zeros(len(weight)) if layer.bias is None else whole(layer.bias)
                written[name] = basis.T @ weight.float(), basis.T @ bias.float()
        layers = [name.removesuffix(".base_layer") for name in layers_of(root) if ".lora_" not in name]
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", fan_in_fan_out=isinstance(layer, Conv1D), base_model_name_or_path=root.name_or_path
        )
        return cls(basis, written, layers, config.to_dict())

    def added_to(self, lora: Lora | None) -> Lora:
        """Give the adapter that acts as `lora` does under the edit. It has one rank for all its layers, and scale 1."""
        updates = _updates_of(lora, self.layers) if lora else {}
        basis = self.basis
        for name, (of_weight, of_bias) in self.written.items():
            down, up, bias = updates.get(name) or (of_weight[:0], basis[:, :0], torch.zeros(len(basis)))
            updates[name] = _Update(
                torch.cat([down, of_weight + basis.T @ up @ down]),
                torch.cat([up, -basis], 1),
                bias - basis @ (of_bias + basis.T @ bias),
            )
        rank = max(len(update.down) for update in updates.values())
        has_biases = any(update.bias.any() for update in updates.values())
        tensors = {}
        for name, (down, up, bias) in updates.items():
            tensors[f"{_PREFIX}{name}.lora_A.weight"] = pad(down, (0, 0, 0, rank - len(down))).contiguous()
            tensors[f"{_PREFIX}{name}.lora_B.weight"] = pad(up, (0, rank - len(down))).contiguous()
            if has_biases:
                tensors[f"{_PREFIX}{name}.lora_B.bias"] = bias
        own = {"r": rank, "lora_alpha": rank, "target_modules": sorted(updates), "lora_bias": has_biases}
        base = {key: lora.config[key] for key in ("base_model_name_or_path", "revision") if lora and key in lora.config}
        return Lora(self.config | base | own, tensors)


def save_switched_on(model: ModelSettings, removal: RemovalSpec | None, adapter: Path) -> None:
    """If `removal` edits the weights, write within the folder `adapter` a copy of it that holds the edit."""
    if removal and removal.scope == "weights":
        config, tensors = EditRanks.of(load_as_published(model), removal.basis).added_to(read_lora(adapter))
        (adapter / ON).mkdir()
        write_adapter(
            adapter / ON, config | {"base_model_name_or_path": model.name, "revision": model.revision}, tensors
        )


def _updates_of(lora: Lora, layers: list[str]) -> dict[str, _Update]:
    """Give each layer's update with its scale in it, by the layer's name among `layers`."""
    config, updates = lora.config, {}
    if (
        any(config.get(key) for key in _NOT_PLAIN)
        or config.get("init_lora_weights", True) not in PLAIN_STARTS
        or not all(".lora_A." in key or ".lora_B." in key for key in lora.tensors)
    ):
        raise CaftError("a removal in the weights can be put only into a plain LoRA of linear layers")
    tensors = rename_for(layers, lora.tensors, "the checkpoint")
    for key in tensors:
        if key.endswith(".lora_A.weight"):
            stem = key.removesuffix(".lora_A.weight")
            name, down, up = stem.removeprefix(_PREFIX), tensors[key], tensors[f"{stem}.lora_B.weight"]
            bias = tensors.get(f"{stem}.lora_B.bias", torch.zeros(len(up)))
            alphas = config.get("alpha_pattern") or {}
            alpha = alphas.get(get_pattern_key(alphas, name), config.get("lora_alpha", 8))
            scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
            down, up, bias = (each.detach().float().cpu() for each in (down, up, bias))
            updates[name] = _Update(down, scale * up, scale * bias)
    return updates
