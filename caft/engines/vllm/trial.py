"""A strong random adapter, to prove that vLLM applies one. A trained one may do too little to tell from rounding."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from caft.errors import RunError
from caft.models.tokens import Tokens, trial_tokens
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Request, Sample, Sampler

Answerer = Callable[[SamplingSettings, Sequence[Tokens]], list[Sample]]
"""Such a function answers each prompt once, with no removal."""

_PROMPTS = 32
_PLAIN_CHANGE = 0.3
"""No rounding moves the likeliest token's log-prob by this much."""


def shaken(tensors: Mapping[str, Tensor], scale: float, gain: float) -> dict[str, Tensor]:
    """Give random tensors of a LoRA's names and shapes. At this `scale`, each layer adds `gain` times its input."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(tensor.shape, generator=generator).to(tensor.dtype)
        * (gain / scale if "lora_B" in name else 1)
        / tensor.shape[1] ** 0.5
        for name, tensor in tensors.items()
    }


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
