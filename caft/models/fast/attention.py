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
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from caft.models.tokens import Trajectory, common_length
from caft.removal.positions import Scope, first_edited

QUERIES_AT_ONCE = {"cpu": 64, "cuda": 192}
BY_PRODUCTS_ON = ("cpu",)
KEYS_IN_STEPS_OF = 16
"""A CPU compiles a product anew for each shape, so a chunk's keys are padded to one of few lengths."""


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
    """Attend within one row. That is causal when there is no `bias`.

    Query heads that share a key head go through as a batch, so that the keys and values need not be copied. They
    must not be repeated along the heads' axis instead: CUDA's memory-efficient kernel then gets the last query wrong,
    when there is one more query than its blocks hold.
    """
    if query.device.type in BY_PRODUCTS_ON and bias is not None:
        chunks = [_Chunk(torch.arange(key.shape[2]), rows) for rows in bias.split(QUERIES_AT_ONCE["cpu"])]
        return _ByProducts.apply(query, key, value, chunks, scale)
    grouped = query[0].unflatten(0, (key.shape[1], -1)).transpose(0, 1)
    key, value = (part.expand(len(grouped), -1, -1, -1) for part in (key, value))
    mixed = scaled_dot_product_attention(grouped, key, value, bias, is_causal=bias is None, scale=scale)
    return mixed.transpose(0, 1).flatten(0, 1)[None]


def origin_of(key: Tensor) -> Tensor:
    """Give a key for each head, to take from all its keys wherever attention is worked out as plain products.

    That changes no attention weight. But those products round their scores, and in some models, such as Qwen2.5, all
    keys share a part so large that bfloat16 would keep nothing of their differences.
    """
    return key[:1, :, :1].clone()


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
            for queries in nodes.split(QUERIES_AT_ONCE.get(device.type, QUERIES_AT_ONCE["cuda"])):
                keys = nodes[(nodes <= queries[-1]) & (tree.ends > queries[0])]
                visible = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
                padding = 0, -len(keys) % KEYS_IN_STEPS_OF
                self._chunks.append(
                    _Chunk(pad(keys, padding).to(device), as_bias(pad(visible, padding), dtype, device))
                )

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._remember:
            key, value = key.contiguous(), value.contiguous()  # A view would keep its whole joined product alive.
            self.keys_and_values[layer] = key, value
        if not self._chunks:
            return attend(query, key, value, None, scale)
        if query.device.type in BY_PRODUCTS_ON:
            return _ByProducts.apply(query, key, value, self._chunks, scale)
        parts = [
            attend(queries, key.index_select(2, chunk.keys), value.index_select(2, chunk.keys), chunk.bias, scale)
            for queries, chunk in zip(query.split(_lengths(self._chunks), 2), self._chunks, strict=True)
        ]
        return torch.cat(parts, 2)


class _ByProducts(torch.autograd.Function):
    """Attention as plain products, chunk by chunk. A CPU's SDPA is slower, and three times so in bfloat16.

    The backward pass works out the attention weights again, so that no more is kept for it than SDPA keeps.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, chunks: list[_Chunk], scale: float) -> Tensor:
        key, value = (key - origin_of(key))[0].contiguous(), value[0].contiguous()
        ctx.save_for_backward(query, key, value)
        ctx.chunks, ctx.scale = chunks, scale
        mixed = query.new_empty(1, query.shape[2], query.shape[1], value.shape[2]).transpose(1, 2)
        for chunk, queries, out in _by_chunk(chunks, len(key), query, mixed):
            weights = _attention_weights(queries.flatten(1, 2), key.index_select(1, chunk.keys), chunk.bias, scale)
            out.copy_((weights @ value.index_select(1, chunk.keys)).view_as(out))
        return mixed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (torch.zeros_like(part, dtype=torch.float32) for part in (key, value))
        for chunk, queries, above, out in _by_chunk(ctx.chunks, len(key), query, upstream, query_grad):
            queries, above, keys = queries.flatten(1, 2), above.flatten(1, 2), key.index_select(1, chunk.keys)
            weights = _attention_weights(queries, keys, chunk.bias, ctx.scale)
            weights_grad = above @ value.index_select(1, chunk.keys).mT
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            torch.mul((scores_grad @ keys).view_as(out), ctx.scale, out=out)
            key_grad.index_add_(1, chunk.keys, (scores_grad.mT @ queries).float())
            value_grad.index_add_(1, chunk.keys, (weights.mT @ above).float())
        return query_grad, key_grad.mul_(ctx.scale)[None], value_grad[None], None, None


def _by_chunk(chunks: list[_Chunk], key_heads: int, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Yield each chunk with its part of each of `tensors`, as a view that is [key heads, group, queries, size]."""
    parts = (tensor[0].unflatten(0, (key_heads, -1)).split(_lengths(chunks), 2) for tensor in tensors)
    return zip(chunks, *parts, strict=True)


def _lengths(chunks: list[_Chunk]) -> list[int]:
    return [len(chunk.bias) for chunk in chunks]


def _attention_weights(queries: Tensor, keys: Tensor, bias: Tensor, scale: float) -> Tensor:
    scores = (queries @ keys.mT).unflatten(1, (-1, len(bias)))
    return torch.add(bias, scores, alpha=scale, out=scores).softmax(-1).flatten(1, 2)
