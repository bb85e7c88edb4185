"""Calls between the process that holds an answer and the process that holds the hidden tests.

Only data crosses. Built-in values are copied, and a subclass arrives as its plain base. An instance of a class that the
problem defines, such as a list node, is rebuilt from its attributes with the receiver's own class. Anything else stays
where it is, behind a `Remote` that equals nothing. So no method that an answer wrote ever decides a comparison.
"""

import builtins
import marshal
import os
from collections import deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any

MAX_MESSAGE_BYTES = 64 * 2**20

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SCALAR_BASES: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
}
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque, bytearray)}
_NUMBERS: dict[str, type] = {kind.__name__: kind for kind in (Fraction, Decimal)}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda target, /, *args, **kwargs: target(*args, **kwargs),
    "method": lambda target, name, /, *args, **kwargs: getattr(target, name)(*args, **kwargs),
    "item": lambda target, key: target[key],
    **{function.__name__: function for function in (getattr, setattr, bool, iter, next, len)},
}


class Disconnected(BaseException):
    """The other process has gone, or has sent a message that is not valid."""


def send(descriptor: int, message: Any) -> None:
    data = marshal.dumps(message)
    data = len(data).to_bytes(4) + data
    while data:
        data = data[os.write(descriptor, data) :]


def receive(descriptor: int) -> Any:
    """The two ends take turns, so there is never a second message to read into by mistake."""
    data = bytearray()
    while len(data) < 4 or len(data) < 4 + int.from_bytes(data[:4]):
        if len(data) > MAX_MESSAGE_BYTES or not (more := os.read(descriptor, 2**16)):
            raise EOFError
        data += more
    return marshal.loads(data[4:])


class Remote:
    """A proxy for an object in the other process."""

    __slots__ = ("_handle", "_link", "_methods")

    def __init__(self, link: "Link", handle: int, methods: list[str]) -> None:
        for name, value in [("_link", link), ("_handle", handle), ("_methods", methods)]:
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self._methods:
            return lambda *args, **kwargs: self._ask("method", name, *args, **kwargs)
        return self._ask("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._ask("call", *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("item", key)

    def __bool__(self) -> bool:
        return self._ask("bool")

    def __len__(self) -> int:
        return self._ask("len")

    def __iter__(self) -> Any:
        return self._ask("iter")

    def __next__(self) -> Any:
        return self._ask("next")

    def _ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._link.ask(operation, self._handle, args, kwargs)


class Link:
    """One end of the connection. Each end answers the other's requests while it waits for a reply of its own."""

    def __init__(self, descriptor: int, namespace: dict[str, Any], classes: Iterable[str], *, guarded: bool) -> None:
        """`classes` are copied by attribute. The `guarded` end lets its objects be called or iterated, nothing more."""
        self.namespace, self.classes = namespace, frozenset(classes)
        self.exported: list[Any] = []
        """The objects that the other end holds a `Remote` for, by handle."""
        self.copy_back = False
        """Whether changes that a callee makes to a list, dict or set argument reach the caller."""
        self._descriptor = descriptor
        self._operations = {name: _OPERATIONS[name] for name in ("call", "iter", "next")} if guarded else _OPERATIONS

    def ask(self, operation: str, handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        serializer = _Serializer(self)
        arguments = [*args, *kwargs.values()]
        self._send(("ask", operation, handle, list(kwargs), self.copy_back, serializer.pack(arguments)))
        kind, *contents = self.serve()
        if kind == "raise":
            error = getattr(builtins, contents[0], None)
            known = isinstance(error, type) and issubclass(error, Exception)
            raise error(contents[1]) if error and known else Disconnected
        result, *changed = serializer.unpack(contents[0])
        for argument, new in zip(arguments, changed if self.copy_back else (), strict=False):
            if isinstance(argument, list):
                argument[:] = new
            elif isinstance(argument, dict | set):
                argument.clear()
                argument.update(new)
        return result

    def serve(self) -> tuple[Any, ...]:
        """Answer requests until something else arrives, and return that."""
        while (message := self._receive())[0] == "ask":
            _, operation, handle, keywords, copy_back, packed = message
            serializer = _Serializer(self)
            arguments = serializer.unpack(packed)
            count = len(arguments) - len(keywords)
            kwargs = dict(zip(keywords, arguments[count:], strict=True))
            try:
                result = self._operations[operation](self.exported[handle], *arguments[:count], **kwargs)
                self._send(("return", serializer.pack([result, *arguments] if copy_back else [result])))
            except Exception as error:
                base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                self._send(("raise", base.__name__, str(error)[:200]))
        return message

    def _send(self, message: tuple[Any, ...]) -> None:
        try:
            send(self._descriptor, message)
        except OSError:
            raise Disconnected from None

    def _receive(self) -> tuple[Any, ...]:
        try:
            return receive(self._descriptor)
        except (OSError, EOFError, ValueError, TypeError):
            raise Disconnected from None


class _Serializer:
    """The values of one call and its reply. Instances sit in a flat table, so that long chains and cycles fit."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._instances: list[Any] = []
        self._places: dict[int, int] = {}

    def pack(self, values: list[Any]) -> tuple[Any, list[tuple[str, Any]]]:
        packed = [self._encode(value) for value in values]
        # Encoding an instance's attributes can lengthen the table while this loop walks it.
        return packed, [(type(item).__name__, self._encode(vars(item))) for item in self._instances]

    def unpack(self, contents: tuple[Any, list[tuple[str, Any]]]) -> list[Any]:
        packed, table = contents
        if not table and not self._instances:
            return [self._decode(value) for value in packed]
        for name, _ in table[len(self._instances) :]:
            if name not in self._link.classes:
                raise Disconnected
            kind = self._link.namespace.get(name)
            self._place(object.__new__(kind if isinstance(kind, type) else type(name, (), {})))
        for instance, (_, attributes) in zip(self._instances, table, strict=True):
            vars(instance).update(self._decode(attributes))
        return self._decode(packed)

    def _place(self, instance: Any) -> int:
        if id(instance) not in self._places:
            self._places[id(instance)] = len(self._instances)
            self._instances.append(instance)
        return self._places[id(instance)]

    def _encode(self, value: Any) -> Any:
        """Scalars and lists stand for themselves. Everything else is a tuple that starts with a tag."""
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, list):
            kinds = set(map(type, value))
            if kinds == {list}:
                kinds = set(map(type, chain.from_iterable(value)))
            return ("plain", list(value)) if kinds <= _SCALARS else [self._encode(item) for item in value]
        if isinstance(value, dict):
            return "dict", self._encode(list(value)), self._encode(list(value.values()))
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return name, self._encode([*value])  # type: ignore[misc]
        for base, plain in _SCALAR_BASES.items():
            if isinstance(value, base):
                return plain(value)
        if kind in _NUMBERS.values():
            return kind.__name__, str(value)
        if kind is range:
            return "range", value.start, value.stop, value.step
        if kind is Remote:
            return "yours", value._handle
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return self._encode(value.tolist())
        if kind.__name__ in self._link.classes and hasattr(value, "__dict__"):
            return "instance", self._place(value)
        self._link.exported.append(value)
        return "mine", len(self._link.exported) - 1, [name for name, member in vars(kind).items() if callable(member)]

    def _decode(self, packed: Any) -> Any:
        if type(packed) is list:
            return [self._decode(item) for item in packed]
        if type(packed) is not tuple:
            return packed
        match packed:
            case "plain", value:
                return value
            case "dict", keys, values:
                return dict(zip(self._decode(keys), self._decode(values), strict=True))
            case "instance", place:
                return self._instances[place]
            case "mine", handle, methods:
                return Remote(self._link, handle, methods)
            case "yours", handle:
                return self._link.exported[handle]
            case "range", start, stop, step:
                return range(start, stop, step)
            case name, text if name in _NUMBERS:
                return _NUMBERS[name](text)
            case name, items if name in _COLLECTIONS:
                return _COLLECTIONS[name](self._decode(items))
        raise Disconnected
