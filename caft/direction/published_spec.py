"""spec.json: what a run of the Qwen3-4B study removed."""

from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from caft.errors import CaftError
from caft.files import sha256
from caft.reading.foreign import Digest, Foreign


class _File(Foreign):
    sha256: Digest


class _Direction(Foreign):
    file: _File


class Spec(Foreign):
    arm: str
    layers: list[NonNegativeInt]
    strength: float
    scope: Literal["response_predictors"]
    q: _Direction | None = None

    @model_validator(mode="after")
    def _names_what_it_removes(self) -> Self:
        if self.strength and not (self.layers and self.q):
            raise ValueError(f"the strength is {self.strength}, but there are no `layers` or no `q`")
        return self

    def check_direction(self, file: Path) -> None:
        if self.q and sha256(file) != self.q.file.sha256:
            raise CaftError(
                f"{file.name} of arm {self.arm} is not the one that its spec.json names: the SHA-256 differs"
            )
