"""Adding an adapter into a model's weights, and seeing that the model still gives the same logits."""

from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import CaftError
from caft.models.adapters import kind_of_adapter

_TRIAL_TOKENS = 16
_TOLERANCE = 1e-3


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
