"""Random directions that take as much out of the stream as a target does, and are otherwise unrelated to it."""

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.seeds import derive_seed
from caft_probes.activations import Activations
from caft_probes.linalg import orthonormal
from caft_probes.workbench import Workbench

TOLERANCE = 0.1
MOST_DRAWS = 20_000
DRAWS_AT_ONCE = 250


def energies(rows: Tensor, basis: Tensor) -> Tensor:
    """Give the mean |q·h| and mean (q·h)² over `rows`, not centred. For a subspace, the projection's length counts."""
    lengths = (rows @ basis).norm(dim=-1)
    return torch.stack([lengths.mean(-1), lengths.square().mean(-1)], -1)


def random_control(bench: Workbench, target: Direction, seed: int, network: Network) -> Direction:
    """Draw a control that matches `target` on `network`'s activations. Its provenance warns of any miss.

    It is matched on the examples to fit on, and its energies are reported on the validation ones too.
    """
    bench.require("answers")
    blocks = tuple(target.blocks)
    fit = [bench.activations(network, source.fit.answers, blocks) for source in bench.sources]
    validation = [bench.activations(network, source.validation.answers, blocks) for source in bench.sources]
    draw = matched if bench.settings.control == "matched" else by_rejection
    vectors = {}
    report = []
    notes = []
    for block in blocks:
        fit_rows = _pooled_rows(fit, block)
        target_basis = target[block].double()
        basis = draw(fit_rows, target_basis, torch.Generator().manual_seed(derive_seed(seed, "control", block)))
        vectors[block] = basis * target.sizes[block]
        report.append(
            {
                "block": block,
                "cosine": float(torch.linalg.matrix_norm(target_basis.T @ basis, 2)),
                "fit": _energy_report(fit_rows, basis, target_basis),
                "validation": _energy_report(_pooled_rows(validation, block), basis, target_basis),
            }
        )
        ratios = energies(fit_rows, basis) / energies(fit_rows, target_basis)
        if ((ratios - 1).abs() > TOLERANCE).any():
            notes.append(
                f"the control does not match at block {block}: it has {ratios[0]:.2f} times the target's mean |q·h| "
                f"and {ratios[1]:.2f} times its mean (q·h)²"
            )
    return Direction(vectors, {"energy": report, "warnings": notes})


def _pooled_rows(readings: list[Activations], block: int) -> Tensor:
    return torch.cat([reading.rows[block] for reading in readings]).double()


def _energy_report(rows: Tensor, basis: Tensor, target: Tensor) -> dict[str, float]:
    own_abs, own_square = energies(rows, basis).tolist()
    target_abs, target_square = energies(rows, target).tolist()
    return {"abs": own_abs, "square": own_square, "target_abs": target_abs, "target_square": target_square}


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
    """Draw from the activations' covariance until mean |q·h| is within 10%, or take the closest draw.

    This is how the Qwen3-4B study drew its controls.
    """
    _, scales, axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    wanted = energies(rows, target)[0]
    closest = target
    least_miss = torch.inf
    for _ in range(MOST_DRAWS // DRAWS_AT_ONCE):
        noise = torch.randn(DRAWS_AT_ONCE, len(scales), target.shape[1], generator=generator, dtype=rows.dtype)
        draws = torch.linalg.qr((axes.T * scales) @ noise).Q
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
