"""Trying whether a model's blocks hand on one residual stream, which is all that a removal can edit."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import CaftError
from caft.removal.anatomy import find_decoder, is_recurrent, language_model, text_config

_ROWS, _TOKENS = 2, 3


@torch.no_grad()
def check_takes_a_removal(model: nn.Module, blocks: Sequence[int]) -> None:
    """The model may have no weights. If it then cannot be run, that is left to be found when it has them."""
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
