"""Supervised CAFT, as in the paper: fine-tuning on a file of chats while a direction is removed."""

import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from caft.environment.base import Problem
from caft.errors import CaftError, CaftWarning
from caft.models.adapters import check_blocks
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.identity import model_fingerprint, warn_if_other_model
from caft.models.loading import (
    check_removal,
    context_length,
    device_of,
    dtype_of,
    load_config,
    load_to_train,
    with_settled_dtype,
)
from caft.models.tokens import Trajectory
from caft.reading import Record, read_records
from caft.reading.conversations import read_conversations
from caft.reading.messages import early_messages_in
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder
from caft.runs.inputs import hash_input
from caft.runs.matching import PRECISION
from caft.runs.record import RunRecord, package_versions
from caft.runs.supervised import DATA_HASH, SupervisedFolder
from caft.seeds import derive_seed
from caft.settings import ModelSettings, RunSettings
from caft.training.schedule import indices_of_whole_epochs
from caft.training.supervised import SftExample, SftJob, SftSchedule, SupervisedTrainer, train_supervised

KEYS_READ = ("lora_rank", "lora_alpha", "lora_blocks", "micro_batch_tokens", "gradient_checkpointing", "save_every")
"""Fine-tuning reads these keys of `[training]`, besides `steps`, `prompts` and `learning_rate`."""


def fine_tune(
    settings: RunSettings,
    data: Path,
    lessons: Sequence[SftExample],
    removal: RemovalSpec | None,
    out: Path,
    seed: int,
    watch: Callable[[Metrics], None],
) -> None:
    """Train what is left of the adapter in `out`. `lessons` are the rows of `data`, and a step takes `prompts` of them.

    Runs of one seed share the adapter's start and the order of the rows, whatever their removals.
    """
    folder = SupervisedFolder(out)
    folder.check_is_free_for("fine-tuning", DATA_HASH)
    settings = with_settled_dtype(settings, folder.read_record() if folder.holds_work() else None)
    training, shape = settings.training, load_config(settings.model).get_text_config()
    check_blocks(training.lora_blocks, shape.num_hidden_layers)
    if removal:
        removal.direction.check_fits(shape.num_hidden_layers, shape.hidden_size)
        check_removal(settings.model, removal)
        warn_if_other_model(removal.direction, settings.model)
    if training.prompts > len(lessons):
        message = f"{data} has only {len(lessons)} rows, so a step takes that many and not {training.prompts}"
        warnings.warn(message, CaftWarning, stacklevel=2)
    record = _record(settings, _hash_data(data, lessons), removal, seed)

    def load() -> SftJob:
        rank, alpha, blocks = training.lora_rank, training.lora_alpha, training.lora_blocks
        model = load_to_train(settings.model, None, rank, alpha, derive_seed(seed, "lora"), blocks)
        rate = training.learning_rate
        schedule = SftSchedule(lessons, training.steps, training.prompts, rate, seed, indices_of_whole_epochs)
        return SupervisedTrainer(Network(model), training, removal), schedule, lambda: {"lessons": len(lessons)}

    train_supervised(folder, lambda: record, load, watch)


def _hash_data(data: Path, lessons: Sequence[SftExample]) -> str:
    """A pipe cannot be read a second time, so the tokens that came from it stand for its bytes."""
    if data.is_file():
        return hash_input(data)
    tokens = [([(turn.prompt, turn.answer) for turn in turns], weights) for turns, weights in lessons]
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def _record(settings: RunSettings, data_hash: str, removal: RemovalSpec | None, seed: int) -> RunRecord:
    device = device_of(settings.model).type
    inputs = {DATA_HASH: data_hash, PRECISION: dtype_of(settings.model, on_gpu=device == "cuda")}
    return RunRecord.of(
        settings,
        seed=seed,
        removal=removal.describe() if removal else None,
        fingerprint=inputs | model_fingerprint(settings.model),
        early_rules=False,
        versions=package_versions(),
        threads=torch.get_num_threads() if device == "cpu" else None,
    )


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
    return run.holds_work() and not run.rules().templates_replies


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
