"""The optional packages, each installed by the extra of its own name, and imported only when it is needed."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from caft.errors import CaftError
from caft.settings.changes import flattened


def require(extra: str) -> None:
    if find_spec(extra) is None:
        pins = " -c constraints-engines.txt" if extra in ("vllm", "verl") else ""
        raise CaftError(
            f"{extra} is not installed: install caft with the extra, as in `pip install '.[{extra}]'{pins}`"
        )


def to_frame(rows: Iterable[Mapping[str, Any]]) -> Any:
    """A DataFrame of `rows`. A table within a row gives columns with dotted names, such as `metrics.hedges`."""
    require("pandas")
    import pandas

    return pandas.DataFrame([flattened(row) for row in rows])
