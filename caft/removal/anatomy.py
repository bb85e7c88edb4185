"""Finding the parts of any transformers causal language model, by their shape, and reading its residual stream."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import CaftError

_ROWS, _TOKENS = 2, 3


def language_model(model: nn.Module) -> Any:
    """Find the transformers model that generates text, inside any peft or torch.compile wrapper."""
    for module in model.modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
            return module
    raise CaftError(f"{type(model).__name__} holds no transformers model")


def text_config(model: nn.Module) -> Any:
    return language_model(model).config.get_text_config()


def find_decoder(model: nn.Module) -> tuple[Any, nn.ModuleList]:
    """Find the module that turns token ids into final hidden states, and its blocks."""
    embeddings = language_model(model).get_input_embeddings()
    depth = text_config(model).num_hidden_layers
    for module in model.modules():
        if any(child is embeddings for child in module.children()):
            for child in module.children():
                if isinstance(child, nn.ModuleList) and len(child) == depth:
                    return module, child
    raise CaftError(f"cannot find the decoder blocks of {type(language_model(model)).__name__}")


def stream_of(output: Any) -> Tensor:
    """A block returns the residual stream alone, or first in a tuple."""
    stream = output if isinstance(output, Tensor) else output[0]
    if stream.ndim != 3:
        raise CaftError(
            f"this model's blocks give {list(stream.shape)}, and not one residual stream of [batch, tokens, width]. "
            "Several streams, as Gemma 3n has, can be neither edited nor read"
        )
    return stream


def with_stream(output: Any, stream: Tensor) -> Any:
    """Give a block's `output` with `stream` in place of its own."""
    return stream if isinstance(output, Tensor) else (stream, *output[1:])


@contextmanager
def reading_streams(
    model: nn.Module, blocks: Iterable[int], keep: Callable[[int, Tensor], Tensor], *, first: bool = False
) -> Iterator[dict[int, Tensor]]:
    """Yield a dict in which each forward pass leaves `keep(block, stream)` for each of `blocks`.

    With `first`, the stream is read before the hooks that are on the model already, and so before any removal.
    """
    kept: dict[int, Tensor] = {}

    @torch.compiler.disable
    def read(block: int, _module: nn.Module, _args: Any, output: Any) -> None:
        # A block that checkpointing runs again must repeat the same operations, though nothing is kept of them.
        value = keep(block, stream_of(output))
        if not is_in_backward():
            kept[block] = value

    layers = find_decoder(model)[1]
    with ExitStack() as undo:
        for block in blocks:
            undo.enter_context(layers[block].register_forward_hook(partial(read, block), prepend=first))
        yield kept


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def cache_among(values: Any) -> Any:
    """Find the cache among a forward pass's arguments or outputs, whatever this transformers calls it."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


def is_recurrent(config: Any) -> bool:
    """Say whether some of the blocks have a gated delta rule in the place of attention, as Qwen3.5's do."""
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


@torch.no_grad()
def check_takes_a_removal(model: nn.Module, blocks: Sequence[int]) -> None:
    """Try whether `blocks` hand on one residual stream, which is all that a removal can edit.

    The model may have no weights. If it then cannot be run, that is left to be found when it has them.
    """
    decoder, layers = find_decoder(model)
    device = language_model(model).get_input_embeddings().weight.device
    if device.type == "meta" and is_recurrent(text_config(model)):
        return  # Its GPU kernels would be launched on tensors that have no memory.
    shapes: dict[int, list[Any]] = defaultdict(list)

    def note(block: int, _module: nn.Module, _args: Any, output: Any) -> None:
        stream = output[0] if isinstance(output, tuple | list) else output
        shapes[block].append(list(stream.shape) if isinstance(stream, Tensor) else type(stream).__name__)

    ran = False
    with ExitStack() as undo, suppress(*([Exception] if device.type == "meta" else [])):
        for block in blocks:
            undo.enter_context(layers[block].register_forward_hook(partial(note, block)))
        # Without a cache, transformers reads the positions' values, which a model without weights does not have.
        decoder(input_ids=torch.ones(_ROWS, _TOKENS, dtype=torch.long, device=device), use_cache=device.type == "meta")
        ran = True
    stream = [_ROWS, _TOKENS, text_config(model).hidden_size]
    for block in blocks:
        if shapes[block] != [stream] and (ran or shapes[block]):
            gave = " and ".join(map(str, shapes[block])) or "nothing"
            raise CaftError(
                f"{type(language_model(model)).__name__} cannot take a removal: in a trial its block {block} gave "
                f"{gave}, and not one residual stream of {stream}"
            )
