"""Reading the residual stream with nnsight, at the positions that a removal would edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import nnsight
import torch
from torch import Tensor

from caft.models.fast.network import Network
from caft.models.loading import copy_sharing_weights
from caft.models.tokens import Pair
from caft.removal.anatomy import find_decoder, stream_of
from caft_probes.examples import SCOPE

POSITIONS_KEPT = 64
TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Activations:
    """By block, in float32 on the CPU."""

    means: dict[int, Tensor]
    """[answers, width]: each answer's mean over all its positions."""
    rows: dict[int, Tensor]
    """[positions, width]: of a long answer, evenly spaced ones."""
    places: list[tuple[Pair, int]]
    """For each of `rows`, its pair and how many answer tokens had been read."""


@torch.no_grad()
def read_activations(network: Network, pairs: Sequence[Pair], blocks: Sequence[int]) -> Activations:
    decoder, layers = find_decoder(
        copy_sharing_weights(network.model)
    )  # nnsight leaves its own forward on what it wraps
    name = next(name for name, child in decoder.named_children() if child is layers)
    envoy, blocks = nnsight.NNsight(decoder), sorted(blocks)
    kept = [range(0, len(pair.answer), -(-len(pair.answer) // POSITIONS_KEPT)) for pair in pairs]
    means: dict[tuple[int, int], Tensor] = {}
    rows: dict[tuple[int, int], Tensor] = {}
    for lot in network.micro_batches(pairs, SCOPE, TOKENS_AT_ONCE):
        packed = network.pack([pairs[index] for index in lot], SCOPE)
        for block, stream in _trace(envoy, getattr(envoy, name), blocks, packed.inputs).items():
            for index, positions in zip(lot, packed.predictors, strict=True):
                states = stream.flatten(0, 1)[positions].float().cpu()
                means[block, index], rows[block, index] = states.mean(0), states[list(kept[index])]
    return Activations(
        {block: torch.stack([means[block, index] for index in range(len(pairs))]) for block in blocks},
        {block: torch.cat([rows[block, index] for index in range(len(pairs))]) for block in blocks},
        [(pair, read) for pair, positions in zip(pairs, kept, strict=True) for read in positions],
    )


def _trace(envoy: Any, layers: Any, blocks: list[int], inputs: dict[str, Any]) -> dict[int, Tensor]:
    streams: dict[int, Tensor] = {}
    with envoy.trace(**inputs) as tracer:
        for block in blocks:
            streams[block] = stream_of(layers[block].output)
        tracer.stop()
    return streams
