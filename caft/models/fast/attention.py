"""Tree attention: many trajectories packed into one row with no padding, where every distinct prefix stands once.

    prompt a b, answers c d, c e, f          tokens     a b c f
                                             positions  0 1 2 2

A token attends to its ancestors alone, so each answer gets just the states that it would get by itself. A trajectory's
last token predicts nothing and is left out.

A forward pass that is given `caft_attend=` hands each layer's queries, keys and values to it, after the model's own
projections, norms and rotations. Any other pass gets SDPA as before. All tensors are [rows, heads, tokens, size].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from caft.models.tokens import Trajectory, common_length
from caft.removal.positions import Scope, first_edited

QUERIES_AT_ONCE = 192


@dataclass(frozen=True)
class Tree:
    """The nodes stand in depth-first order."""

    tokens: Tensor
    positions: Tensor
    ends: Tensor
    """Each is one past its node's last descendant: node i sees node j when j <= i < ends[j]."""
    edit_counts: Tensor
    """Each counts the trajectories in which its node is edited."""
    paths: list[Tensor]
    """Each holds the nodes of one trajectory's inputs."""


def build_tree(trajectories: Sequence[Trajectory], scope: Scope) -> Tree:
    tokens: list[int] = []
    positions: list[int] = []
    paths: dict[int, Tensor] = {}
    path: list[int] = []
    for index, shared in _depth_first(trajectories, scope):
        new_tokens = trajectories[index].inputs[shared:]
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(new_tokens)))
        paths[index] = torch.tensor(path)
        tokens += new_tokens
        positions += range(shared, len(path))
    ends = torch.zeros(len(tokens), dtype=torch.long)
    edit_counts = torch.zeros_like(ends)
    for index, nodes in paths.items():
        ends[nodes] = torch.maximum(ends[nodes], nodes[-1] + 1)
        edit_counts[nodes[first_edited(len(trajectories[index].prompt), scope) :]] += 1
    paths_as_given = [paths[index] for index in range(len(trajectories))]
    return Tree(torch.tensor(tokens), torch.tensor(positions), ends, edit_counts, paths_as_given)


def split_into_micro_batches(
    trajectories: Sequence[Trajectory], scope: Scope, budget: int, *, shared: bool
) -> list[list[int]]:
    """Group the indices of `trajectories` into micro-batches of at most `budget` tokens. A longer one goes alone.

    A micro-batch is counted as a tree if prefixes are `shared`, and otherwise as padded rows.
    """
    micro_batches: list[list[int]] = []
    current: list[int] = []
    size = 0
    longest = 0
    for index, common in _depth_first(trajectories, scope):
        length = len(trajectories[index].inputs)
        longest = max(longest, length)
        size = size + length - common if shared else longest * (len(current) + 1)
        if not current or size > budget:
            current = []
            micro_batches.append(current)
            size = longest = length
        current.append(index)
    return micro_batches


def _depth_first(trajectories: Sequence[Trajectory], scope: Scope) -> Iterator[tuple[int, int]]:
    """Yield each trajectory's index in depth-first order, with how many inputs it shares with the one before."""
    keys = []
    for trajectory in trajectories:  # The same token makes a different node when it is edited.
        inputs, start = trajectory.inputs, first_edited(len(trajectory.prompt), scope)
        keys.append([*inputs[:start], *(~token for token in inputs[start:])])
    before: list[int] = []
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        yield index, common_length(before, keys[index])
        before = keys[index]


class Attend(Protocol):
    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


def install_attention(config: Any) -> None:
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
