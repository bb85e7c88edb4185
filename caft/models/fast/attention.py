"""Our own attention, plugged in through transformers' attention interface.

A forward pass that is given `caft_attend=` hands each layer's queries, keys and values to it, after the model's own
projections, norms and rotations. Any other pass gets SDPA as before. All tensors are [rows, heads, tokens, size].
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from caft.models.fast.tree import Tree

QUERIES_AT_ONCE = 192


class Attend(Protocol):
    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


def install(config: Any) -> None:
    """Send the attention of the model that has this `config` through `_dispatch`, from now on."""
    AttentionInterface.register("caft", _dispatch)
    AttentionMaskInterface.register("caft", sdpa_mask)
    config._attn_implementation = "caft"


def _dispatch(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    caft_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if caft_attend is None:
        return sdpa_attention_forward(layer, query, key, value, *args, **options)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return caft_attend(layer, query, key, value, scale).transpose(1, 2), None


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Run SDPA on one row. It is causal when there is no `bias`.

    Query heads that share a key head go through as a batch, so that the keys and values need not be copied.
    """
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (part[0, :, None].expand(-1, grouped.shape[1], -1, -1) for part in (key, value))
    mixed = scaled_dot_product_attention(grouped, key, value, bias, is_causal=bias is None, scale=scale)
    return mixed.flatten(0, 1)[None]


def as_bias(visible: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Turn a mask into what is added to attention scores: 0 where it is true, and minus infinity elsewhere."""
    return torch.zeros(visible.shape, dtype=dtype, device=device).masked_fill_(~visible.to(device), -torch.inf)


class _Chunk(NamedTuple):
    """The keys that any of some consecutive queries can see, and the bias that hides them from the other queries."""

    keys: Tensor
    bias: Tensor


class TreeAttention:
    """Each node attends to its ancestors. A chunk of queries meets only the keys that one of them can see."""

    def __init__(self, tree: Tree, dtype: torch.dtype, device: torch.device, *, remember: bool = False) -> None:
        self.keys_and_values: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """With `remember`, the pass fills this in for each layer."""
        self._remember = remember
        self._chunks: list[_Chunk] = []
        nodes = torch.arange(len(tree.ends))
        has_fork = (tree.ends < len(nodes)).any()
        if has_fork:  # Without one, plain causal attention is right.
            for queries in nodes.split(QUERIES_AT_ONCE):
                keys = nodes[(nodes <= queries[-1]) & (tree.ends > queries[0])]
                visible = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
                self._chunks.append(_Chunk(keys.to(device), as_bias(visible, dtype, device)))

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._remember:
            self.keys_and_values[layer] = key, value
        if not self._chunks:
            return attend(query, key, value, None, scale)
        parts = [
            attend(queries, key.index_select(2, chunk.keys), value.index_select(2, chunk.keys), chunk.bias, scale)
            for queries, chunk in zip(query.split(QUERIES_AT_ONCE, 2), self._chunks, strict=True)
        ]
        return torch.cat(parts, 2)
