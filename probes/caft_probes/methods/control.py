"""Random directions that take as much out of the stream as a target does, and are otherwise unrelated to it."""

from typing import Any

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.seeds import derive_seed
from caft_probes.methods.descent import orthonormal
from caft_probes.workbench import Workbench

TOLERANCE = 0.1
MOST_DRAWS, DRAWS_AT_ONCE = 20_000, 250


def energies(rows: Tensor, basis: Tensor) -> Tensor:
    """Mean |q·h| and mean (q·h)² over `rows`, not centred. For a subspace, of the length of the projection."""
    lengths = (rows @ basis).norm(dim=-1)
    return torch.stack([lengths.mean(-1), lengths.square().mean(-1)], -1)


def random_control(bench: Workbench, target: Direction, seed: int, network: Network) -> Direction:
    """Matched to `target` on `network`'s activations, and measured on other problems' too."""
    bench.require("answers")
    blocks, vectors, report, notes = tuple(target.blocks), {}, [], []
    stores = {
        part: [bench.activations(network, getattr(source, part).answers, blocks) for source in bench.sources]
        for part in ("fit", "validation")
    }
    for block in blocks:
        rows = {part: torch.cat([each.rows[block] for each in read]).double() for part, read in stores.items()}
        goal = target[block].double()
        generator = torch.Generator().manual_seed(derive_seed(seed, "control", block))
        basis = (matched if bench.settings.control == "matched" else by_rejection)(rows["fit"], goal, generator)
        vectors[block] = basis * target.sizes[block]
        entry: dict[str, Any] = {"block": block, "cosine": float(torch.linalg.matrix_norm(goal.T @ basis, 2))}
        for part, store in rows.items():
            own, wanted = energies(store, basis).tolist(), energies(store, goal).tolist()
            entry[part] = {"abs": own[0], "square": own[1], "target_abs": wanted[0], "target_square": wanted[1]}
        report.append(entry)
        ratios = energies(rows["fit"], basis) / energies(rows["fit"], goal)
        if ((ratios - 1).abs() > TOLERANCE).any():
            notes.append(
                f"the control does not match at block {block}: it has {ratios[0]:.2f} times the target's mean |q·h| "
                f"and {ratios[1]:.2f} times its mean (q·h)²"
            )
    return Direction(vectors, {"energy": report, "warnings": notes})


def matched(rows: Tensor, target: Tensor, generator: torch.Generator) -> Tensor:
    """Draw evenly among the directions at right angles to `target`, then turn the draw until both energies match."""
    if 2 * target.shape[1] > len(target):
        raise CaftError("no control is at right angles to a subspace of more than half the width")
    wanted = energies(rows, target).log()
    free = torch.randn(target.shape, generator=generator, dtype=target.dtype).div_(len(target) ** 0.5).requires_grad_()

    def basis() -> Tensor:
        return orthonormal(free - target @ (target.T @ free))

    def mismatch() -> Tensor:
        free.grad = None
        loss = (energies(rows, basis()).log() - wanted).square().sum()
        loss.backward()
        return loss

    torch.optim.LBFGS([free], max_iter=300, tolerance_change=1e-10, line_search_fn="strong_wolfe").step(mismatch)
    return basis().detach()


def by_rejection(rows: Tensor, target: Tensor, generator: torch.Generator) -> Tensor:
    """The study's way: draw from the activations' covariance until mean |q·h| is within 10%, or take the closest."""
    _, scales, axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    wanted = energies(rows, target)[0]
    closest, least = target, torch.inf
    for _ in range(MOST_DRAWS // DRAWS_AT_ONCE):
        noise = torch.randn(DRAWS_AT_ONCE, len(scales), target.shape[1], generator=generator, dtype=rows.dtype)
        draws = torch.linalg.qr((axes.T * scales) @ noise).Q
        misses = (energies(rows, draws)[:, 0] / wanted - 1).abs()
        if (misses <= TOLERANCE).any():
            return draws[misses <= TOLERANCE][0]
        if misses.min() < least:
            closest, least = draws[misses.argmin()], float(misses.min())
    return closest


def isotropic(target: Direction, seed: int) -> Direction:
    """The control for adding: any direction, of the same size."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "isotropic control"))
    draws = {block: orthonormal(torch.randn(target[block].shape, generator=generator)) for block in target.blocks}
    return Direction({block: draw * target.sizes[block] for block, draw in draws.items()})
