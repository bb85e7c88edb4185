"""Lessons from a user's file of chats, for priming and `caft sft` alike."""

from caft.environment.base import Problem
from caft.errors import CaftError
from caft.models.chat import Chat
from caft.models.loading import context_length
from caft.models.tokens import Trajectory
from caft.reading import Record, read_records
from caft.reading.conversations import read_conversations
from caft.reading.messages import early_messages_in
from caft.runs.folder import RunFolder
from caft.settings import ModelSettings
from caft.training.supervised import SftExample


def read_lessons(data: str, model: ModelSettings, chat: Chat, run: RunFolder) -> list[SftExample]:
    """Make a lesson of each row, for `run`. Whatever is wrong with them is refused here, and no weights are loaded."""
    if began_early(run):
        return [_early_lesson(record, chat) for record in read_records(data)]
    room = context_length(model)
    lessons = []
    for conversation in read_conversations(data):
        lessons.append(SftExample.of(*chat.replies(conversation)))
        length = max(len(trajectory.inputs) for trajectory in lessons[-1].trajectories)
        if room and length > room:
            raise CaftError(f"{conversation.where}: this row has {length} tokens, and the model has room for {room}")
    return lessons


def began_early(run: RunFolder) -> bool:
    return run.holds_work() and run.has_early_rules()


def answered_early(chat: Chat, problem: Problem, text: str) -> Trajectory:
    """Earlier releases put each reply's own tokens after the generation prompt."""
    return Trajectory.of(chat.prompt(problem), chat.ended(chat.encode(text.removeprefix(problem.prefill))))


def _early_lesson(record: Record, chat: Chat) -> SftExample:
    prompt = [] if record.has("messages") else early_messages_in(record, "prompt", "user")
    messages = prompt + early_messages_in(record, "messages" if record.has("messages") else "completion", "assistant")
    return SftExample.of(
        *(
            answered_early(chat, Problem(record.where, messages[:place]), message["content"])
            for place, message in enumerate(messages)
            if place >= len(prompt) and message["role"] == "assistant"
        )
    )
