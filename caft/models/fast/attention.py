"""Attention of our own, through transformers' attention interface.

A forward pass that is given `caft_attend=` hands each layer's queries, keys and values to it, after the model's own
projections, norms and rotations. Any other pass gets SDPA as before. All tensors are [rows, heads, tokens, size].
"""

from typing import Any, Protocol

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
    **kw: Any,
) -> tuple[Tensor, None]:
    if caft_attend is None:
        return sdpa_attention_forward(layer, query, key, value, *args, **kw)
    return caft_attend(layer, query, key, value, kw.get("scaling") or query.shape[-1] ** -0.5).transpose(1, 2), None


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """SDPA for one row; causal without a `bias`. Query heads that share a key head go as a batch, uncopied."""
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    key, value = (part[0, :, None].expand(-1, grouped.shape[1], -1, -1) for part in (key, value))
    mixed = scaled_dot_product_attention(grouped, key, value, bias, is_causal=bias is None, scale=scale)
    return mixed.flatten(0, 1)[None]


def as_bias(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill_(~visible.to(like.device), -torch.inf)


class TreeAttention:
    """Each node attends to its ancestors. A run of queries meets only the keys that one of them can see."""

    def __init__(self, tree: Tree, like: Tensor, *, remember: bool = False) -> None:
        self.seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """With `remember`, each layer's keys and values."""
        self._remember = remember
        self._runs: list[tuple[Tensor, Tensor]] = []
        nodes = torch.arange(len(tree.ends))
        if (tree.ends < len(nodes)).any():  # a tree with no fork is plain causal attention
            for queries in nodes.split(QUERIES_AT_ONCE):
                keys = nodes[(nodes <= queries[-1]) & (tree.ends > queries[0])]
                visible = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
                self._runs.append((keys.to(like.device), as_bias(visible, like)))

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._remember:
            self.seen[layer] = key, value
        if not self._runs:
            return attend(query, key, value, None, scale)
        parts = [
            attend(queries, key.index_select(2, keys), value.index_select(2, keys), bias, scale)
            for queries, (keys, bias) in zip(query.split(QUERIES_AT_ONCE, 2), self._runs, strict=True)
        ]
        return torch.cat(parts, 2)
