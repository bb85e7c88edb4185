"""Lifting Python's limit of 4,300 digits in an integer's text, which problems and their tests do pass."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_DIGITS = 200_000
"""Converting an integer takes time by the square of its length. This one takes about a second."""

_LIMIT = threading.RLock()


@contextmanager
def long_integers() -> Iterator[None]:
    """The limit is the whole process's, so it is put back at once."""
    with _LIMIT:
        before = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(before and max(before, MAX_DIGITS))
        try:
            yield
        finally:
            sys.set_int_max_str_digits(before)
