"""The kinds of ordinary value that cross the link both ways, each as plain parts from which it is built anew.

The receiver builds only with the library's own classes, so a subclass arrives as its base.
"""

import builtins
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_PLAIN_ARRAYS = "biufcSUMm"
"""numpy's kinds of element whose bytes hold no pointer."""


class Kind(NamedTuple):
    parts: Callable[[Any], Sequence[Any]]
    build: Callable[..., Any] = lambda kind, *parts: kind(*parts)
    """Builds the value from its class and its parts."""


def _attributes(names: str) -> Kind:
    return Kind(lambda value: [getattr(value, name) for name in names.split()])


def _clock(names: str) -> Kind:
    parts = _attributes(f"fold {names} hour minute second microsecond tzinfo").parts
    return Kind(parts, lambda kind, fold, *fields: kind(*fields, fold=fold))


def _array_parts(array: Any) -> list[Any]:
    if array.dtype.kind not in f"O{_PLAIN_ARRAYS}":
        raise TypeError("an array of records has no parts")
    return [array.dtype.str, array.shape, [*array.flat] if array.dtype.kind == "O" else array.tobytes()]


def _array(_kind: type, dtype: str, shape: tuple[int, ...], contents: Any) -> Any:
    numpy = sys.modules["numpy"]
    if numpy.dtype(dtype).kind in _PLAIN_ARRAYS:
        return numpy.frombuffer(contents, dtype).reshape(shape).copy()
    return numpy.fromiter(contents, object).reshape(shape)


_ITEMS = Kind(lambda value: [[*value]])
_PAIRS = Kind(lambda value: [[*value], [*value.values()]], lambda kind, *both: kind(dict(zip(*both, strict=True))))
_TEXT = Kind(lambda value: [str(value)])

# A subclass stands before its base.
KINDS = {
    "builtins.tuple": _ITEMS,
    "collections.Counter": _PAIRS,
    "collections.OrderedDict": _PAIRS,
    "collections.defaultdict": Kind(lambda value: [value.default_factory, dict(value)]),
    "builtins.dict": _PAIRS,
    "builtins.set": _ITEMS,
    "builtins.frozenset": _ITEMS,
    "builtins.bytearray": Kind(lambda value: [bytes(value)]),
    "builtins.range": _attributes("start stop step"),
    "builtins.slice": _attributes("start stop step"),
    "collections.deque": Kind(lambda value: [[*value], value.maxlen]),
    "_collections_abc.dict_keys": Kind(_ITEMS.parts, lambda _, keys: dict.fromkeys(keys).keys()),
    "_collections_abc.dict_items": Kind(_ITEMS.parts, lambda _, items: dict(items).items()),
    "fractions.Fraction": _attributes("numerator denominator"),
    "decimal.Decimal": _TEXT,
    "datetime.datetime": _clock("year month day"),
    "datetime.date": _attributes("year month day"),
    "datetime.time": _clock(""),
    "datetime.timedelta": _attributes("days seconds microseconds"),
    "datetime.timezone": Kind(lambda value: [value.utcoffset(None), value.tzname(None)]),
    "re.Pattern": Kind(_attributes("pattern flags").parts, lambda _, *parts: sys.modules["re"].compile(*parts)),
    "array.array": Kind(lambda value: [value.typecode, value.tobytes()]),
    "uuid.UUID": _TEXT,
    "pathlib.PosixPath": _TEXT,
    "pathlib.PurePosixPath": _TEXT,
    "numpy.ndarray": Kind(_array_parts, _array),
    "numpy.generic": Kind(lambda value: _array_parts(value[...]), lambda *parts: _array(*parts)[()]),
    "numpy.dtype": Kind(lambda value: [value.str]),
}

_SIMPLE_CLASSES: tuple[type, ...] = (object, type(None), bool, int, float, complex, str, bytes, list)
_ERRORS: list[type] = [
    kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, Exception)
]
_BUILT_IN = {kind.__name__: kind for kind in (*_SIMPLE_CLASSES, *_ERRORS)}


def kind_of(value: Any) -> str | None:
    """Name the first of `KINDS` that `value` is an instance of. No value can be of a module that is not loaded."""
    return next((name for name in KINDS if isinstance(value, _loaded(name) or ())), None)


def name_of_class(kind: type) -> str | None:
    """Name a class that may itself cross as a value."""
    if _BUILT_IN.get(kind.__name__) is kind:
        return kind.__name__
    return next((name for name in KINDS if _loaded(name) is kind), None)


def class_named(name: str) -> Any:
    """Undo `name_of_class`. Any other name is a KeyError."""
    if name not in KINDS:
        return _BUILT_IN[name]
    module, _, own = name.rpartition(".")
    return getattr(importlib.import_module(module), own)


def _loaded(name: str) -> Any:
    module, _, own = name.rpartition(".")
    return getattr(sys.modules.get(module), own, None)
