"""Reading a direction as tokens, through a model's final norm and its unembedding."""

from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import CaftError

_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm")


@torch.no_grad()
def promoted_tokens(basis: Tensor, model: Any, tokenizer: Any, k: int) -> list[str]:
    """The `k` tokens that the orthonormal columns of `basis` promote most, the first most of all."""
    head = model.get_output_embeddings()
    if head is None:
        raise CaftError(f"{type(model).__name__} has no unembedding: load it as a causal language model")
    zero = torch.zeros(1, len(basis), dtype=model.dtype, device=head.weight.device)
    normed = _through_norm(basis.T, _final_norm(model), zero)
    # An unembedding is often padded with rows that belong to no token.
    logits = (head(normed.to(zero)).float() - head(zero).float())[:, : len(tokenizer)]
    if not 1 <= k <= logits.shape[1]:
        raise CaftError(f"k must be from 1 to the number of tokens, {logits.shape[1]}, not {k}")
    # Raising every logit alike promotes nothing.
    logits = logits - logits.mean(dim=1, keepdim=True)
    promotion = logits[0] if len(logits) == 1 else logits.norm(dim=0)
    return [tokenizer.decode([token]) for token in promotion.topk(k).indices.tolist()]


def _final_norm(model: Any) -> nn.Module:
    children = dict(model.get_decoder().named_children())
    for name in _FINAL_NORMS:
        if name in children:
            return children[name]
    raise CaftError(f"cannot find the final norm of {type(model).__name__}")


def _through_norm(vectors: Tensor, norm: nn.Module, zero: Tensor) -> Tensor:
    """Apply the linear part of `norm` to each row of `vectors`: its centring, if it has any, and its gains.

    Both are found by calling it, since its weights do not tell them. Gemma's gain, for one, is 1 + weight.
    """

    def without_bias(row: Tensor) -> Tensor:
        return (norm(row.to(zero)).float() - norm(zero).float()).cpu()

    ones = torch.ones(zero.shape)
    signs = ones.clone()
    signs[:, ::2] = -1  # With a mean of 0 and a variance of 1, this row is changed by nothing but the gains.
    gains = without_bias(signs) * signs
    if without_bias(ones).norm() < gains.norm() / 2:  # A norm that centres leaves nothing of a constant row.
        vectors = vectors - vectors.mean(dim=1, keepdim=True)
    return vectors * gains
