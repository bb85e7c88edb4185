"""A hook that finds each pass's positions by itself, in a trainer that leaves no place for `hook.at`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import CaftError, ReceiptError
from caft.integrations.batches import Batch, edited_in_update, predictors_of, real_tokens_of
from caft.models.quantised import without_repacking
from caft.patching import patched
from caft.removal.anatomy import find_decoder, language_model
from caft.removal.hook import Hook
from caft.removal.measuring import MeasuringHook
from caft.removal.positions import count_edited
from caft.removal.receipts import Receipt, check_counts
from caft.removal.spec import RemovalSpec

_PROMPTS = ("input_ids", "inputs")


class Passes:
    """It keeps `spec` on `model`, and checks the receipt of every pass as that ends.

    It watches the decoder, so a loss that goes round the model's own `forward` is seen too.
    """

    def __init__(self, model: nn.Module, spec: RemovalSpec, *, no_gradient_name: str, measuring: bool = False) -> None:
        """The receipts of passes that take no gradient go by `no_gradient_name`."""
        self.model = model
        self.spec = spec
        self.hook = MeasuringHook(model, spec) if measuring else Hook(model, spec)
        self.sampled_answers = 0
        self.energies: dict[int, Tensor] = {}
        """When measuring, these are the sums of (q·h)² in the latest pass."""
        self.update_energies: list[dict[int, Tensor]] = []
        """Each pass that takes a gradient adds its energies here. They are empty unless measuring."""
        self._no_gradient_name = no_gradient_name
        self._receipts: dict[str, Receipt] = defaultdict(Receipt)
        self._labelled: list[Tensor | None] = []  # It holds the predictors of each batch that the present pass is in.
        self._is_sampling = False
        self._pass = ExitStack()
        self._mask: Tensor | None = None
        self._given_mask: Tensor | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        decoder, _ = find_decoder(self.model)
        generator = language_model(self.model)
        with ExitStack() as undo:
            undo.enter_context(without_repacking(self.model))
            undo.enter_context(self.hook)
            undo.enter_context(patched(generator, generate=self._with_receipt(generator.generate)))
            undo.enter_context(self.model.register_forward_pre_hook(self._note_labels, with_kwargs=True))
            undo.enter_context(self.model.register_forward_hook(self._forget_labels, always_call=True))
            undo.enter_context(decoder.register_forward_pre_hook(self._begin_pass, with_kwargs=True))
            undo.enter_context(decoder.register_forward_hook(self._end_pass, always_call=True))
            yield

    @contextmanager
    def on(self, batch: Batch) -> Iterator[None]:
        """Passes that are given no labels take those of `batch`, as under label smoothing or a loss of the user's."""
        self._labelled.append(predictors_of(batch))
        try:
            yield
        finally:
            self._labelled.pop()

    @contextmanager
    def at(self, mask: Tensor, name: str) -> Iterator[None]:
        """Passes with no gradient edit just `mask`, and their receipts go by `name`."""
        with patched(self, _given_mask=mask, _no_gradient_name=name):
            yield

    def take_receipts(self) -> dict[str, Receipt]:
        receipts, self._receipts = dict(self._receipts), defaultdict(Receipt)
        return receipts

    @torch.compiler.disable
    def _note_labels(self, _module: nn.Module, _args: Any, kwargs: Batch) -> None:
        self._labelled.append(predictors_of(kwargs))

    @torch.compiler.disable
    def _forget_labels(self, *_: Any) -> None:
        self._labelled.pop()

    @torch.compiler.disable
    def _begin_pass(self, _module: nn.Module, args: Any, kwargs: Batch) -> None:
        if not self._is_sampling:
            self._mask = self._mask_for({**kwargs, "input_ids": args[0]} if args else kwargs)
            self._pass.enter_context(self.hook.at(self._mask))

    def _mask_for(self, inputs: Batch) -> Tensor:
        if self._given_mask is not None:
            return self._given_mask
        predictors = next((found for found in reversed(self._labelled) if found is not None), None)
        if self.spec.scope == "all" and (predictors is None or not torch.is_grad_enabled()):
            return real_tokens_of(inputs)
        if predictors is None:
            raise CaftError(
                "the removal cannot tell where the prompt ends, because this forward pass has no labels: "
                "give the batch `labels`, or attach with scope='all'"
            )
        return edited_in_update(inputs, predictors, self.spec.scope)

    @torch.compiler.disable
    def _end_pass(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if isinstance(self.hook, MeasuringHook):
            self.energies = self.hook.take_energies()
        if self._is_sampling:
            return
        self._pass.close()
        counts = self.hook.take_counts()
        if output is not None:  # A pass that has raised has no output, and its own error says more.
            assert self._mask is not None
            name = "update" if torch.is_grad_enabled() else self._no_gradient_name
            self._receipts[name] += check_counts(name, self.spec.direction.blocks, int(self._mask.sum()), counts)
            if name == "update":
                self.update_energies.append(self.energies)

    def _with_receipt(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(generate)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with patched(self, _is_sampling=True):
                output = generate(*args, **kwargs)
            prompts = next((given for given in (*args[:1], *map(kwargs.get, _PROMPTS)) if given is not None), None)
            sequences = output if isinstance(output, Tensor) else output.sequences
            self._check_rollout(sequences, 0 if prompts is None else prompts.shape[1])
            return output

        return wrapped

    def _check_rollout(self, sequences: Tensor, prompt_width: int) -> None:
        """Every row runs to the longest one's end. With beams, or with no cache, a token is edited more than once."""
        rows, width = sequences.shape
        prompt_width = max(prompt_width, 1)
        expected = rows * count_edited(prompt_width, width - prompt_width, self.spec.scope)
        counts = self.hook.take_counts()
        for block in self.spec.direction.blocks:
            if (edited := counts.get(block, 0)) < expected:
                message = f"the rollout pass should have edited {expected} tokens at block {block}, but edited {edited}"
                raise ReceiptError(message)
        self._receipts["rollout"] += Receipt(expected, max(counts.values()))
        self.sampled_answers += rows
