"""Fading: a penalty on what the model writes along the direction, so that the removal is left nothing to do.

    loss += fade × mean((q·h)²) / c₀

h is a block's output before the removal, the mean is over the edited tokens, and c₀ is that mean on the first batch.
A subspace sums over its vectors. Several blocks have a c₀ each, and their terms are averaged.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from caft.errors import RunError
from caft.models.tokens import Trajectory
from caft.removal.positions import Scope, count_edited

Energies = Mapping[int, Any]
"""For each block, the sum of (q·h)² over some edited tokens, as a number or a tensor."""


class Measurement(NamedTuple):
    """What a worker found in one micro-batch."""

    energies: dict[int, float]
    tokens: int
    """The whole update that the micro-batch is part of has this many edited tokens."""


def edited_tokens(trajectories: Iterable[Trajectory], scope: Scope) -> int:
    return sum(count_edited(*trajectory.lengths, scope) for trajectory in trajectories)


def scales_from(parts: Sequence[Energies], tokens: int) -> dict[int, float]:
    """Give each block's c₀, from the micro-batches of a first batch that has `tokens` edited tokens."""
    scales = {block: sum(float(part[block]) for part in parts) / tokens for block in sorted(parts[0])}
    if not all(scale > 0 for scale in scales.values()):
        raise RunError(f"fade cannot be scaled: on the first batch the mean squared projection by block is {scales}")
    return scales


def relative_energy(energies: Energies, scales: Mapping[int, float], tokens: float) -> Any:
    """Give what these `energies` add to mean((q·h)²) / c₀, where the mean is over `tokens` edited tokens in all."""
    return sum(energies[block] / scale for block, scale in scales.items()) / (len(scales) * tokens)
