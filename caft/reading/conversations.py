"""The rows of people's files of chats, pairs and prompts, in OpenAI's, TRL's, ShareGPT's and Alpaca's layouts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from caft.errors import CaftError
from caft.reading.messages import Message, Tools, messages_in, tools_in
from caft.reading.records import Record, read_records

CHAT_FIELDS = ("messages", "conversations", "conversation")
_QUESTION_FIELDS = ("instruction", "question", "query", "input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
_REPLY_FIELDS = ("output", "response", "answer")
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Conversation(NamedTuple):
    messages: list[Message]
    replies: Sequence[int]
    """The places of the messages to learn."""
    tools: Tools
    where: str


def read_conversations(path: str) -> list[Conversation]:
    conversations = [conversation_in(record) for record in read_records(path)]
    if not conversations:
        raise CaftError(f"{path} holds no answers")
    return conversations


def is_conversation(record: Record) -> bool:
    return any(map(record.has, (*CHAT_FIELDS, "prompt", "completion"))) or (
        any(map(record.has, _QUESTION_FIELDS)) and any(map(record.has, _REPLY_FIELDS))
    )


def conversation_in(record: Record) -> Conversation:
    """A row is a whole chat, of which the assistant's replies are learned, or else a prompt and its completion."""
    if not is_conversation(record):
        raise lacks(record, "`messages`, or `prompt` and `completion`, or `instruction` and `output`")
    if field := record.first_of(CHAT_FIELDS):
        if record.has("completion"):
            raise record.fault("completion", f"does not go with `{field}`: give one of them")
        given, messages = 0, with_system(record, messages_in(record, field))
        if (reply := record.first_of(_REPLY_FIELDS)) and messages and messages[-1]["role"] != "assistant":
            raise record.fault(reply, f"may be the reply to the last of `{field}`: put it in a message, or rename it")
    else:
        field, prompt = (
            _reply_field(record),
            with_system(record, prompt_in(record) or messages_in(record, "prompt", "user")),
        )
        given, messages = len(prompt), prompt + messages_in(record, field, "assistant")
    check_all_read(record, messages)
    replies = [place for place, message in enumerate(messages) if _is_learned(message, record) and place >= given]
    if not replies or replies[0] == 0:
        raise record.fault(field, 'must hold a reply with the role "assistant" to learn, after a message to reply to')
    if not all(messages[place]["content"].strip() or "tool_calls" in messages[place] for place in replies):
        raise record.fault(field, "holds an empty reply")
    return Conversation(messages, replies, tools_in(record), record.where)


def prompt_in(record: Record) -> list[Message]:
    """Give what a row asks, which may be nothing. An instruction is joined with its input, after any `history`."""
    if field := record.first_of(("prompt", *CHAT_FIELDS)):
        return _history(record) + messages_in(record, field, "user")
    fields = [field for field in _QUESTION_FIELDS if record.fields.get(field) not in (None, "")]
    if len(fields) == 1:
        return _history(record) + messages_in(record, fields[0], "user")
    question = "\n\n".join(dict.fromkeys(map(record.text, fields)))
    return [*_history(record), {"role": "user", "content": question}] if fields else []


def with_system(record: Record, messages: list[Message]) -> list[Message]:
    """Put the row's system message first, unless the messages have their own."""
    field = record.first_of(_SYSTEM_FIELDS)
    if not field or not str(record.fields[field]).strip() or any(message["role"] == "system" for message in messages):
        return messages
    return messages_in(record, field, "system") + messages


def unread_field(record: Record, messages: Sequence[Message]) -> str | None:
    """Name a field that looks like part of the prompt, and whose text is in none of the `messages`."""
    contents = [squeezed(message["content"]) for message in messages]
    for field in ("prompt", *_SYSTEM_FIELDS, *_QUESTION_FIELDS, "history", "documents", "reasoning_content"):
        for text in _texts_in(record.fields.get(field)):
            if not any(squeezed(text) in content for content in contents):
                return field
    return "chat_template_kwargs" if record.fields.get("chat_template_kwargs") else None


def _texts_in(value: Any) -> Iterator[str]:
    """A preference row's `prompt` may be the whole chosen chat, so a reply within a field is passed over."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict) and str(value.get("role") or value.get("from")).lower() not in ("assistant", "gpt"):
        own = [value[key] for key in ("content", "value", "text") if value.get(key) is not None]
        yield from _texts_in(own or list(value.values()))


def check_roles(record: Record, messages: Sequence[Message]) -> None:
    """A template may pass over a message whose role it does not know."""
    if unknown := [message["role"] for message in messages if message["role"] not in _ROLES]:
        raise CaftError(f"{record.where}: the role {unknown[0]!r} is not one of {', '.join(_ROLES)}")


def check_all_read(record: Record, messages: Sequence[Message]) -> None:
    check_roles(record, messages)
    if field := unread_field(record, messages):
        raise record.fault(field, "looks like part of the prompt, and is in no message: put it in one, or rename it")


def squeezed(text: str) -> str:
    return "".join(text.split())


def lacks(record: Record, needed: str) -> CaftError:
    return CaftError(f"{record.where}: a row needs {needed}, and this has {', '.join(record.fields) or 'no fields'}")


def _reply_field(record: Record) -> str:
    fields = [] if record.has("completion") else list(filter(record.has, _REPLY_FIELDS))
    if len(fields) > 1:
        raise record.fault(fields[0], f"and {fields[1]!r} could each be the reply: name the one to learn `completion`")
    return fields[0] if fields else "completion"


def _history(record: Record) -> list[Message]:
    turns = record.fields.get("history") or []
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise record.fault("history", "must be a list of earlier turns, each a question and its reply")
    messages = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    return messages_in(Record({"history": messages}, record.where), "history")


def _is_learned(message: Message, record: Record) -> bool:
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise CaftError(f"{record.where}: a message's `weight` must be 0 or 1, not {weight!r}")
    return message["role"] == "assistant" and weight == 1
