"""The linear algebra that several methods share."""

import torch
from torch import Tensor

from caft_probes.errors import NothingToFit


def orthonormal(columns: Tensor) -> Tensor:
    """Give the basis that Gram-Schmidt would, in which each column keeps its side. Gradients pass through it."""
    basis, triangle = torch.linalg.qr(columns)
    return basis * triangle.diagonal().sign()


def top_components(rows: Tensor, count: int) -> Tensor:
    """Give the top right singular vectors of `rows` as [width, count]. The rows are not centred first."""
    if count >= min(rows.shape):
        raise NothingToFit(f"fit.rank is too high for {len(rows)} examples of width {rows.shape[1]}")
    if count == 0:
        return rows.new_zeros(rows.shape[1], 0)
    return torch.linalg.svd(rows, full_matrices=False).Vh[:count].T
