"""A model's loss on ordinary text, which shows what training has cost it outside its task."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.models.loading import context_length, load_tokenizer, load_weights
from caft.models.templates import ChatTemplate
from caft.models.tokens import Trajectory
from caft.reading import read_records, read_text
from caft.removal.hook import Hook
from caft.settings import ModelSettings, RunSettings

WINDOW = 1024
"""The most tokens that are read together, unless the model's context is shorter."""


def windows_of(path: str, model: ModelSettings) -> list[Trajectory]:
    """Cut the file's texts into windows, in which every token but a text's first is predicted once.

    A window begins with the token before its own. In a text that begins with the tokenizer's opening token it begins
    with that instead, since some models are lost without it.
    """
    tokenizer = load_tokenizer(model)
    template, size = ChatTemplate(tokenizer, model.template), min(context_length(model) or WINDOW, WINDOW) - 1
    windows = []
    for text, where in _texts_in(path):
        tokens = template.plain(text, where) if text.strip() else ()
        for first in range(1, len(tokens), size):
            lead = tokens[0] if tokens[0] == tokenizer.bos_token_id else tokens[first - 1]
            windows.append(Trajectory.of((lead,), tokens[first : first + size]))
    if not windows:
        raise CaftError(f"{path} holds no text of two tokens or more")
    return windows


def _texts_in(path: str) -> Iterator[tuple[str, str]]:
    """Yield each text with its place."""
    if path.lower().removesuffix(".gz").endswith((".txt", ".md")):
        yield read_text(path), path
        return
    try:
        yield from ((record.text("text"), record.where) for record in read_records(path))
    except CaftError as error:
        raise CaftError(f"{error}. Give rows that have a `text`, or a plain file named .txt or .md") from None


@torch.no_grad()
def text_loss(
    settings: RunSettings, adapter: Path | None, windows: Sequence[Trajectory], watch: Callable[[int], None]
) -> float:
    """The mean loss in nats a token, with no hook. `watch` is told how many windows are done."""
    network, total, done = Network(load_weights(settings.model, adapter)), 0.0, 0
    no_removal = Hook(network.model, None)
    for indices, packed in network.passes(windows, "all", settings.training.micro_batch_tokens):
        total -= network.logprobs(packed, no_removal).double().sum().item()
        done += len(indices)
        watch(done)
    return total / sum(len(window.answer) for window in windows)
