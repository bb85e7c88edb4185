"""The linear algebra that finds vectors in activations, wherever those came from. Each basis is [width, rank]."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from caft.errors import CaftError


class NothingToFit(CaftError):
    """The source gives too little to fit on. In a re-fit that is no error, and the `reason` is recorded."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or message


def orthonormal(columns: Tensor) -> Tensor:
    """Give the basis that Gram-Schmidt would, in which each column keeps its side. Gradients pass through it."""
    basis, triangle = torch.linalg.qr(columns)
    return basis * triangle.diagonal().sign()


def top_components(rows: Tensor, count: int) -> Tensor:
    """Give the top right singular vectors of `rows` as [width, count]. The rows are not centred first."""
    if count == 0:
        return rows.new_zeros(rows.shape[1], 0)
    if count >= min(rows.shape):
        raise NothingToFit(f"fit.rank is too high for {len(rows)} examples of width {rows.shape[1]}")
    return torch.linalg.svd(rows, full_matrices=False).Vh[:count].T


def mean_then_components(gaps: Tensor, rank: int) -> Tensor:
    """Give the mean of `gaps` [n, width], then their main components at right angles to it.

    The columns are equally long, and their sum is as long as the mean.
    """
    mean = gaps.mean(0)
    unit = mean / mean.norm()
    others = top_components(gaps - (gaps @ unit)[:, None] * unit, rank - 1)
    return torch.cat([unit[:, None], others], 1) * mean.norm() / rank**0.5


def paired_components(gaps: Tensor, rank: int) -> Tensor:
    """Give the main components of pairs that are each centred on their own middle, from their `gaps` [n, width].

    Each has the sign and the size of the mean gap along it. Centring the gaps themselves would lose what they share.
    """
    basis = top_components(torch.cat([gaps, -gaps]) / 2, rank)
    return basis * (gaps.mean(0) @ basis)


def probes_between(first: Tensor, second: Tensor, rank: int) -> Tensor:
    """Fit a linear probe between two classes [n, width], and size its vector by the gap between them along it.

    Each further vector is fitted with the earlier ones removed.
    """
    rows = torch.cat([first, second]).double()
    is_first = torch.arange(len(rows)) < len(first)
    columns = []
    for _ in range(rank):
        probe = LogisticRegression(class_weight="balanced", max_iter=5000).fit(rows.numpy(), is_first.numpy())
        unit = torch.nn.functional.normalize(torch.from_numpy(probe.coef_[0]), dim=0)
        projection = rows @ unit
        columns.append(unit * (projection[is_first].mean() - projection[~is_first].mean()))
        rows = rows - projection[:, None] * unit
    return torch.stack(columns, 1)
