"""Calls between the process that holds an answer and the process that holds the hidden tests.

Only data reaches the tests. Ordinary values are copied, and a subclass arrives as its plain base. An instance of a
class that the problem defines, such as a list node, is rebuilt from its attributes with the receiver's own class.
Anything else stays where it is, behind a `Remote` that equals nothing. So no method that an answer wrote ever decides a
comparison. The tests are trusted, so what they hand to the answer may also be pickled.

An exception arrives as its nearest type that is built in or in the problem's setup. A test cannot use `is` on a
returned list, or `==` or `isinstance` with a class that only the answer defines. Changes that the answer makes to a
container or an array that it is given reach any test that is more than one plain `assert`.
"""

import builtins
import marshal
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, EllipsisType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from .values import KINDS, class_named, kind_of, name_of_class

MAX_MESSAGE_BYTES = 64 * 2**20

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, EllipsisType})
_SCALAR_BASES: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
}
_NEVER_COPIED = (FunctionType, MethodType, BuiltinFunctionType, partial, Iterator)
"""Using one of these must act on the original."""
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
        """Whether changes that a callee makes to a container that it is given reach the caller."""
        self.guarded = guarded
        self.copies: dict[int, tuple[Any, int]] = {}
        """Each object that came pickled is kept here by its id, with the handle of its original."""
        self._descriptor = descriptor
        self._operations = {name: _OPERATIONS[name] for name in ("call", "iter", "next")} if guarded else _OPERATIONS

    def ask(self, operation: str, handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        serializer = _Serializer(self)
        arguments = [*args, *kwargs.values()]
        self._send(("ask", operation, handle, list(kwargs), self.copy_back, serializer.pack(arguments)))
        kind, *contents = self.serve()
        if kind == "raise":
            error = (self.namespace if contents[0] in self.classes else vars(builtins)).get(contents[0])
            known = isinstance(error, type) and issubclass(error, Exception)
            raise error.__new__(error, contents[1]) if error and known else Disconnected
        result, *changed = serializer.unpack(contents[0])
        for argument, new in zip(arguments, changed if self.copy_back else (), strict=False):
            _overwrite(argument, new)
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
                bases = type(error).__mro__
                base = next(kind for kind in bases if kind.__module__ == "builtins" or kind.__name__ in self.classes)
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


def _overwrite(container: Any, new: Any) -> None:
    """Give an argument the contents that the callee left in its copy."""
    if isinstance(container, list | bytearray):
        container[:] = new
    elif isinstance(container, deque):
        container.clear()
        container.extend(new)
    elif isinstance(container, dict | set):
        container.clear()
        container.update(new)
    elif kind_of(container) == "numpy.ndarray" and container.flags.writeable and container.shape == new.shape:
        container[...] = new


def _slots_of(instance: Any) -> list[str]:
    members = [item for kind in type(instance).__mro__ for item in vars(kind).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _attributes_of(instance: Any) -> dict[str, Any]:
    if not hasattr(instance, "__slots__"):
        return vars(instance)
    filled = {name: getattr(instance, name) for name in _slots_of(instance) if hasattr(instance, name)}
    return getattr(instance, "__dict__", {}) | filled


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    slots = _slots_of(instance) if hasattr(instance, "__slots__") else ()
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value


class _Serializer:
    """The values of one call and its reply. Instances sit in a flat table, so that long chains and cycles fit."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._instances: list[Any] = []
        self._places: dict[int, int] = {}

    def pack(self, values: list[Any]) -> tuple[Any, list[tuple[str, Any]]]:
        packed = [self._encode(value) for value in values]
        # Encoding an instance's attributes can lengthen the table while this loop walks it.
        return packed, [(type(item).__name__, self._encode(_attributes_of(item))) for item in self._instances]

    def unpack(self, contents: tuple[Any, list[tuple[str, Any]]]) -> list[Any]:
        packed, table = contents
        if not table and not self._instances:
            return [self._decode(value) for value in packed]
        for name, _ in table[len(self._instances) :]:
            self._place(object.__new__(self._problems_class(name)))
        for instance, (_, attributes) in zip(self._instances, table, strict=True):
            _set_attributes(instance, self._decode(attributes))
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
        if kind is dict:
            return "dict", self._encode(list(value)), self._encode(list(value.values()))
        if kind is Remote:
            return "yours", value._handle
        return self._as_the_problems(value) or self._as_ordinary(value) or self._as_object(value)

    def _as_the_problems(self, value: Any) -> tuple[Any, ...] | None:
        """Encode one of the classes that the problem defines, or an instance of one."""
        classes, name = self._link.classes, type(value).__name__
        if isinstance(value, type):
            return ("class", value.__name__) if value.__name__ in classes else None
        if name not in classes:
            return None
        if isinstance(value, Enum):
            return "member", name, self._encode(value.value)
        if isinstance(value, tuple):
            return "record", name, self._encode([*value])
        is_of_a_base = kind_of(value) or isinstance(value, tuple(_SCALAR_BASES))
        return None if is_of_a_base else ("instance", self._place(value))

    def _as_ordinary(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, type):
            return ("type", name) if (name := name_of_class(value)) else None
        if name := kind_of(value):
            with suppress(TypeError):
                return "value", name, [self._encode(part) for part in KINDS[name].parts(value)]
        return next((("plain", plain(value)) for base, plain in _SCALAR_BASES.items() if isinstance(value, base)), None)

    def _as_object(self, value: Any) -> tuple[Any, ...]:
        """A copy that comes back is taken for its original."""
        link = self._link
        if id(value) in link.copies:
            return "yours", link.copies[id(value)][1]
        link.exported.append(value)
        handle = len(link.exported) - 1
        if link.guarded and not isinstance(value, _NEVER_COPIED):
            import pickle  # Few runs need it, and every run would pay for the memory that it takes.

            with suppress(pickle.PicklingError, TypeError, AttributeError):
                return "pickled", handle, pickle.dumps(value)
        return "mine", handle, [name for name, member in vars(type(value)).items() if callable(member)]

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
            case "value", name, parts if name in KINDS:
                return KINDS[name].build(class_named(name), *self._decode(parts))
            case "type", name:
                return class_named(name)
            case "class", name:
                return self._problems_class(name)
            case "member", name, value:
                kind = self._problems_class(name)
                return kind(self._decode(value)) if issubclass(kind, Enum) else self._decode(value)
            case "record", name, items:
                kind = self._problems_class(name)
                return tuple.__new__(kind if issubclass(kind, tuple) else tuple, self._decode(items))
            case "pickled", handle, data if not self._link.guarded:
                import pickle

                copy = pickle.loads(data)
                self._link.copies[id(copy)] = copy, handle
                return copy
        raise Disconnected

    def _problems_class(self, name: str) -> Any:
        """The answer's process lacks the classes of the problem's helpers, and gets a bare one for each."""
        if name not in self._link.classes:
            raise Disconnected
        kind = self._link.namespace.get(name)
        return kind if isinstance(kind, type) else type(name, (), {})
