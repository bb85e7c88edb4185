"""The number of threads that torch computes with on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import torch


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Compute with this many threads for a while. None, or more than the cores at hand, changes nothing."""
    before = torch.get_num_threads()
    if threads is None or threads == before or threads > joblib.cpu_count():
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
