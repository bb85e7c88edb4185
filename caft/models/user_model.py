"""Running a model that the user has loaded, reading its residual stream, and leaving it as it was found.

Training often follows in the same process, so nothing here imports nnsight, which wraps `Tensor.backward` for good.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from caft.errors import CaftError
from caft.models.adapters import check_adapters_act_alike
from caft.models.fast.network import Network
from caft.models.loading import without_repacking
from caft.models.texts import Encoded
from caft.patching import patched
from caft.progress import showing
from caft.removal.anatomy import find_decoder, language_model, reading_streams
from caft.removal.hook import Hook
from caft.removal.weights import has_edit

TOKENS_AT_ONCE = 2048


@contextmanager
def borrowed(model: Any) -> Iterator[Network]:
    """Yield `model` as a network that takes no gradient. Its modes and its attention backend are put back after.

    The model must have passed `check_can_borrow`.
    """
    config = find_decoder(model)[0].config
    with ExitStack() as undo:
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        undo.enter_context(without_dropout(model))
        undo.enter_context(without_repacking(model))
        undo.enter_context(torch.no_grad())
        for weight in [each for each in model.parameters() if each.requires_grad]:
            undo.callback(weight.requires_grad_(False).requires_grad_, True)
        yield Network(model, join=False)


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Afterwards each module has its own mode back, which need not be its parent's."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(patched(module, training=False))
        yield


def check_can_borrow(model: Any) -> None:
    """A network runs the decoder itself, on one device, and so goes round whatever a wrapper adds to a pass."""
    if language_model(model).get_output_embeddings() is None:
        raise CaftError(f"{type(language_model(model)).__name__} has no head to write text with: load a causal model")
    if len(devices := sorted({str(weight.device) for weight in model.parameters()})) > 1:
        raise CaftError(f"the model lies on several devices ({', '.join(devices)}), and must lie on one")
    check_runs_plainly(model, advice="give the removal as `using`")


def check_runs_plainly(model: Any, advice: str) -> None:
    """Refuse a model whose decoder, run by itself, would not give what the user takes it to."""
    check_adapters_act_alike(model)
    owners = [getattr(hook, "__self__", None) for hook in find_decoder(model)[0]._forward_pre_hooks.values()]
    if has_edit(model) or any(isinstance(owner, Hook) and owner.enabled for owner in owners):
        raise CaftError(f"a removal is on this model already: leave its `with` block or pause it, and {advice}")


class _AllRead(Exception):
    """Raised to end a forward pass after the last block that is wanted."""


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
