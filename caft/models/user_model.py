"""Running a model that the user has loaded, and leaving it as it was found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from caft.errors import CaftError
from caft.models.adapters import check_adapters_act_alike
from caft.models.fast.network import Network
from caft.models.quantised import without_repacking
from caft.patching import patched
from caft.removal.anatomy import find_decoder, language_model
from caft.removal.hook import Hook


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
        yield Network(model)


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
    if any(isinstance(owner, Hook) and owner.enabled for owner in owners):
        raise CaftError(f"a removal is on this model already: leave its `with` block or pause it, and {advice}")
