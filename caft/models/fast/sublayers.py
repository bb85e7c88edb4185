"""Llama's and Qwen's attention and MLP, each on one joined product.

They take half as many operations as the model's own, and while sampling those cost more than their arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from caft.models.fast.attention import Attend

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")
"""Many others have the same parts, and differ in ways that bfloat16's rounding could hide from a trial."""


def find_rotary_attention(blocks: nn.Module) -> list[nn.Module]:
    return _of_kind(blocks, "Attention")


def find_gated_mlps(blocks: nn.Module) -> list[nn.Module]:
    return [mlp for mlp in _of_kind(blocks, "MLP") if mlp.config.hidden_act == "silu"]


def _of_kind(blocks: nn.Module, kind: str) -> list[Any]:
    return [module for module in blocks.modules() if type(module).__name__.removesuffix(kind) in _FAMILIES]


class RotaryAttention:
    """A forward pass for any of one model's attention layers, which rotates the queries and the keys together.

    Every layer of a pass is given the same angles.
    """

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


def gated_mlp(mlp: Any, project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`project` gives the outputs of the gate's layer and the up layer side by side."""
    both = project(x)
    return mlp.down_proj(_Gated.apply(both) if both.requires_grad else _gated(both))


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return nn.functional.silu(gate).mul_(up)


class _Gated(torch.autograd.Function):
    """This keeps no activation for the backward pass, and writes both gradients into one tensor."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gated(both)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        gradient = torch.empty_like(both)
        (gate, up), (gate_grad, up_grad) = both.chunk(2, -1), gradient.chunk(2, -1)
        torch.mul(upstream, up, out=gate_grad)
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(upstream)
        return gradient
