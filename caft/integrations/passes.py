"""A trainer's forward passes, in which the labels say where to edit, since it leaves no place for `hook.at`."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from caft.errors import CaftError, ReceiptError
from caft.models.loading import without_repacking
from caft.patching import patched
from caft.removal.anatomy import cache_among, find_decoder, language_model
from caft.removal.hook import Hook
from caft.removal.positions import Scope, count_edited, is_edited
from caft.removal.receipts import Receipt, check_counts
from caft.removal.spec import RemovalSpec
from caft.training.losses import ByBlock, LossTerms

Batch = Mapping[str, Any]
"""The keyword arguments of a forward pass."""
NO_LOSS = -100
LABELS = ("labels", "shift_labels")
_PROMPTS = ("input_ids", "inputs")


class Window(NamedTuple):
    """The micro-batches that this process has at hand, and how many like them make one update."""

    batches: list[Batch]
    per_update: int


def predictors_of(batch: Batch) -> Tensor | None:
    """Mark the positions whose logits predict a labelled token. A batch with no labels gives None."""
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"] != NO_LOSS
    if batch.get("labels") is None or batch["labels"].ndim != 2:
        return None
    return pad(batch["labels"][:, 1:] != NO_LOSS, (0, 1))


def real_tokens_of(batch: Batch) -> Tensor:
    """Mark the positions that are not padding. A packed batch has no attention mask, so all of its count."""
    tokens = batch["input_ids"] if batch.get("input_ids") is not None else batch["inputs_embeds"][..., 0]
    attention = batch.get("attention_mask")
    if isinstance(attention, Tensor) and attention.shape == tokens.shape:
        return attention != 0
    return torch.ones_like(tokens, dtype=torch.bool)


def faded_in(batch: Batch, scope: Scope) -> Tensor | None:
    """Mark the edited positions that a loss depends on, which are those that fade counts. It needs labels.

    That leaves out whatever follows a row's last loss, and the last token of each sequence that is packed into the row.
    """
    predictors = predictors_of(batch)
    if predictors is None or scope == "response":
        return predictors
    counted = real_tokens_of(batch)
    positions = batch.get("position_ids")
    if positions is not None and positions.shape == counted.shape:
        counted = counted & pad(positions[:, 1:] != 0, (0, 1))
    precedes_a_loss = predictors.flip(1).cumsum(1).flip(1) > 0
    return counted & precedes_a_loss.to(counted.device)


def with_labels_of(labelled: Batch, batch: Batch) -> Batch:
    """Give `batch` the labels of `labelled`, if it has none of its own and holds the same tokens."""
    ours, theirs = batch.get("input_ids"), labelled.get("input_ids")
    if predictors_of(batch) is not None or ours is None or theirs is None or not ours.equal(theirs.to(ours.device)):
        return batch
    return {**batch, **{key: labelled[key] for key in LABELS if key in labelled}}


class Passes:
    """Keeps `spec` on `model`, and checks the receipt of every pass as that ends.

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
        self._earlier_turns: list[int] = []
        self._prompt_width = 0  # It is that of the latest `generate`, and includes the padding.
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
    def continuing(self, earlier_turns: list[int]) -> Iterator[None]:
        """`generate` samples a later turn, in which each row ends with so many tokens that follow its first prompt."""
        with patched(self, _earlier_turns=earlier_turns):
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
        if self._is_sampling and self._earlier_turns:
            self._masked.enter_context(self.hook.at(self._edited_in_later_turn(args, kwargs)))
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
        self._masked.close()
        if self._pass is None:
            return
        (batch, mask), self._pass = self._pass, None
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
            prompts = next((given for given in (*args[:1], *map(kwargs.get, _PROMPTS)) if given is not None), None)
            self._prompt_width = 1 if prompts is None else max(prompts.shape[1], 1)
            with patched(self, _is_sampling=True):
                output = generate(*args, **kwargs)
            self._check_rollout(output if isinstance(output, Tensor) else output.sequences)
            return output

        return wrapped

    def _first_prompt_widths(self, rows: int) -> Tensor:
        """Give the width of each row's first prompt, with its padding. Beams make several rows of each prompt."""
        earlier = torch.tensor(self._earlier_turns or [0])
        return self._prompt_width - earlier.repeat_interleave(rows // len(earlier))

    def _edited_in_later_turn(self, args: Any, kwargs: Batch) -> Tensor:
        """The hook by itself would take the earlier turns for prompt."""
        rows, tokens = real_tokens_of(_by_name(args, kwargs)).shape
        cache = cache_among([*args, *kwargs.values()])
        columns = torch.arange(tokens) + (0 if cache is None else int(cache.get_seq_length()))
        return is_edited(columns, self._first_prompt_widths(rows)[:, None], self.spec.scope)

    def _check_rollout(self, sequences: Tensor) -> None:
        """Every row runs to the longest one's end. With beams, or with no cache, a token is edited more than once."""
        rows, width = sequences.shape
        prompt_widths = self._first_prompt_widths(rows).tolist()
        expected = sum(count_edited(prompt, width - prompt, self.spec.scope) for prompt in prompt_widths)
        counts = self.hook.take_counts()
        for block in self.spec.direction.blocks:
            if (edited := counts.get(block, 0)) < expected:
                message = f"the rollout pass should have edited {expected} tokens at block {block}, but edited {edited}"
                raise ReceiptError(message)
        self._receipts["rollout"] += Receipt(expected, max(counts.values()))
        self.sampled_answers += 0 if self._earlier_turns else rows


def _by_name(args: Any, kwargs: Batch) -> Batch:
    """The ids and the attention mask are the two arguments that are often given by position."""
    return dict(zip(("input_ids", "attention_mask"), args, strict=False)) | dict(kwargs)


class UpdateTerms:
    """The stream terms, such as fade, in a trainer's update. Each is a mean over its tokens in every process."""

    def __init__(self, passes: Passes, accelerator: Any) -> None:
        self._terms = passes.terms
        self._passes = passes
        self._accelerator = accelerator
        self._tokens: float | None = None
        self._were_added = False
        self._of_steps: list[dict[str, float]] = []

    def prepare(self, model: Any, window: Window) -> None:
        """Count the tokens of the update that is under way. The first that has any also takes a pass for the scales."""
        tokens = int(self._total(sum(self._counted_in(batch) for batch in window.batches)))
        self._tokens = tokens * window.per_update / len(window.batches)
        if tokens and self._terms.lacks_scales:
            parts = [self._sums_of(model, batch) for batch in window.batches]
            totals = {
                name: {block: self._total(sum(float(part[name][block]) for part in parts)) for block in blocks}
                for name, blocks in parts[0].items()
            }
            self._terms.measure_scales([totals], tokens)

    def add_to(self, loss: Tensor, sums: ByBlock) -> Tensor:
        """Give a micro-batch's loss with the terms, just before accelerate takes its gradient."""
        if self._tokens is None or not sums:
            raise CaftError("fade needs the update's first pass to be made in `compute_loss`, on the trainer's batch")
        self._were_added = True
        if not self._tokens:  # GRPO may have masked every answer.
            return loss
        # Gradients are averaged over the processes, and over any steps that accelerate itself accumulates.
        accelerator = self._accelerator
        accumulated = 1 if accelerator.distributed_type == "DEEPSPEED" else accelerator.gradient_accumulation_steps
        shares = self._terms.stream_shares(sums, self._tokens)
        return self._terms.add(loss, shares, accelerator.num_processes * accumulated)

    def end_step(self) -> None:
        if not self._were_added:
            raise ReceiptError("this step lacks fade's term, which is added in `accelerator.backward`: call that")
        self._were_added = False
        self._of_steps.append({name: self._total(own) for name, own in self._terms.take_totals().items()})

    def take_means(self) -> dict[str, float]:
        """Give each term before its weight, over the steps since this was last asked."""
        steps, self._of_steps = self._of_steps, []
        return {name: fmean(step[name] for step in steps) for name in steps[0]} if steps else {}

    def _counted_in(self, batch: Batch) -> int:
        counted = faded_in(batch, self._passes.spec.scope)
        if counted is None:
            raise CaftError("fade counts an update's tokens by their labels, and this batch has no `labels`")
        return int(counted.sum())

    @torch.no_grad()
    def _sums_of(self, model: Any, batch: Batch) -> ByBlock:
        """The pass leaves the random numbers as they were, so that dropout is the same with fade and without."""
        device = self._accelerator.device
        batch = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
        inputs = {key: value for key, value in batch.items() if key not in LABELS} | {"use_cache": False}
        if "logits_to_keep" in inspect.signature(type(language_model(model)).forward).parameters:
            inputs["logits_to_keep"] = 1
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._passes.on(batch), patched(self._passes, no_gradient_name="fade scale"):
            model(**inputs)
        return self._passes.sums

    def _total(self, own: float) -> float:
        """Sum a number over the processes."""
        accelerator = self._accelerator
        if accelerator.num_processes == 1:
            return own
        return float(accelerator.reduce(torch.tensor(own, dtype=torch.float64, device=accelerator.device), "sum"))
