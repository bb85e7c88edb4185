"""Llama's and Qwen's attention layer on one joined product, with the queries and the keys rotated together.

It takes half as many operations as the model's own, and while sampling those cost more than their arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from caft.models.fast.attention import Attend

_KINDS = ("LlamaAttention", "MistralAttention", "Qwen2Attention", "Qwen3Attention", "Qwen3MoeAttention")


def find_rotary_attention(blocks: nn.Module) -> list[nn.Module]:
    """Many other kinds have the same parts, and differ in ways that bfloat16's rounding could hide from a trial."""
    return [module for module in blocks.modules() if type(module).__name__ in _KINDS]


class RotaryAttention:
    """A forward pass for any of one model's attention layers. Every layer of a pass is given the same angles."""

    def __init__(self) -> None:
        self._angles: object = None
        self._cos = self._signed_sin = torch.empty(0)

    def __call__(
        self,
        layer: Any,
        project: Callable[[Tensor], Tensor],
        *args: Any,
        caft_attend: Attend | None = None,
        **given: Any,
    ) -> tuple[Tensor, None]:
        """`project` gives the queries, the keys and the values side by side."""
        if caft_attend is None:
            return type(layer).forward(layer, *args, **given)
        heads = project(given["hidden_states"]).unflatten(-1, (-1, layer.head_dim))  # [rows, tokens, heads, size]
        keys = layer.config.num_key_value_heads
        queries = heads.shape[2] - 2 * keys
        if "q_norm" in layer._modules:
            query, key, value = heads.split_with_sizes([queries, keys, keys], 2)
            both = torch.cat([layer.q_norm(query), layer.k_norm(key)], 2)
        else:
            both, value = heads.split_with_sizes([queries + keys, keys], 2)
        rotated = self._rotated(both, given["position_embeddings"])
        query, key = rotated.transpose(1, 2).split_with_sizes([queries, keys], 1)
        mixed = caft_attend(layer, query, key, value.transpose(1, 2), layer.scaling)
        return layer.o_proj(mixed.transpose(1, 2).flatten(2)), None

    def _rotated(self, heads: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
        half = heads.shape[-1] // 2
        if angles is not self._angles:
            cos, sin = (part[:, :, None] for part in angles)
            self._angles, self._cos, self._signed_sin = angles, cos, torch.cat([-sin[..., :half], sin[..., half:]], -1)
        return torch.addcmul(heads * self._cos, heads.roll(half, -1), self._signed_sin)
