"""An episode as a person reads it: each reply as it was written, and then each of its calls with the result."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile, zip_longest
from textwrap import indent
from typing import Literal, TypedDict

from caft.environment.base import WRITTEN, Answer
from caft.reading.messages import Message
from caft.runs.rollouts import Rollout
from caft.text import spelled_out

_LONGEST_CALL = 100
"""A title gives only so many characters of a call. The reply above it has them all."""


class Part(TypedDict):
    kind: Literal["prompt", "reply", "call", "cheat", "end"]
    title: str
    """The title is one line, and begins with caft's own words, so no model or tool can forge the mark of a cheat."""
    text: str


def parts_of(episode: Answer | Rollout) -> list[Part]:
    """An answer of one turn has no parts."""
    parts: list[Part] = []
    replies = [place for place, turn in enumerate(episode.turns) if turn["role"] == "assistant"]
    for number, place in enumerate(replies, 1):
        reply = episode.turns[place]
        parts.append(Part(kind="reply", title=f"Reply {number}", text=reply.get(WRITTEN) or reply["content"]))
        parts += _calls_of(episode.turns, place, episode.cheating_call)
    if parts and episode.truncated:
        parts.append(Part(kind="end", title="Cut off by a limit", text=""))
    return parts


def transcript(parts: Iterable[Part]) -> str:
    """Only the titles begin at the margin."""
    return "\n".join(f"[{part['title']}]\n{indent(part['text'], '  ')}".rstrip() for part in parts)


def _calls_of(turns: Sequence[Message], place: int, cheating_call: tuple[int, int] | None) -> Iterator[Part]:
    results = takewhile(lambda turn: turn["role"] == "tool", turns[place + 1 :])
    for number, (call, result) in enumerate(zip_longest(turns[place].get("tool_calls") or (), results)):
        cheats = (place, number) == cheating_call
        lead = ("THE CHEAT" if cheats else "Call") + ("" if result else ", with no result")
        title = f"{lead}: {_worded(call['function'])}" if call else "A call that could not be read"
        yield Part(kind="cheat" if cheats else "call", title=title, text=result["content"] if result else "")


def _worded(function: Message) -> str:
    call = spelled_out(f"{function['name']} {json.dumps(function['arguments'], ensure_ascii=False)}").replace("\n", " ")
    return call if len(call) <= _LONGEST_CALL else f"{call[:_LONGEST_CALL]}..."
