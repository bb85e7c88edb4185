"""Setting attributes for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(target: Any, **values: Any) -> Iterator[None]:
    """Afterwards `target` is as it was: a name that only its class had is its class's again."""
    own = {name: vars(target)[name] for name in values if name in vars(target)}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values.keys() - own.keys():
            del vars(target)[name]
        vars(target).update(own)
