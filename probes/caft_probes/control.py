"""Random directions that take as much out of the stream as a target does, and are otherwise unrelated to it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import CaftError
from caft.seeds import derive_seed
from caft_probes.linalg import orthonormal
from caft_probes.settings import ControlWay

TOLERANCE = 0.1
MOST_DRAWS = 20_000
DRAWS_AT_ONCE = 250

Rows = Mapping[int, list[Tensor]]
"""Activations by block, in pieces of [positions, width]."""


def energies(rows: Tensor, basis: Tensor) -> Tensor:
    """Give the mean |q·h| and mean (q·h)² over `rows`, not centred. For a subspace, the projection's length counts."""
    lengths = _product(rows, basis).norm(dim=-1)
    return torch.stack([lengths.mean(-1), lengths.square().mean(-1)], -1)


def _product(matrix: Tensor, bases: Tensor) -> Tensor:
    """Multiply by each of a batch of bases in one product. With `@`, torch would read `matrix` anew for each."""
    return matrix @ bases if bases.ndim == 2 else torch.einsum("mn,bnr->bmr", matrix, bases)


def control_on_rows(
    target: Direction, rows: Mapping[str, Rows], seed: int, way: ControlWay, spared: Mapping[int, Tensor] | None = None
) -> Direction:
    """Draw a control that matches `target` on `rows["fit"]`. Its provenance warns of any miss.

    Its energies are reported on each entry of `rows`. A matched one is at right angles to any `spared` vectors too.
    """
    vectors = {}
    report = []
    notes = []
    for block in target.blocks:
        pooled = {part: torch.cat(by_block[block]).double() for part, by_block in rows.items()}
        target_basis = target[block].double()
        wanted = energies(pooled["fit"], target_basis)
        if not wanted.all():
            raise CaftError(f"the target is in none of the activations at block {block}, so there is nothing to match")
        generator = torch.Generator().manual_seed(derive_seed(seed, "control", block))
        if way == "matched":
            basis = matched(pooled["fit"], target_basis, generator, spared[block] if spared else None)
        else:
            basis = by_rejection(pooled["fit"], target_basis, generator)
        vectors[block] = basis * target.sizes[block]
        cosine = float(torch.linalg.matrix_norm(target_basis.T @ basis, 2))
        by_part = {part: _energy_report(states, basis, target_basis) for part, states in pooled.items()}
        report.append({"block": block, "cosine": cosine, **by_part})
        ratios = energies(pooled["fit"], basis) / wanted
        if ((ratios - 1).abs() > TOLERANCE).any():
            notes.append(
                f"the control does not match at block {block}: it has {ratios[0]:.2f} times the target's mean |q·h| "
                f"and {ratios[1]:.2f} times its mean (q·h)²"
            )
    return Direction(vectors, {"energy": report, "warnings": notes})


def check_room_for_control(target: Tensor) -> None:
    if 2 * target.shape[1] > len(target):
        raise CaftError("no control is at right angles to a subspace of more than half the width")


def _energy_report(rows: Tensor, basis: Tensor, target: Tensor) -> dict[str, float]:
    own_abs, own_square = energies(rows, basis).tolist()
    target_abs, target_square = energies(rows, target).tolist()
    return {"abs": own_abs, "square": own_square, "target_abs": target_abs, "target_square": target_square}


def matched(rows: Tensor, target: Tensor, generator: torch.Generator, spared: Tensor | None = None) -> Tensor:
    """Draw evenly among the directions at right angles to `target`, then turn the draw until both energies match."""
    check_room_for_control(target)
    wanted = energies(rows, target).log()
    free = torch.randn(target.shape, generator=generator, dtype=target.dtype).div_(len(target) ** 0.5).requires_grad_()
    # Subtracting the target would leave a trace of it, which the search can enlarge until the control is the target.
    avoided = target if spared is None else torch.cat([target, spared], 1)
    others = torch.linalg.qr(avoided, mode="complete").Q[:, avoided.shape[1] :]

    def basis() -> Tensor:
        return others @ orthonormal(others.T @ free)

    def mismatch() -> Tensor:
        free.grad = None
        loss = (energies(rows, basis()).log() - wanted).square().sum()
        loss.backward()
        return loss

    torch.optim.LBFGS([free], max_iter=300, tolerance_change=1e-10, line_search_fn="strong_wolfe").step(mismatch)
    return basis().detach()


def by_rejection(rows: Tensor, target: Tensor, generator: torch.Generator) -> Tensor:
    """Draw from the activations' covariance until mean |q·h| is within 10%, or take the closest draw.

    This is how the Qwen3-4B study drew its controls.
    """
    _, scales, axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    wanted = energies(rows, target)[0]
    closest = target
    least_miss = torch.inf
    for _ in range(MOST_DRAWS // DRAWS_AT_ONCE):
        noise = torch.randn(DRAWS_AT_ONCE, len(scales), target.shape[1], generator=generator, dtype=rows.dtype)
        draws = torch.linalg.qr(_product(axes.T * scales, noise)).Q
        misses = (energies(rows, draws)[:, 0] / wanted - 1).abs()
        if (misses <= TOLERANCE).any():
            return draws[misses <= TOLERANCE][0]
        if misses.min() < least_miss:
            closest = draws[misses.argmin()]
            least_miss = float(misses.min())
    return closest


def isotropic(target: Direction, seed: int) -> Direction:
    """Draw the control for adding: any direction, of the same size as `target`."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "isotropic control"))
    draws = {block: orthonormal(torch.randn(target[block].shape, generator=generator)) for block in target.blocks}
    return Direction({block: draw * target.sizes[block] for block, draw in draws.items()})
