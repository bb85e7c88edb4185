"""Many trajectories packed into one row with no padding, where every distinct prefix stands once.

    prompt a b, answers c d, c e, f          tokens     a b c f
                                             positions  0 1 2 2

A token attends to its ancestors alone, so each answer gets just the states that it would get by itself. An answer's
last token predicts nothing and is left out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caft.models.tokens import Trajectory, common_length
from caft.removal.positions import Scope, first_edited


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
