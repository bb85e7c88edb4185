"""A hook that finds each pass's positions by itself, in a trainer that leaves no place for `hook.at`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import CaftError, ReceiptError
from caft.integrations.batches import Batch, faded_in, predictors_of, real_tokens_of, with_labels_of
from caft.models.quantised import without_repacking
from caft.patching import patched
from caft.removal.anatomy import find_decoder, language_model
from caft.removal.hook import Hook
from caft.removal.positions import count_edited
from caft.removal.receipts import Receipt, check_counts
from caft.removal.spec import RemovalSpec
from caft.training.losses import ByBlock, LossTerms

_PROMPTS = ("input_ids", "inputs")


class Passes:
    """It keeps `spec` on `model`, and checks the receipt of every pass as that ends.

    It watches the decoder, so a loss that goes round the model's own `forward` is seen too.
    """

    def __init__(
        self, model: nn.Module, spec: RemovalSpec, *, no_gradient_name: str, terms: LossTerms | None = None
    ) -> None:
        """The receipts of passes that take no gradient go by `no_gradient_name`."""
        self.model = model
        self.spec = spec
        self.hook = Hook(model, spec)
        self.terms = terms or LossTerms()
        self.no_gradient_name = no_gradient_name
        self.is_paused = False
        self.sampled_answers = 0
        self.sums: ByBlock = {}
        """The stream terms' sums in the latest pass. A pass with no labels has none."""
        self.update_sums: list[ByBlock] = []
        """Each pass that takes a gradient adds its sums here."""
        self._receipts: dict[str, Receipt] = defaultdict(Receipt)
        self._is_sampling = False
        self._trainers_batch: Batch = {}
        self._models_batch: Batch | None = None  # It is None outside the model's own `forward`.
        self._pass: tuple[Batch, Tensor] | None = None  # It holds the batch and the mask of the decoder's pass.
        self._masked = ExitStack()

    @contextmanager
    def watched(self) -> Iterator[None]:
        decoder, _ = find_decoder(self.model)
        generator = language_model(self.model)
        with ExitStack() as undo:
            undo.enter_context(without_repacking(self.model))
            undo.enter_context(self.hook)
            undo.enter_context(self.terms.observing(self.model, self.spec))
            undo.enter_context(patched(generator, generate=self._with_receipt(generator.generate)))
            undo.enter_context(self.model.register_forward_pre_hook(self._note_batch, with_kwargs=True))
            undo.enter_context(self.model.register_forward_hook(self._forget_batch, always_call=True))
            undo.enter_context(decoder.register_forward_pre_hook(self._begin_pass, with_kwargs=True))
            undo.enter_context(decoder.register_forward_hook(self._end_pass, always_call=True))
            yield

    @contextmanager
    def on(self, batch: Batch) -> Iterator[None]:
        """A pass over the tokens of `batch` that is given no labels takes its, as under a loss of the user's."""
        with patched(self, _trainers_batch=dict(batch)):  # It is copied, since a loss may take the labels out.
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        with patched(self, is_paused=True), patched(self.hook, enabled=False):
            yield

    def take_receipts(self) -> dict[str, Receipt]:
        receipts, self._receipts = dict(self._receipts), defaultdict(Receipt)
        return receipts

    @torch.compiler.disable
    def _note_batch(self, _module: nn.Module, args: Any, kwargs: Batch) -> None:
        self._models_batch = _by_name(args, kwargs)

    @torch.compiler.disable
    def _forget_batch(self, *_: Any) -> None:
        self._models_batch = None

    @torch.compiler.disable
    def _begin_pass(self, _module: nn.Module, args: Any, kwargs: Batch) -> None:
        if self._is_sampling or self.is_paused:
            return
        # The model's own arguments come first: an image-text model gives its decoder neither ids nor a plain mask.
        batch = with_labels_of(self._trainers_batch, self._models_batch or _by_name(args, kwargs))
        mask = real_tokens_of(batch) if self.spec.scope == "all" else predictors_of(batch)
        if mask is None:
            raise CaftError(
                "the removal cannot tell where the prompt ends, because this forward pass has no labels: "
                "give it `labels`, or attach with scope='all'"
            )
        self._masked.enter_context(self.hook.at(mask))
        self._pass = batch, mask

    @torch.compiler.disable
    def _end_pass(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if self._pass is None:
            return
        (batch, mask), self._pass = self._pass, None
        self._masked.close()
        counts = self.hook.take_counts()
        if output is None:  # A pass that has raised has no output, and its own error says more.
            return
        name = "update" if torch.is_grad_enabled() else self.no_gradient_name
        self._receipts[name] += check_counts(name, self.spec.direction.blocks, int(mask.sum()), counts)
        counted = faded_in(batch, self.spec.scope) if self.terms.of_streams else None
        self.sums = {} if counted is None else self.terms.take_sums(counted)
        if name == "update":
            self.update_sums.append(self.sums)

    def _with_receipt(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(generate)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self.is_paused:
                return generate(*args, **kwargs)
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


def _by_name(args: Any, kwargs: Batch) -> Batch:
    """The ids and the attention mask are the two arguments that are often given by position."""
    return dict(zip(("input_ids", "attention_mask"), args, strict=False)) | dict(kwargs)
