"""Reading the residual stream of a user's own model, with plain forward hooks, and leaving the model as it was.

Training often follows in the same process, so nothing here imports nnsight, which wraps `Tensor.backward` for good.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from caft.errors import CaftError
from caft.models.quantised import without_repacking
from caft.models.texts import Encoded
from caft.models.user_model import check_runs_plainly, without_dropout
from caft.progress import showing
from caft.removal.anatomy import find_decoder, language_model, reading_streams

TOKENS_AT_ONCE = 2048


class _AllRead(Exception):
    """It ends a forward pass after the last block that is wanted."""


@torch.no_grad()
def read_streams(
    model: nn.Module,
    texts: Sequence[Encoded],
    blocks: Sequence[int],
    keep: Callable[[int, Tensor], Tensor] = lambda _block, states: states,
) -> dict[int, list[Tensor]]:
    """Give each block's output for each text, as [positions, width] in float32 on the CPU.

    `keep` takes a block and one text's states there, and gives what is to be kept of them.
    """
    check_runs_plainly(model, advice="read the stream as the model writes it")
    found: dict[tuple[int, Encoded], Tensor] = {}
    distinct = list(dict.fromkeys(texts))
    with without_dropout(model), without_repacking(model), showing() as report:
        for batch in _batches(distinct):
            report("reading texts", len(found) // len(blocks), len(distinct))
            for block, streams in _run(model, batch, blocks).items():
                for text, stream in zip(batch, streams, strict=True):
                    found[block, text] = keep(block, _states_of(text, stream, block))
    return {block: [found[block, text] for text in texts] for block in blocks}


def _batches(texts: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    """Texts of like length go together. With its padding, a batch of several has at most TOKENS_AT_ONCE tokens."""
    waiting = sorted(texts, key=lambda text: len(text.tokens), reverse=True)
    start = 0
    while start < len(waiting):
        size = max(1, TOKENS_AT_ONCE // len(waiting[start].tokens))
        yield waiting[start : start + size]
        start += size


def _run(model: nn.Module, batch: list[Encoded], blocks: Sequence[int]) -> dict[int, Tensor]:
    """Padding goes on the right, whatever the tokenizer's habit: there it moves no position, and no token sees it."""
    decoder, layers = find_decoder(model)
    device = language_model(model).get_input_embeddings().weight.device
    rows = [torch.tensor(text.tokens, device=device) for text in batch]
    ids = pad_sequence(rows, batch_first=True)
    attention = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)

    def stop(*_: Any) -> None:
        raise _AllRead

    with (
        # Some models' next block changes its input in place.
        reading_streams(model, blocks, lambda _, stream: stream.clone()) as streams,
        layers[max(blocks)].register_forward_hook(stop),
        torch.compiler.set_stance("force_eager"),  # Code that was compiled earlier would skip the hooks.
        suppress(_AllRead),
    ):
        decoder(input_ids=ids, attention_mask=attention, use_cache=False)
    return streams


def _states_of(text: Encoded, stream: Tensor, block: int) -> Tensor:
    states = stream[text.first : len(text.tokens)].to("cpu", torch.float32, copy=True)
    if not states.isfinite().all():
        advice = ": load the model in bfloat16 or float32" if stream.dtype == torch.float16 else ""
        raise CaftError(f"the output of block {block} holds NaN or infinity{advice}")
    return states
