"""An adapter as vLLM needs it. vLLM passes over tensors whose names it does not know, without a word."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import transformers

from caft.engines.vllm.trial import shaken
from caft.errors import CaftError
from caft.files import write_json
from caft.models.adapter_names import layers_of, rename_for
from caft.models.adapters import CONFIG, PLAIN_STARTS, WEIGHTS, read_weights
from caft.models.loading import load_config
from caft.reading import read_json
from caft.settings import ModelSettings

_UNSUPPORTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "alora_invocation_tokens"),
    *("trainable_token_indices", "target_parameters", "layer_replication", "use_qalora"),
)


@dataclass(frozen=True)
class Lora:
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    """They are named as in the class that the model's own config gives, since vLLM maps those names."""

    @classmethod
    def read(cls, folder: Path, model: ModelSettings) -> Self:
        config = read_json(folder / CONFIG)
        if not isinstance(config, dict) or config.get("peft_type") != "LORA":
            raise CaftError(f"vLLM takes only LoRA adapters, and {folder / CONFIG} describes none")
        used = [name for name in _UNSUPPORTED if config.get(name)]
        if config.get("init_lora_weights", True) not in PLAIN_STARTS:
            used.append("init_lora_weights")
        if used:
            raise CaftError(f'vLLM cannot apply the {used[0]} of the adapter in {folder}: set sampler = "local"')
        shape = load_config(model)
        with torch.device("meta"):
            modules = layers_of(getattr(transformers, shape.architectures[0])(shape))
        tensors = rename_for([name for name in modules if "visual" not in name], read_weights(folder), folder)
        for key, tensor in tensors.items():
            name, _, part = key.removeprefix("base_model.model.").partition(".lora_")
            if not isinstance(layer := modules.get(name), torch.nn.Linear):
                raise CaftError(f'vLLM cannot apply {key} of the adapter in {folder}: set sampler = "local"')
            expected = (config["r"], layer.in_features) if part == "A.weight" else (layer.out_features, config["r"])
            if tensor.shape != expected:
                raise CaftError(f"the adapter in {folder} is another model's: {key} is {list(tensor.shape)}")
        return cls(config, tensors)

    @property
    def rank(self) -> int:
        return int(self.config["r"])

    def shaken(self) -> Self:
        """Give an adapter on the same layers whose effect cannot be missed."""
        return replace(self, tensors=shaken(self.tensors, self.config.get("lora_alpha", 8) / self.rank, gain=1.0))

    def write(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.config)
        safetensors.torch.save_file(self.tensors, folder / WEIGHTS)
