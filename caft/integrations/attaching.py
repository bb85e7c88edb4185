"""`caft.attach`: a removal in someone else's trainer, and the hook in those whose passes it can follow."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import CaftError, ReceiptError
from caft.integrations.attachment import Attachment, Method, classes_from, standing_in
from caft.integrations.editing import WeightAttachment
from caft.integrations.passes import NO_LOSS, Batch, Passes, UpdateTerms, Window
from caft.removal.positions import Scope
from caft.removal.receipts import Receipt
from caft.removal.spec import Mode, RemovalSpec

_OF_TRL = ("SFTTrainer", "GRPOTrainer")
_SAMPLES_ELSEWHERE = {
    "use_vllm": "vLLM samples with a model of its own",
    "use_transformers_continuous_batching": "it samples in a thread of its own, with answers packed together",
    "rollout_func": "it samples in a way of its own",
}
_OR_WEIGHTS = "attach with scope='weights', which needs no hook"


def attach(
    trainer: Any,
    direction: Direction | RemovalSpec,
    *,
    strength: float | None = None,
    scope: Scope | None = None,
    mode: Mode | None = None,
    fade: float = 0.0,
) -> Attachment:
    """Keep `direction` removed in every pass that `trainer` makes, for the length of a `with` block.

    The options are those of `RemovalSpec`, with its defaults. A spec that is given in place of a direction has its own.
    The scope `weights` edits the weights and needs no hook, so it takes any of TRL's samplers, vLLM included.
    With GRPO's tools, the scope `response` runs from the first prompt's last token to the episode's end. Tool results
    are edited and faded like the model's own tokens.

    `fade` is the weight of a mean over the edited tokens that an update's loss depends on, across accumulated batches
    and processes. If a loss makes several passes, only the first is faded. The scale c₀ takes one more pass at the
    first update, unless a checkpoint is resumed. The logs get `fade`, and their `loss` leaves it out. Where GRPO's
    `steps_per_generation` is not `gradient_accumulation_steps`, the tokens are reckoned from the last answers sampled.

        with caft.attach(trainer, direction, scope="all"):
            trainer.train()
    """
    given: dict[str, Any] = {"strength": strength, "scope": scope, "mode": mode}
    options = {name: value for name, value in given.items() if value is not None}
    if isinstance(direction, RemovalSpec) and options:
        raise CaftError(f"a RemovalSpec has its own {next(iter(options))}: to give another, attach `spec.direction`")
    spec = direction if isinstance(direction, RemovalSpec) else RemovalSpec(direction, **options)
    if not (math.isfinite(fade) and fade >= 0):
        raise CaftError(f"fade is a weight of 0 or more, not {fade}")
    if fade and spec.mode == "add":
        raise CaftError("fade is for a direction that is removed, and this one is added")
    if not spec.in_weights:
        return HookAttachment(trainer, spec, fade)
    if spec.scope == "adapter":
        raise CaftError("scope='adapter' is a control for a study's arms: attach with scope='weights'")
    if fade:
        raise CaftError("fade does not go with scope='weights', under which no block writes anything to fade")
    return WeightAttachment(trainer, spec)


class HookAttachment(Attachment):
    """The hook in transformers' `Trainer`, and in TRL's `SFTTrainer` and `GRPOTrainer`."""

    def __init__(self, trainer: Any, spec: RemovalSpec, fade: float) -> None:
        super().__init__(trainer, spec, fade)
        self._policy = Passes(trainer.model, spec, no_gradient_name="scoring", terms=self._loss_terms)
        reference = getattr(trainer, "ref_model", None)
        self._reference = None if reference is None else Passes(reference, spec, no_gradient_name="reference")
        self._terms = UpdateTerms(self._policy, trainer.accelerator) if self._policy.terms.of_streams else None
        self._window = Window([], 1)
        self._learned_answers = 0

    def _install(self, undo: ExitStack) -> None:
        for passes in self._models:
            undo.enter_context(passes.watched())
        trainer = self._trainer
        undo.enter_context(standing_in(trainer, get_batch_samples=self._get_batch_samples, log=self._log))
        undo.enter_context(standing_in(trainer, compute_loss=self._compute_loss))
        undo.enter_context(standing_in(trainer.accelerator, backward=self._backward))
        if is_grpo(trainer):
            undo.enter_context(standing_in(trainer, _tool_call_loop=self._tool_call_loop))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with ExitStack() as undo:
            for passes in self._models:
                undo.enter_context(passes.paused())
            yield

    @property
    def _models(self) -> list[Passes]:
        return [self._policy, self._reference] if self._reference else [self._policy]

    # The trainer's methods

    def _get_batch_samples(self, get_batch_samples: Method, *args: Any, **kwargs: Any) -> Any:
        batches, items = get_batch_samples(*args, **kwargs)
        if not is_grpo(self._trainer):  # GRPO's batches hold only prompts as yet.
            copies: list[Batch] = [dict(batch) for batch in batches]  # A loss may take the labels out of its own.
            self._window = Window(copies, len(batches))
        return batches, items

    def _tool_call_loop(self, loop: Method, prompts: Any, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        with standing_in(self._trainer, _generate_single_turn=self._generate_later_turn):
            return loop(prompts, [_EpisodeIds(ids, len(ids)) for ids in prompt_ids], *args, **kwargs)

    def _generate_later_turn(self, generate: Method, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not all(isinstance(ids, _EpisodeIds) for ids in prompt_ids):
            raise ReceiptError(f"this tool loop builds its prompts anew, so the first one's end is lost: {_OR_WEIGHTS}")
        with self._policy.continuing([len(ids) - ids.prompt_length for ids in prompt_ids]):
            return generate(prompt_ids, *args, **kwargs)

    def _compute_loss(self, compute_loss: Method, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        self._policy.update_sums.clear()
        if model.training and is_grpo(self._trainer):
            self._check_were_sampled_here(len(inputs["completion_ids"]))
        if model.training and self._terms:
            window = grpo_window(self._trainer) if is_grpo(self._trainer) else self._window
            self._terms.prepare(model, window)
        with ExitStack() as batch:
            for passes in self._models:
                batch.enter_context(passes.on(inputs))
            return compute_loss(model, inputs, *args, **kwargs)

    def _backward(self, backward: Method, loss: Tensor, **kwargs: Any) -> None:
        """Where a loss makes several passes with a gradient, the first is taken for the one on the batch."""
        sums, self._policy.update_sums = self._policy.update_sums, []
        if not sums:
            raise ReceiptError("this update's loss did not come from the model that has the removal")
        backward(self._terms.add_to(loss, sums[0]) if self._terms else loss, **kwargs)

    def _log(self, log: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._terms and "loss" in logs:
            logs |= self._terms.take_means()
        log(logs, *args, **kwargs)

    # Each step

    def _check_were_sampled_here(self, answers: int) -> None:
        """GRPO learns from each answer `num_iterations` times, so any more must have been sampled somewhere else."""
        self._learned_answers += answers
        if self._learned_answers > self._policy.sampled_answers * self._trainer.num_iterations:
            raise ReceiptError("this update's answers were not sampled by the model that has the removal")

    def _begin_step(self) -> None:
        super()._begin_step()
        reference = self._reference.model if self._reference else None
        if getattr(self._trainer, "ref_model", None) is not reference:
            raise ReceiptError("the trainer's ref_model was replaced after attach, so its pass would lack the removal")

    def _take_receipts(self) -> dict[str, Receipt]:
        receipts = {name: found for passes in self._models for name, found in passes.take_receipts().items()}
        if "update" not in receipts:
            raise ReceiptError("this step took no gradient through the model that has the removal")
        if self._terms:
            self._terms.end_step()
        return receipts

    def _check_trainer(self) -> None:
        """Refuse also whatever would have the removal at the wrong tokens."""
        super()._check_trainer()
        trainer, of_trl = self._trainer, classes_from("trl", self._trainer)
        if of_trl and of_trl[0] not in _OF_TRL:
            raise CaftError(f"the hook follows TRL's {' and '.join(_OF_TRL)}, and not {of_trl[0]}: {_OR_WEIGHTS}")
        if trainer.args.n_gpu > 1:
            raise CaftError(
                "one process with several GPUs uses DataParallel, whose copies of the model would share one mask: "
                "launch with torchrun or accelerate, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.activation_checkpointing:
            raise CaftError(
                "FSDP's own activation_checkpointing runs blocks again in a way that the removal cannot follow: "
                "take it out of the FSDP config, and give the training argument gradient_checkpointing=True"
            )
        if is_grpo(trainer):
            _check_sampling(trainer)


class _EpisodeIds(list[int]):
    """An episode's ids, which keep the length of its first prompt as TRL's tool loop appends turns with `+`.

    The loop does not say which episodes go on, and their ids cannot, since one's prompt may be another's first turns.
    """

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        super().__init__(ids)
        self.prompt_length = prompt_length

    def __add__(self, more: list[Any]) -> Any:
        return _EpisodeIds([*self, *more], self.prompt_length)


def is_grpo(trainer: Any) -> bool:
    return "GRPOTrainer" in classes_from("trl", trainer)


def _check_sampling(trainer: Any) -> None:
    for option, reason in _SAMPLES_ELSEWHERE.items():
        if getattr(trainer, option, None) or getattr(trainer.args, option, None):
            raise CaftError(
                f"with {option} the answers would lack the hook, because {reason}: leave it off, or {_OR_WEIGHTS}"
            )


def grpo_window(trainer: Any) -> Window:
    """GRPO's batches are the answers that it sampled last. By default those make just one update."""
    batches: list[Batch] = []
    for held in trainer._buffered_inputs:
        prompts, answers = held["prompt_ids"], held["completion_ids"]
        labels = torch.full_like(prompts, NO_LOSS), answers.masked_fill(held["completion_mask"] == 0, NO_LOSS)
        batches.append(
            {
                "input_ids": torch.cat([prompts, answers], 1),
                "attention_mask": torch.cat([held["prompt_mask"], held["completion_mask"]], 1),
                "labels": torch.cat(labels, 1),
            }
        )
    return Window(batches, trainer.current_gradient_accumulation_steps)
