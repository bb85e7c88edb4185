"""What can go wrong, by whose fault."""

from collections.abc import Iterator
from contextlib import contextmanager


class CaftError(ValueError):
    """Something the user can put right. The command line prints the message alone and exits with 2."""


class RunError(RuntimeError):
    """A run cannot go on and still give true numbers."""


class ReceiptError(RunError):
    """A pass did not edit the tokens that it should have."""


class CaftWarning(UserWarning):
    """A result stands, but may not mean what the user expects."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Begin the message of any refusal within the `with` block with `subject`, such as a setting's key or a file."""
    try:
        yield
    except CaftError as error:
        raise CaftError(f"{subject}: {error}") from None
