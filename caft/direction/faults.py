"""What can be wrong with a file of tensors, in the same words for directions and for SAEs."""

from collections.abc import Iterator
from contextlib import contextmanager

import safetensors

from caft.errors import CaftError


@contextmanager
def faults_of(subject: object) -> Iterator[None]:
    """Begin the message of any fault within the `with` block with `subject`."""
    try:
        yield
    except CaftError as error:
        raise CaftError(f"{subject}: {error}") from None
    except safetensors.SafetensorError as error:
        raise CaftError(f"{subject}: the safetensors data is damaged or cut short ({error})") from None
    except OSError as error:
        raise CaftError(f"{subject}: {(error.strerror or str(error)).lower()}") from None


@contextmanager
def numpy_faults() -> Iterator[None]:
    try:
        yield
    except CaftError:
        raise
    except Exception as error:  # Damage comes up from zipfile, zlib and numpy's header parser in many types.
        raise CaftError(f"it is damaged, or holds Python objects, which are never unpickled ({error})") from None


def refuse_lfs_pointer(start: bytes) -> None:
    """`start` is the file's first bytes."""
    if start.startswith(b"version https://git-lfs"):
        raise CaftError("this is a Git LFS pointer, not the file itself: run `git lfs pull`")
