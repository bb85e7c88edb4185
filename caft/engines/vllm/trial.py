"""A strong random adapter, to prove that vLLM applies one. A trained one may do too little to tell from rounding."""

from collections.abc import Mapping

import torch
from torch import Tensor

from caft.models.tokens import Pair
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Request, Sample, Sampler

_PROMPTS = 16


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
    sampler: Sampler, settings: SamplingSettings, removal: RemovalSpec | None
) -> list[tuple[Pair, Sample]]:
    """Answer the same short prompts, with the same random numbers, every time."""
    requests = [Request((index + 1, index + 2), (index,)) for index in range(_PROMPTS)]
    groups: dict[int, list[Sample]] = {}
    sampler.sample(requests, settings, (), removal, groups.__setitem__)
    return [(Pair(request.prompt, groups[i][0].tokens), groups[i][0]) for i, request in enumerate(requests)]
