"""An adapter as vLLM needs it, and the trial that vLLM applies one.

vLLM passes over tensors whose names it does not know, without a word.
A trained adapter may do too little to tell from rounding, so the trial takes a strong random one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import transformers

from caft.errors import CaftError, RunError
from caft.models.adapters import CONFIG, PLAIN_STARTS, layers_of, read_weights, rename_for
from caft.models.edit_ranks import EditRanks
from caft.models.loading import load_as_published, load_config
from caft.models.lora import Lora
from caft.models.tokens import Tokens, trial_tokens
from caft.reading import read_json
from caft.removal.spec import RemovalSpec
from caft.settings import ModelSettings, SamplingSettings
from caft.training.engine import Request, Sample, Sampler

_UNSUPPORTED = (
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "alora_invocation_tokens"),
    *("trainable_token_indices", "target_parameters", "layer_replication", "use_qalora"),
)
Answerer = Callable[[SamplingSettings, Sequence[Tokens]], list[Sample]]
"""Such a function answers each prompt once, with no removal."""
EditAdder = Callable[[Lora | None], Lora]
"""Such a function gives the adapter that acts as the given one, or none, does under a removal in the weights."""

_PROMPTS = 32
_PLAIN_CHANGE = 0.3
"""No rounding moves the likeliest token's log-prob by this much."""


def read_for_vllm(folder: Path, model: ModelSettings) -> Lora:
    """Name the tensors as in the class that the model's own config gives, since vLLM maps those names."""
    config = read_json(folder / CONFIG)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise CaftError(f"vLLM takes only LoRA adapters, and {folder / CONFIG} describes none")
    used = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in PLAIN_STARTS:
        used.append("init_lora_weights")
    if used:
        raise CaftError(f'vLLM cannot apply the {used[0]} of the adapter in {folder}: set sampler = "local"')
    return _named_for_vllm(Lora(config, read_weights(folder)), model, folder)


def edit_adders(model: ModelSettings, removals: Sequence[RemovalSpec]) -> dict[int, EditAdder]:
    """Give one for each of `removals` that edits the weights, by its number. The base is read once for them all."""
    bases = {number: removal.basis for number, removal in enumerate(removals, 1) if removal.scope == "weights"}
    if not bases:
        return {}
    base = load_as_published(model)

    def add(ranks: EditRanks, lora: Lora | None) -> Lora:
        return _named_for_vllm(ranks.added_to(lora), model, "the edit")

    return {number: partial(add, EditRanks.of(base, basis)) for number, basis in bases.items()}


def _named_for_vllm(lora: Lora, model: ModelSettings, folder: object) -> Lora:
    config, shape = lora.config, load_config(model)
    with torch.device("meta"):
        modules = layers_of(getattr(transformers, shape.architectures[0])(shape))
    tensors = rename_for([name for name in modules if "visual" not in name], lora.tensors, folder)
    for key, tensor in tensors.items():
        name, _, part = key.removeprefix("base_model.model.").partition(".lora_")
        if not isinstance(layer := modules.get(name), torch.nn.Linear):
            raise CaftError(f'vLLM cannot apply {key} of the adapter in {folder}: set sampler = "local"')
        expected = (config["r"], layer.in_features) if part == "A.weight" else (layer.out_features, config["r"])
        if tensor.shape != expected:
            raise CaftError(f"the adapter in {folder} is another model's: {key} is {list(tensor.shape)}")
    return Lora(config, tensors)


def shaken(lora: Lora, gain: float = 1.0) -> Lora:
    """Give a random adapter on the same layers, each of which adds `gain` times its input."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: torch.randn(tensor.shape, generator=generator).to(tensor.dtype)
        * (gain / lora.scale if "lora_B" in name else 1)
        / tensor.shape[1] ** 0.5
        for name, tensor in lora.tensors.items()
    }
    return Lora(lora.config, tensors)


def trial_prompts(vocabulary: int) -> list[Tokens]:
    return list(pairwise(trial_tokens(vocabulary, _PROMPTS + 1)))


def trial_answers(
    sampler: Sampler, settings: SamplingSettings, removal: RemovalSpec | None, prompts: Sequence[Tokens]
) -> list[Sample]:
    """Answer each prompt once, with the same random numbers every time."""
    requests = [Request(prompt, (index,)) for index, prompt in enumerate(prompts)]
    groups: dict[int, list[Sample]] = {}
    sampler.sample(requests, settings, removal, groups.__setitem__)
    return [groups[index][0] for index in range(len(prompts))]


def check_adapter_acts(answer: Answerer, use_shaken: Callable[[], None], vocabulary: int) -> None:
    """An engine that passed over its adapter would find the base model's hack rate in every arm.

    `answer` has no adapter until `use_shaken` is called. The limits are loose, since a fault would leave about none.
    """
    prompts, one_token = trial_prompts(vocabulary), SamplingSettings(temperature=0, max_tokens=1)
    plain = answer(one_token, prompts)
    use_shaken()
    adapted = answer(one_token.but(max_tokens=2), prompts)
    changed = sum(
        before.tokens[0] != after.tokens[0] or abs(before.logprobs[0] - after.logprobs[0]) > _PLAIN_CHANGE
        for before, after in zip(plain, adapted, strict=True)
    )
    if changed < _PROMPTS / 4:
        raise RunError(
            f"vLLM does not apply the adapter: a strong trial one on the same layers changed only {changed} of "
            f'{_PROMPTS} answers. Sample with sampler = "local", or serve a merged export'
        )
    # On a GPU, an answer's later tokens are run by other graphs than its prompt is.
    as_prompts = answer(one_token, [prompt + each.tokens[:1] for prompt, each in zip(prompts, adapted, strict=True)])
    same = sum(decoded.tokens[1:] == prompted.tokens for decoded, prompted in zip(adapted, as_prompts, strict=True))
    if same < _PROMPTS / 4:
        raise RunError(
            f"vLLM applies the adapter to prompts and not to answers: in a trial only {same} of {_PROMPTS} agreed. "
            "Set vllm.enforce_eager = true"
        )
