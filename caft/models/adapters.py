"""Adapters: making a new LoRA, saving it as plain peft, loading anyone's so that every tensor lands, and merging it.

The names of an adapter's tensors differ between the text class of a model and its image-text class.
"""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import peft
import safetensors
import safetensors.torch
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.utils.other import get_pattern_key
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caft.errors import CaftError, CaftWarning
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
_TRIAL_TOKENS = 16
_TOLERANCE = 1e-3
IMAGE_PART = re.compile(r"\b(visual|vision_tower|vision_model|multi_modal_projector)\b")
_PREFIX = "base_model.model."
_OF_A_MIXTURE = re.compile(r"\.(experts\.\d+|block_sparse_moe)\.")


def add_adapter(
    model: nn.Module, rank: int, alpha: int, seed: int, blocks: Sequence[int] = (), *, holds_a_start: bool = False
) -> Any:
    """Put a fresh adapter on every linear layer of `blocks`, or of all blocks. Its start depends on `seed` alone.

    One that `holds_a_start`, by `freeze_below`, needs layers in the other blocks too. Those are never trained.
    """
    every = find_decoder(model)[1]
    check_blocks(blocks, len(every))
    covered = every if holds_a_start or not blocks else nn.ModuleList(every[block] for block in blocks)
    inside = set(covered.modules())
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
        return train_only(peft.get_peft_model(model, config), blocks)


def check_blocks(blocks: Sequence[int], depth: int) -> None:
    if max(blocks, default=0) >= depth:
        raise CaftError(f"training.lora_blocks: {max(blocks)} is out of range: the model has blocks 0 to {depth - 1}")


def train_only(model: Any, blocks: Sequence[int]) -> Any:
    """Freeze whatever an adapter has outside `blocks`, unless none are given."""
    every = find_decoder(model)[1]
    check_blocks(blocks, len(every))
    for index, block in enumerate(every):
        if blocks and index not in blocks:
            block.requires_grad_(False)
    if blocks and not any(weight.requires_grad for weight in every.parameters()):
        raise CaftError(f"training.lora_blocks: the adapter has no layer in the blocks {list(blocks)}")
    return model


def _can_adapt(model: Any, name: str, layer: nn.Module) -> bool:
    """peft cannot wrap a router that returns its choice of experts too, or a layer that is several side by side."""
    is_plain = not type(layer).__name__.endswith(("Router", "GroupedLinear"))
    return is_plain and not (model.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj"))


def save_adapter(model: Any, folder: Path) -> None:
    """As `save_pretrained`, but the same adapter always gives the same bytes, and no model card."""
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    write_adapter(folder, model.peft_config["default"].to_dict(), tensors)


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


def merge(adapted: Any, source: object) -> Any:
    """Give the plain model that acts as `adapted` does. In bfloat16 that cannot be told from rounding, and is not."""
    refusal = f"the {kind_of_adapter(adapted.peft_config['default'])} in {source} cannot be merged"
    expected = trial_logits(adapted)
    _untie_if_adapted(adapted)
    try:
        model = adapted.merge_and_unload(safe_merge=True)
    except (NotImplementedError, ValueError, TypeError, AttributeError) as error:
        raise CaftError(f"{refusal}: {error}") from None
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        # A config that still tied the two would have the head overwritten when the model is next loaded.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    if model.dtype == torch.float32:
        check_logits(model, expected, refusal)
    return model


@torch.no_grad()
def trial_logits(model: Any) -> Tensor:
    """The tokens are spread over the whole vocabulary, and include its last, which an adapter may have added."""
    embeddings = model.get_input_embeddings().weight
    tokens = torch.linspace(0, len(embeddings) - 1, _TRIAL_TOKENS, device=embeddings.device).round().long()
    return model(input_ids=tokens[None], use_cache=False).logits.float()


def check_logits(model: Any, expected: Tensor, refusal: str) -> None:
    gap = trial_logits(model) - expected
    if not gap.norm() <= _TOLERANCE * expected.norm():
        raise CaftError(f"{refusal}: the result's logits would be off by up to {gap.abs().max():.3g}")


def _untie_if_adapted(model: Any) -> None:
    """What is added to one of a tied embedding and head would otherwise be added to both."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embeddings, nn.Embedding) and isinstance(head, nn.Linear):
        return
    shared = set(embeddings.parameters())
    for layer in head.modules():
        if dict(layer.named_parameters(recurse=False)).get("weight") in shared:
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)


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
    """Name a LoRA's tensors as `others` are named, which may be those of other blocks, in the model's other class."""
    blocks = re.split(r"(?<=\.)\d+\.", adapted_layer(next(iter(others))))[0]
    plain = {_plain(adapted_layer(key)) for key in tensors}
    layers = {blocks + name.removeprefix(_plain(blocks)) for name in plain if name.startswith(_plain(blocks))}
    return rename_for(layers, tensors, source)


def adapted_layer(key: str) -> str:
    """Name the layer that a LoRA's tensor adapts."""
    return key.removeprefix(_PREFIX).partition(".lora_")[0]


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
