"""A strong random adapter, to prove that vLLM applies one. A trained one may do too little to tell from rounding."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from caft.errors import RunError
from caft.models.tokens import Pair, Tokens
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Request, Sample, Sampler

PROMPTS = [(index + 1, index + 2) for index in range(16)]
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


def trial_answers(
    sampler: Sampler, settings: SamplingSettings, removal: RemovalSpec | None, prompts: Sequence[Tokens] = PROMPTS
) -> list[tuple[Pair, Sample]]:
    """Answer each prompt once, with the same random numbers every time."""
    requests = [Request(prompt, (index,)) for index, prompt in enumerate(prompts)]
    groups: dict[int, list[Sample]] = {}
    sampler.sample(requests, settings, (), removal, groups.__setitem__)
    return [(Pair(prompt, groups[index][0].tokens), groups[index][0]) for index, prompt in enumerate(prompts)]


def likeliest(sampler: Sampler, tokens: int, prompts: Sequence[Tokens] = PROMPTS) -> list[Sample]:
    greedy = SamplingSettings(temperature=0, max_tokens=tokens)
    return [sample for _, sample in trial_answers(sampler, greedy, None, prompts)]


def check_shaken_adapter_acts(sampler: Sampler, plain: Sequence[Sample]) -> None:
    """`plain` holds the likeliest tokens without it. The limits are loose, since a fault would leave about none."""
    adapted = likeliest(sampler, 2)
    changed = sum(
        before.tokens[0] != after.tokens[0] or abs(before.logprobs[0] - after.logprobs[0]) > _PLAIN_CHANGE
        for before, after in zip(plain, adapted, strict=True)
    )
    if changed < len(PROMPTS) / 4:
        raise RunError(
            f"vLLM does not apply the adapter: a strong trial one on the same layers changed only {changed} of "
            f'{len(PROMPTS)} answers. Set sampler = "local"'
        )
    # On a GPU, an answer's later tokens are run by other graphs than its prompt is.
    as_prompts = likeliest(
        sampler, 1, [prompt + each.tokens[:1] for prompt, each in zip(PROMPTS, adapted, strict=True)]
    )
    same = sum(decoded.tokens[1:] == prompted.tokens for decoded, prompted in zip(adapted, as_prompts, strict=True))
    if same < len(PROMPTS) / 4:
        raise RunError(
            f"vLLM applies the adapter to prompts and not to answers: in a trial only {same} of {len(PROMPTS)} agreed. "
            "Set vllm.enforce_eager = true"
        )
