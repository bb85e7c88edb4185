"""Chat messages in a row of a user's file."""

from caft.reading.records import Record

Message = dict[str, str]


def messages_in(record: Record, field: str, role_of_text: str | None) -> list[Message]:
    """With a `role_of_text`, a plain text is taken as one message of that role."""
    value = record.fields.get(field)
    if role_of_text and not isinstance(value, list):
        return [{"role": role_of_text, "content": record.text(field)}]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise record.fault(field, "must be a list of messages, each with a role and a content")
    parts = [Record(message, f"{record.where}, in {field!r}") for message in value]
    return [{"role": part.text("role"), "content": part.text("content")} for part in parts]
