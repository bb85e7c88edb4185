"""Receipts: the proof that a pass edited just the tokens that it should have."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from caft.errors import ReceiptError
from caft.removal.positions import count_edited
from caft.removal.spec import RemovalSpec


@dataclass(frozen=True)
class Receipt:
    """The tokens that a pass should have edited, beside the count that the hook did edit."""

    expected: int = 0
    edited: int = 0

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(self.expected + other.expected, self.edited + other.edited)


@dataclass(frozen=True)
class LeakReceipt(Receipt):
    """The receipt of a removal in the weights, which also has the most that was measured to be written along it."""

    leak: float = 0.0

    def __add__(self, other: Receipt) -> "LeakReceipt":
        leak = max(self.leak, other.leak) if isinstance(other, LeakReceipt) else self.leak
        return LeakReceipt(self.expected + other.expected, self.edited + other.edited, leak)

    __radd__ = __add__


def check_receipt(
    name: str, removal: RemovalSpec | None, lengths: Iterable[tuple[int, int]], edited: Mapping[int, int]
) -> Receipt:
    """Check the pass `name`, which ran sequences of these (prompt, answer) `lengths` and `edited` so many by block."""
    expected = 0
    blocks: list[int] = []
    if removal:
        expected = sum(count_edited(prompt, answer, removal.scope) for prompt, answer in lengths)
        blocks = removal.direction.blocks
    return check_counts(name, blocks, expected, edited)


def check_counts(name: str, blocks: Collection[int], expected: int, edited: Mapping[int, int]) -> Receipt:
    """Check that the pass `name` edited `expected` tokens at each of `blocks`, and none at any other."""
    for block in {*blocks, *edited}:
        due = expected if block in blocks else 0
        done = edited.get(block, 0)
        if done != due:
            raise ReceiptError(f"the {name} pass should have edited {due} tokens at block {block}, but edited {done}")
    return Receipt(expected, max(edited.values(), default=0))
