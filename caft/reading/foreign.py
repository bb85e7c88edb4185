"""A base class for other tools' JSON files. The fields that caft uses are checked, and the rest are ignored."""

from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from caft.errors import CaftError
from caft.reading import read_json

Digest = Annotated[str, pydantic.StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]


class Foreign(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False, str_strip_whitespace=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_json(path), path)

    @classmethod
    def parse(cls, values: Any, where: object) -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            message = "expected an object" if fault["type"] == "model_type" else fault["msg"]
            raise CaftError(": ".join(filter(None, [str(where), key, message.removeprefix("Value error, ")]))) from None
