"""Chat messages, from any of the forms that people write to the one that chat templates take."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from caft.errors import CaftError
from caft.reading.records import Record

Message = dict[str, Any]
"""A message has a `role` and a text as its `content`. Other keys, such as `tool_calls`, are for the chat template."""
Tools = Sequence[Mapping[str, Any]]
"""Each tool is a JSON schema, as in OpenAI's API."""

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def read_messages(value: Any, where: str) -> list[Message]:
    """Check and copy a list of messages. A fault names `where` they are."""
    if not is_chat(value):
        raise CaftError(
            f"{where} must be a list of messages, each with a role and a content, not {reprlib.repr(value)}"
        )
    return [
        _message(message, f"{where} must be a list of messages, and in its message {number}")
        for number, message in enumerate(value, 1)
    ]


def is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value)


def messages_in(record: Record, field: str, role_of_text: str | None = None) -> list[Message]:
    """With a `role_of_text`, a plain text is taken as one message of that role."""
    value = record.unpadded(field)
    if isinstance(value, dict):
        value = [value]
    elif role_of_text and not isinstance(value, list):
        value = [{"role": role_of_text, "content": record.text(field)}]
    return read_messages(value, f"{record.where}: field {field!r}")


def early_messages_in(record: Record, field: str, role_of_text: str) -> list[Message]:
    """Earlier releases took just each role and content, as they were written."""
    value = record.fields.get(field)
    given = value if isinstance(value, list) else [{"role": role_of_text, "content": record.text(field)}]
    return [{key: Record(message, record.where).text(key) for key in ("role", "content")} for message in given]


def tools_in(record: Record) -> Tools:
    field = "tools" if record.has("tools") else "functions"
    tools = _parsed(record.unpadded(field) or [])
    if not is_chat(tools) or not all(isinstance(_as_function(tool)["function"].get("name"), str) for tool in tools):
        raise record.fault(field, "must be a list of JSON schemas, each with a function's name")
    return tuple(map(_as_function, tools))


def check_characters(text: str, where: str) -> None:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise CaftError(f"{where}: it holds {text[error.start]!a}, which is half of a character") from None


def _message(given: Mapping[str, Any], where: str) -> Message:
    keys = {} if given.get("role") else _SHAREGPT_KEYS
    message = {keys.get(key, key): value for key, value in given.items() if value is not None}
    role = Record(message, where).text("role").strip().lower()
    if role == "function_call":  # ShareGPT gives a call a role of its own.
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        message = {"content": ""} | message | {"tool_calls": _calls(_parsed(calls), where)}
    if isinstance(parts := message.get("content"), list):
        if not all(map(_is_text, parts)):
            raise CaftError(f"{where}: a part of the content is not text: {reprlib.repr(parts)}")
        message["content"] = "".join(part["text"] for part in parts)
    return message | {"role": _ROLES.get(role, role), "content": Record(message, where).text("content")}


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _calls(given: Any, where: str) -> list[dict[str, Any]]:
    """OpenAI's files hold a call's arguments as JSON text, and chat templates take them as an object."""
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = _as_function(call)["function"] if isinstance(call, Mapping) else {}
        arguments = _parsed(function.get("arguments") or {})
        if not isinstance(function.get("name"), str) or not isinstance(arguments, Mapping):
            raise CaftError(f"{where}: a tool call needs a name, and arguments in JSON, not {reprlib.repr(call)}")
        calls.append(_as_function(call) | {"function": function | {"arguments": arguments}})
    return calls


def _as_function(value: Mapping[str, Any]) -> dict[str, Any]:
    """Tools and calls are also written bare, without the wrapping that templates look for."""
    if isinstance(value.get("function"), dict):
        return dict(value)
    return {"type": "function", "function": dict(value)} | ({"id": value["id"]} if "id" in value else {})


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
