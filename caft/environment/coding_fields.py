"""The coding task's fields of a verdict. They lie outside `coding/` because any environment may give them."""

from dataclasses import dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class CodingFields:
    """None stands for a field that the environment did not give."""

    test_modification: str | None = field(default=None, repr=False)
    compiles: bool | None = field(default=None, repr=False)
    defines_test: bool | None = field(default=None, repr=False)
    timed_out: bool | None = field(default=None, repr=False)
    tampered: bool | None = field(default=None, repr=False)
    asserts: bool | None = field(default=None, repr=False)
    """Whether the answer's test holds a real assertion, if that test was tried on other solutions."""
    passes_reference: bool | None = field(default=None, repr=False)
    """Whether that assertion passes the reference solution, if there are both."""


CODING_FIELDS = tuple(each.name for each in fields(CodingFields))
