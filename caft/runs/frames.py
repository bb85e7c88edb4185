"""Results as pandas tables. pandas is an extra, so it is imported only when a table is asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from caft.settings.changes import flattened
from caft.settings.extras import require


def to_frame(rows: Iterable[Mapping[str, Any]]) -> Any:
    """A DataFrame of `rows`. A table within a row gives columns with dotted names, such as `metrics.hedges`."""
    require("pandas")
    import pandas

    return pandas.DataFrame([flattened(row) for row in rows])
