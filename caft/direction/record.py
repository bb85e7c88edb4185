"""What every direction file is read into, and the record that our own files carry."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from caft.errors import CaftError

FORMAT = 1
RECORD_KEY = "caft"


@dataclass(frozen=True)
class Stored:
    vectors: dict[int, Tensor]
    """By block: [width] or [width, k]."""
    provenance: dict[str, Any]
    sizes: dict[int, list[float]] = field(default_factory=dict)
    """Their lengths, where the file holds them normalised."""

    def record(self) -> str:
        return json.dumps({"format": FORMAT, "sizes": self.sizes, "provenance": self.provenance})

    @classmethod
    def with_record(cls, vectors: dict[int, Tensor], text: str) -> "Stored":
        try:
            record = json.loads(text)
            if (version := int(record["format"])) <= FORMAT:
                sizes = {block: _sizes(record["sizes"][str(block)], vector) for block, vector in vectors.items()}
                return cls(vectors, dict(record["provenance"]), sizes)
        except (ValueError, KeyError, TypeError, OverflowError):
            raise CaftError("its record of how it was made is damaged") from None
        raise CaftError(f"it has format {version}, and this caft reads up to {FORMAT}: upgrade")


def _sizes(given: Any, vectors: Tensor) -> list[float]:
    sizes = [float(size) for size in given]
    if len(sizes) != math.prod(vectors.shape[1:]) or not all(0 < size < math.inf for size in sizes):
        raise ValueError(f"{sizes} are not the sizes of these vectors")
    return sizes
