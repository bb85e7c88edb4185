"""Reading answers along a direction, for a probe, advantage modification and diagnostics. Nothing is edited."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.anatomy import reading_streams
from caft.removal.applying import hook_for
from caft.removal.formula import component
from caft.removal.spec import RemovalSpec

ReadDirections = Mapping[str, Direction]
"""The directions that a run reads, by the settings that name them."""

Position = Literal["mean", "last"]
"""`mean` is over the positions that predict an answer's tokens. `last` is the last of those."""


def check_readable(direction: Direction, setting: str) -> None:
    if any(direction[block].shape[1] > 1 for block in direction.blocks):
        raise CaftError(f"{setting} is read as one number, so it must have one vector a block, and not a subspace")


@contextmanager
def projecting(model: nn.Module, direction: Direction | None) -> Iterator[Callable[[], Tensor]]:
    """Yield a function that gives q·h at each position of the latest pass, row after row, averaged over the blocks.

    Of a subspace it gives the projection's length. Enter this after a removal's hook, so that it reads before that.
    """

    def project(block: int, stream: Tensor) -> Tensor:
        assert direction
        stream, basis = stream.detach().float(), direction[block].to(stream.device)
        along = (stream * basis[:, 0]).sum(-1) if basis.shape[1] == 1 else component(stream, basis).norm(dim=-1)
        return along.cpu()

    blocks = direction.blocks if direction else []
    with reading_streams(model, blocks, project, first=True) as found:
        yield lambda: torch.stack([found.pop(block) for block in blocks]).mean(0).flatten()


class Read(NamedTuple):
    """What a pass gave at each position that predicts one of an answer's tokens."""

    states: Tensor
    """The final states, which the head takes."""
    projections: Tensor
    """The projections are empty if no direction was read."""


@torch.no_grad()
def read_answers(
    network: Network,
    trajectories: Sequence[Trajectory],
    removal: RemovalSpec | None,
    onto: Direction | None,
    tokens: int,
) -> list[Read]:
    """Run `trajectories` under `removal`, at most `tokens` at once, and check the receipts."""
    found: dict[int, Read] = {}
    with hook_for(network.model, removal) as hook, projecting(network.model, onto) as take_projections:
        for indices, packed in network.passes(trajectories, hook.scope, tokens):
            states = network.states(packed, hook)
            packed.check_receipt("reading", hook)
            along = take_projections() if onto else None
            for index, positions in zip(indices, packed.predictors, strict=True):
                found[index] = Read(states[positions], torch.empty(0) if along is None else along[positions])
    return [found[index] for index in range(len(trajectories))]


def at_position(projections: Tensor, at: Position) -> float:
    """Make one number of the `projections` at the positions that predict an answer."""
    return (projections.mean() if at == "mean" else projections[-1]).item()
