"""Many (prompt, answer) pairs packed into one row with no padding, where every distinct prefix stands once.

    prompt a b, answers c d, c e, f          tokens     a b c f
                                             positions  0 1 2 2

A token attends to its ancestors alone, so each answer gets just the states that it would get by itself. An answer's
last token predicts nothing and is left out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caft.models.tokens import Pair
from caft.removal.positions import Scope, first_edited


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order."""

    tokens: Tensor
    positions: Tensor
    ends: Tensor
    """One past each node's last descendant: node i sees node j when j <= i < ends[j]."""
    edits: Tensor
    """For each node, the number of pairs that have it edited."""
    paths: list[Tensor]
    """For each pair, the nodes of its inputs."""


def grow(pairs: Sequence[Pair], scope: Scope) -> Tree:
    tokens: list[int] = []
    positions: list[int] = []
    paths: dict[int, Tensor] = {}
    path: list[int] = []
    for index, shared in _in_order(pairs, scope):
        fresh = pairs[index].inputs[shared:]
        path = path[:shared] + list(range(len(tokens), len(tokens) + len(fresh)))
        paths[index] = torch.tensor(path)
        tokens += fresh
        positions += range(shared, len(path))
    ends, edits = torch.zeros(2, len(tokens), dtype=torch.long)
    for index, nodes in paths.items():
        ends[nodes] = torch.maximum(ends[nodes], nodes[-1] + 1)
        edits[nodes[first_edited(len(pairs[index].prompt), scope) :]] += 1
    return Tree(torch.tensor(tokens), torch.tensor(positions), ends, edits, [paths[i] for i in range(len(pairs))])


def split(pairs: Sequence[Pair], scope: Scope, budget: int, *, shared: bool) -> list[list[int]]:
    """Indices of `pairs` in lots of at most `budget` tokens, as trees or as padded rows. A longer pair goes alone."""
    lots: list[list[int]] = []
    size = longest = 0
    for index, common in _in_order(pairs, scope):
        length = len(pairs[index].inputs)
        longest = max(longest, length)
        size = size + length - common if shared else longest * (len(lots[-1]) + 1 if lots else 1)
        if not lots or size > budget:
            lots.append([])
            size = longest = length
        lots[-1].append(index)
    return lots


def _in_order(pairs: Sequence[Pair], scope: Scope) -> Iterator[tuple[int, int]]:
    """Each pair's index in depth-first order, with how many inputs it shares with the one before."""
    keys = []
    for pair in pairs:  # The same token makes a different node when it is edited.
        inputs, start = pair.inputs, first_edited(len(pair.prompt), scope)
        keys.append([*inputs[:start], *(~token for token in inputs[start:])])
    before: list[int] = []
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        yield index, common_length(before, keys[index])
        before = keys[index]


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
