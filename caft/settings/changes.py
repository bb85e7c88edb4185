"""Changes to settings, given as dotted keys such as "sampling.max_tokens" or as nested tables."""

from collections.abc import Mapping
from typing import Any


def nested(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys, such as "training.steps", into tables."""
    tables: dict[str, Any] = {}
    for key, value in changes.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        if twice := flattened(tables).keys() & flattened(value).keys():
            raise ValueError(f"{min(twice)} is given twice")
        tables = merged(tables, value)
    return tables


def flattened(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Turn tables into dotted keys."""
    values: dict[str, Any] = {}
    for name, value in tables.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in flattened(value).items()}
        else:
            values[name] = value
    return values


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table."""
    result = dict(base)
    for name, value in changes.items():
        both_are_tables = isinstance(value, dict) and isinstance(base.get(name), dict)
        result[name] = merged(base[name], value) if both_are_tables else value
    return result


def changed(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A run's settings with nested `changes` laid over them. Another model does not inherit the first's revision."""
    name = values["model"]["name"]
    if flattened(changes).get("model.name", name) != name:
        values = merged(values, {"model": {"revision": None}})
    return merged(values, changes)
