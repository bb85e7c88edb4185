"""Reading the residual stream with nnsight, at the positions that a removal would edit."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import nnsight
import torch
from torch import Tensor

from caft.models.fast.network import Network
from caft.models.loading import copy_sharing_weights
from caft.models.tokens import Trajectory
from caft.removal.anatomy import find_decoder, stream_of
from caft.removal.weights import writers_of
from caft_probes.examples import SCOPE

POSITIONS_KEPT = 64
TOKENS_AT_ONCE = 2048
WRITES_KEPT = 2**15
TEXTS_FOR_WRITES = 32


@dataclass(frozen=True)
class Activations:
    """The tensors are by block, in float32 on the CPU."""

    means: dict[int, Tensor]
    """Each is [answers, width], and holds every answer's mean over all its positions."""
    rows: dict[int, Tensor]
    """Each is [positions, width]. Only some evenly spaced positions of a long answer are kept."""
    origins: list[tuple[Trajectory, int]]
    """Each row has one: its trajectory, and how many of the answer's tokens had been read."""


@torch.no_grad()
def read_activations(network: Network, trajectories: Sequence[Trajectory], blocks: Sequence[int]) -> Activations:
    model = copy_sharing_weights(network.model)  # nnsight leaves its own forward on what it wraps.
    decoder, layers = find_decoder(model)
    layers_name = next(name for name, child in decoder.named_children() if child is layers)
    envoy = nnsight.NNsight(decoder)
    blocks = sorted(blocks)
    kept = [range(0, len(each.answer), math.ceil(len(each.answer) / POSITIONS_KEPT)) for each in trajectories]
    means: dict[tuple[int, int], Tensor] = {}
    rows: dict[tuple[int, int], Tensor] = {}
    for indices, packed in network.passes(trajectories, SCOPE, TOKENS_AT_ONCE):
        for block, stream in _trace(envoy, getattr(envoy, layers_name), blocks, packed.inputs).items():
            for index, positions in zip(indices, packed.predictors, strict=True):
                states = stream.flatten(0, 1)[positions].float().cpu()
                means[block, index] = states.mean(0)
                rows[block, index] = states[list(kept[index])]
    return Activations(
        means={block: torch.stack([means[block, index] for index in range(len(trajectories))]) for block in blocks},
        rows={block: torch.cat([rows[block, index] for index in range(len(trajectories))]) for block in blocks},
        origins=[(each, read) for each, positions in zip(trajectories, kept, strict=True) for read in positions],
    )


@torch.no_grad()
def read_writes(network: Network, trajectories: Sequence[Trajectory]) -> Tensor:
    """Give a sample [rows, width] of what the writers add to the stream, at prompts' and answers' tokens alike.

    A few tokens, such as the first, are given huge writes. Every text has them, so texts are read whole and singly.
    """
    writers, texts = writers_of(network.model), trajectories[:TEXTS_FOR_WRITES]
    share = WRITES_KEPT / (len(writers) * sum(len(each.inputs) for each in texts))
    generator = torch.Generator().manual_seed(0)
    rows = []

    def keep(_module: Any, _args: Any, output: Tensor) -> None:
        written = output.flatten(0, -2).float().cpu()
        rows.append(written[torch.rand(len(written), generator=generator) < share])

    with ExitStack() as undo:
        for writer in writers:
            undo.enter_context(writer.register_forward_hook(keep))
        for trajectory in texts:
            network.forward(**network.pack([trajectory], "all").inputs)
    return torch.cat(rows)


def _trace(envoy: Any, layers: Any, blocks: list[int], inputs: dict[str, Any]) -> dict[int, Tensor]:
    streams: dict[int, Tensor] = {}
    with envoy.trace(**inputs) as tracer:
        for block in blocks:
            streams[block] = stream_of(layers[block].output)
        tracer.stop()
    return streams
