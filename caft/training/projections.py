"""Reading answers along a direction, for a probe, advantage modification and diagnostics. Nothing is edited."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.anatomy import find_decoder, stream_of
from caft.removal.formula import component
from caft.removal.hook import Hook
from caft.removal.receipts import check_receipt
from caft.removal.spec import RemovalSpec

ReadDirections = Mapping[str, Direction]
"""The directions that a run reads, by the settings that name them."""

Position = Literal["mean", "last"]
"""`mean` is over the positions that predict an answer's tokens. `last` is the last of those."""


def check_readable(direction: Direction, setting: str) -> None:
    if any(direction[block].shape[1] > 1 for block in direction.blocks):
        raise CaftError(f"{setting} is read as one number, so it must have one vector a block, and not a subspace")


def describe_reads(reads: ReadDirections) -> dict[str, str]:
    return {setting: RemovalSpec(direction).describe()["sha256"] for setting, direction in reads.items()}


class Projections:
    """It gathers q·h at each position of a forward pass, as the blocks write it and so before any removal there.

    Of a subspace it gathers the length of the projection.
    """

    def __init__(self, direction: Direction) -> None:
        self._direction = direction
        self._by_block: list[Tensor] = []

    @contextmanager
    def gathering(self, model: nn.Module) -> Iterator[None]:
        """Enter this after any removal's hook, so that it comes before that among a block's hooks."""
        blocks = find_decoder(model)[1]
        with ExitStack() as undo:
            for block in self._direction.blocks:
                undo.enter_context(blocks[block].register_forward_hook(partial(self._note, block), prepend=True))
            yield

    def take(self) -> Tensor:
        """Give the last pass's projections, averaged over the blocks. Positions are counted row after row."""
        by_block, self._by_block = self._by_block, []
        assert len(by_block) == len(self._direction.blocks)
        return torch.stack(by_block).mean(0).flatten()

    @torch.compiler.disable
    def _note(self, block: int, _module: nn.Module, _args: Any, output: Any) -> None:
        stream = stream_of(output).detach().float()
        basis = self._direction[block].to(stream.device)
        if basis.shape[1] == 1:
            self._by_block.append((stream * basis[:, 0]).sum(-1).cpu())
        else:
            self._by_block.append(component(stream, basis).norm(dim=-1).cpu())


class Read(NamedTuple):
    """What a pass gave at each position that predicts one of an answer's tokens."""

    states: Tensor
    """These are the final states, which the head takes."""
    projections: Tensor
    """It is empty if no direction was read."""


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
    projections = Projections(onto) if onto else None
    with Hook(network.model, removal) as hook, projections.gathering(network.model) if projections else nullcontext():
        for indices in network.micro_batches(trajectories, hook.scope, tokens):
            packed = network.pack([trajectories[index] for index in indices], hook.scope)
            states = network.states(packed, hook)
            check_receipt(
                "reading", removal, [trajectory.lengths for trajectory in packed.trajectories], hook.take_counts()
            )
            along = projections.take() if projections else None
            for index, positions in zip(indices, packed.predictors, strict=True):
                found[index] = Read(states[positions], torch.empty(0) if along is None else along[positions])
    return [found[index] for index in range(len(trajectories))]


def at_position(projections: Tensor, at: Position) -> float:
    """Make one number of the `projections` at the positions that predict an answer."""
    return (projections.mean() if at == "mean" else projections[-1]).item()
