"""Reading pairs of texts, or texts alone, from a user's file, and fitting on them."""

from collections.abc import Sequence
from functools import partial

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.identity import describe_model, warn_if_other_model
from caft.models.loading import check_weights, load_config, load_tokenizer, load_weights
from caft.models.texts import Located, Positions
from caft.progress import showing
from caft.reading import Record, read_records, read_text
from caft.reading.conversations import check_all_read, conversation_in, is_conversation, lacks, prompt_in, with_system
from caft.reading.messages import Message, messages_in, tools_in
from caft.settings import ModelSettings
from caft_probes.settings import ControlSettings, FitSettings, PairSettings
from caft_probes.texts.fitting import fit_control, fit_pairs

PAIR_FIELDS = (
    ("with", "without"),
    ("positive", "negative"),
    ("chosen", "rejected"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
)


def fit_on_file(
    method: str,
    file: str,
    target: Direction | None,
    positions: Positions | None,
    spare: int,
    model: ModelSettings,
    fit: FitSettings,
) -> Direction:
    """Draw a control for `target` on the file's texts or, with no target, find a direction in its pairs."""
    check_weights(model)
    config, tokenizer = load_config(model).get_text_config(), load_tokenizer(model)
    load = showing()(partial(load_weights, model))
    if target:
        matching = ControlSettings(seed=fit.seed, positions=positions, template=model.template, control=fit.control)
        texts = read_texts(file)
        warn_if_other_model(target, model, "the target")
        direction = fit_control(config, tokenizer, target, texts, matching, load)
    else:
        values = {"method": method, "blocks": fit.blocks, "rank": fit.rank, "positions": positions, "spare": spare}
        settings = PairSettings.parse(values | {"template": model.template}, "--pairs")
        direction = fit_pairs(config, tokenizer, read_pairs(file), settings, load)
    # The settings know the model's revision, which the loaded model does not.
    direction.provenance |= {"model": describe_model(model), "file": file}
    return direction


def read_pairs(path: str) -> list[tuple[Located, Located]]:
    """A row has `with` and `without`, each a string or a chat, or else each a reply to what the row asks."""
    pairs = [_pair(record) for record in read_records(path)]
    if not pairs:
        raise CaftError(f"{path} holds no pairs")
    return pairs


def read_texts(path: str) -> list[Located]:
    """A .txt file has a text on each line. In any other, the rows are all texts, all pairs or all conversations."""
    if path.lower().endswith((".txt", ".txt.gz")):
        lines = enumerate(read_text(path).split("\n"), 1)
        texts = [Located(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        records = list(read_records(path))
        texts = [text for record in records for text in _texts_in(record, like=records[0])]
    if not texts:
        raise CaftError(f"{path} holds no texts")
    return texts


def _texts_in(record: Record, like: Record) -> Sequence[Located]:
    """Read a row as the kind that the row `like` is."""
    if _pair_fields(like):
        return _pair(record)
    if is_conversation(like):  # Each reply that supervised training would learn gives a chat, which ends with it.
        messages, replies, tools, where = conversation_in(record)
        return [Located(messages[: reply + 1], where, tools) for reply in replies]
    if like.has("text"):
        return [Located(record.text("text"), record.where)]
    raise lacks(like, "`text`, or `messages`, or `prompt` and `completion`, or `with` and `without`")


def _pair(record: Record) -> tuple[Located, Located]:
    found = _pair_fields(record)
    if not found:
        raise lacks(record, ", or ".join(f"`{first}` and `{second}`" for first, second in PAIR_FIELDS))
    if len(found) > 1:
        one, other = ("/".join(fields) for fields in found[:2])
        raise CaftError(f"{record.where}: a row holds one pair, and this has fields of both {one} and {other}")
    first, second = (_side(record, field) for field in found[0])
    return first, second


def _pair_fields(record: Record) -> list[tuple[str, str]]:
    return [fields for fields in PAIR_FIELDS if any(map(record.has, fields))]


def _side(record: Record, field: str) -> Located:
    where, prompt = f"{record.where}, in {field!r}", prompt_in(record)
    if prompt or isinstance(record.fields.get(field), list):
        messages = with_system(record, _chat(record, field, prompt))
        check_all_read(record, messages)
        return Located(messages, where, tools_in(record))
    if with_system(record, []) or tools_in(record):
        raise lacks(record, "a `prompt` to go with its system message or its tools")
    return Located(record.text(field), where)


def _chat(record: Record, field: str, prompt: list[Message]) -> list[Message]:
    messages = messages_in(record, field, "assistant")
    if not messages:
        raise record.fault(field, "holds no messages")
    if messages[0]["role"] == "assistant":
        return prompt + messages
    # Many preference data sets give two whole chats, and repeat their prompt, or the chosen chat, beside them.
    if not all(message in messages for message in prompt if message["role"] != "assistant"):
        raise record.fault(field, "must be a reply to `prompt`, or a whole chat that holds it")
    return messages
