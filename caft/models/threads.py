"""The number of threads that torch computes with on a CPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch

from caft.errors import CaftWarning


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Compute with this many threads for a while. None changes nothing, and neither do more than there are cores."""
    before = torch.get_num_threads()
    if threads is None or threads == before:
        yield
        return
    if threads > joblib.cpu_count():
        warnings.warn(
            f"a run that began with {threads} threads goes on with {before}, since there are too few cores here. "
            "It stays valid, but will round differently than it would have",
            CaftWarning,
            stacklevel=1,
        )
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
