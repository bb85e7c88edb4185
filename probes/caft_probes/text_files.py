"""Pairs of texts, and texts alone, from a user's file."""

from itertools import chain
from pathlib import Path

from caft.errors import CaftError
from caft.models.texts import Located, Text
from caft.reading import Record, read_records, read_text
from caft.reading.messages import messages_in
from caft.training.conversations import read_conversations

PAIR_FIELDS = (("with", "without"), ("positive", "negative"), ("chosen", "rejected"))


def read_pairs(path: str) -> list[tuple[Located, Located]]:
    """A row has `with` and `without`, each a string or a chat, or else each a reply to the row's `prompt`."""
    pairs = [_pair(record) for record in read_records(path)]
    if not pairs:
        raise CaftError(f"{path} holds no pairs")
    return pairs


def read_texts(path: str) -> list[Located]:
    """A .txt file has a text on each line. In any other, the rows are all texts, all pairs or all conversations."""
    texts = _lines(path) if path.lower().endswith((".txt", ".txt.gz")) else _rows(path)
    if not texts:
        raise CaftError(f"{path} holds no texts")
    return texts


def _lines(path: str) -> list[Located]:
    lines = enumerate(read_text(path).split("\n"), 1)
    return [Located(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _rows(path: str) -> list[Located]:
    """The first row says which kind they are."""
    records = read_records(path)
    first = next(records, None)
    if first is None:
        return []
    if _pair_fields(first):
        return [text for record in chain([first], records) for text in _pair(record)]
    if first.has("messages") or first.has("prompt") or first.has("completion"):
        return _chats(path)
    if first.has("text"):
        return [Located(record.text("text"), record.where) for record in chain([first], records)]
    raise _lacks(first, "`text`, or `messages`, or `prompt` and `completion`, or `with` and `without`")


def _chats(path: str) -> list[Located]:
    """Each reply that supervised training would learn gives a chat, which ends with it."""
    if not Path(path).is_file():
        raise CaftError(f"{path}: conversations are read twice, so they must come from a file and not from a pipe")
    return [
        Located([*turn.messages, {"role": "assistant", "content": turn.reply}], conversation.where)
        for conversation in read_conversations(path)
        for turn in conversation.turns
    ]


def _pair(record: Record) -> tuple[Located, Located]:
    found = _pair_fields(record)
    if not found:
        raise _lacks(record, ", or ".join(f"`{first}` and `{second}`" for first, second in PAIR_FIELDS))
    if len(found) > 1:
        one, other = ("/".join(fields) for fields in found[:2])
        raise CaftError(f"{record.where}: a row holds one pair, and this has fields of both {one} and {other}")
    first, second = (Located(_side(record, field), f"{record.where}, in {field!r}") for field in found[0])
    return first, second


def _pair_fields(record: Record) -> list[tuple[str, str]]:
    return [fields for fields in PAIR_FIELDS if any(map(record.has, fields))]


def _side(record: Record, field: str) -> Text:
    if not record.has("prompt"):
        is_chat = isinstance(record.fields.get(field), list)
        return messages_in(record, field, None) if is_chat else record.text(field)
    prompt = messages_in(record, "prompt", "user")
    messages = messages_in(record, field, "assistant")
    if not messages:
        raise record.fault(field, "holds no messages")
    if messages[0]["role"] == "assistant":
        return prompt + messages
    # Many preference data sets give two whole chats, and repeat their prompt beside them.
    if not all(message in messages for message in prompt):
        raise record.fault(field, "must be a reply to `prompt`, or a whole chat that holds it")
    return messages


def _lacks(record: Record, needed: str) -> CaftError:
    return CaftError(f"{record.where}: a row needs {needed}, and this has {', '.join(record.fields) or 'no fields'}")
