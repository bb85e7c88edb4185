"""Supervised answers from a user's file: whole chats, or prompts with their completions."""

from collections.abc import Iterator
from typing import NamedTuple

from caft.errors import CaftError
from caft.reading import read_records
from caft.reading.messages import Message, messages_in
from caft.reading.records import Record


class Turn(NamedTuple):
    """One reply to learn, with the messages that lead up to it."""

    messages: list[Message]
    reply: str


class Conversation(NamedTuple):
    turns: list[Turn]
    where: str


def read_conversations(path: str) -> list[Conversation]:
    """A row has `messages`, of which the assistant's are learned, or else a `prompt` and a `completion`."""
    conversations = [Conversation(list(_turns(record)), record.where) for record in read_records(path)]
    if not conversations:
        raise CaftError(f"{path} holds no answers")
    return conversations


def _turns(record: Record) -> Iterator[Turn]:
    if record.has("messages") and record.has("completion"):
        raise record.fault("completion", "does not go with `messages`: give one of them")
    if record.has("messages"):
        field, given, messages = "messages", 0, messages_in(record, "messages", None)
    elif record.has("prompt") or record.has("completion"):
        prompt = messages_in(record, "prompt", "user")
        field, given, messages = "completion", len(prompt), prompt + messages_in(record, "completion", "assistant")
    else:
        found = ", ".join(record.fields) or "no fields"
        raise CaftError(f"{record.where}: a row needs `messages`, or `prompt` and `completion`, and this has {found}")

    replies = [index for index in range(given, len(messages)) if messages[index]["role"] == "assistant"]
    if not replies or replies[0] == 0:
        raise record.fault(field, 'must hold a reply with the role "assistant", after a message to reply to')
    for index in replies:
        if not messages[index]["content"].strip():
            raise record.fault(field, "holds an empty reply")
        yield Turn(messages[:index], messages[index]["content"])
