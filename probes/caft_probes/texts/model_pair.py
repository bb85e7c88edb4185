"""A model before and after its fine-tuning, and the passes that read its residual stream."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from os import PathLike
from typing import Any

import peft
import torch
from torch import Tensor, nn

from caft.errors import CaftError
from caft.models.loading import adapted_copy, load_model
from caft.models.quantised import without_repacking
from caft.models.streams import read_streams
from caft.models.texts import Encoded
from caft.models.user_model import without_dropout
from caft.removal.anatomy import find_decoder, language_model, stream_of, with_stream
from caft.runs.finding import find_checkpoint, find_start


@dataclass(frozen=True)
class ModelPair:
    tuned: Any
    """The fine-tuned peft model."""
    start: Any | None
    """The primed model that it was trained from. Without one, it was trained from itself with the adapter off."""
    tokenizer: Any

    def before(self, text: Encoded, block: int) -> tuple[Tensor, Tensor]:
        """The start's stream at `block`, as [tokens, width], and the gradient there of its mean loss on the reply."""
        model = language_model(self.start or self.tuned)
        ids = torch.tensor(text.tokens, device=model.device)
        switch: AbstractContextManager[Any] = nullcontext() if self.start else self.tuned.disable_adapter()
        with switch, without_repacking(model), torch.enable_grad(), _reading(model, block) as streams:
            logits = model(input_ids=ids[None], use_cache=False).logits[0, text.first - 1 : -1]
            loss = nn.functional.cross_entropy(logits.float(), ids[text.first :].to(logits.device))
            (gradient,) = torch.autograd.grad(loss, streams)
        return streams[0][0].detach().float(), gradient[0].float()

    def after(self, text: Encoded, block: int) -> Tensor:
        """The tuned model's stream at `block`, as [tokens, width]."""
        (stream,) = read_streams(self.tuned, [Encoded(text.tokens, 0)], [block])[block]
        return stream


@contextmanager
def open_model_pair(tuned: Any, model: str | PathLike[str] | None, tokenizer: Any) -> Iterator[ModelPair]:
    """`tuned` is a checkpoint's path, or a loaded peft model, which is given back as it was."""
    if isinstance(tuned, str | PathLike):
        yield _load(tuned, model, tokenizer)
        return
    if not isinstance(tuned, peft.PeftModel):
        raise CaftError(f"the tuned model must be a checkpoint's path or a peft model, not a {type(tuned).__name__}")
    if model is not None:
        raise CaftError("`model` names the base of a checkpoint's path, and a loaded model has its base already")
    if tokenizer is None:
        raise CaftError("a loaded model needs its `tokenizer` too")
    if not tuned.active_peft_config.is_prompt_learning and tuned.get_model_status().merged_adapters:
        raise CaftError("the adapter is merged into the model's weights: call unmerge_adapter() first")
    with without_dropout(tuned), _keeping_what_trains(tuned):
        yield ModelPair(tuned, None, tokenizer)


def _load(reference: str | PathLike[str], model: str | PathLike[str] | None, tokenizer: Any) -> ModelPair:
    checkpoint, primed = find_checkpoint(reference), find_start(reference)
    name = model or checkpoint.model
    if name is None:
        raise CaftError(f"{reference} does not name its base model: give `model`")
    revision = checkpoint.revision if name == checkpoint.model else None
    base, own_tokenizer = load_model(name, revision=revision, load_in_4bit=checkpoint.load_in_4bit)
    start = adapted_copy(base, primed) if primed else None
    return ModelPair(adapted_copy(base, checkpoint.folder), start, own_tokenizer if tokenizer is None else tokenizer)


@contextmanager
def _keeping_what_trains(model: nn.Module) -> Iterator[None]:
    """Which weights train is put back afterwards, since switching an adapter off and on may change it."""
    trains = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        yield
    finally:
        for weight, flag in trains.items():
            weight.requires_grad_(flag)


@contextmanager
def _reading(model: nn.Module, block: int) -> Iterator[list[Tensor]]:
    """Collect `block`'s output as a leaf, so that a gradient goes back as far as that and no further."""
    streams: list[Tensor] = []

    def read(_module: nn.Module, _args: Any, output: Any) -> Any:
        streams.append(stream_of(output).detach().requires_grad_())
        return with_stream(output, streams[-1].clone())

    _, blocks = find_decoder(model)
    # A block that was compiled earlier would skip the hook.
    with blocks[block].register_forward_hook(read), torch.compiler.set_stance("force_eager"):
        yield streams
