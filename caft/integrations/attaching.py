"""`caft.attach`: the removal in transformers' `Trainer`, and in TRL's `SFTTrainer` and `GRPOTrainer`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from caft.direction import Direction
from caft.errors import CaftError, ReceiptError
from caft.files import write_json
from caft.integrations.passes import NO_LOSS, Batch, Passes, UpdateTerms, Window
from caft.models.identity import warn_if_other_model
from caft.models.loading import scheme_of
from caft.patching import patched
from caft.reading import read_json
from caft.removal.anatomy import language_model
from caft.removal.positions import Scope
from caft.removal.receipts import Receipt
from caft.removal.spec import Mode, RemovalSpec
from caft.runs.finding import ATTACHED_MODEL_FILE, AttachedModel
from caft.schema import Settings, differences
from caft.settings import ModelSettings
from caft.training.losses import Fade, LossTerms

Method = Callable[..., Any]
FADE_FILE = "attached-fade.json"
_OF_TRL = ("SFTTrainer", "GRPOTrainer")
_SAMPLES_ELSEWHERE = {
    "use_vllm": "vLLM samples with a model of its own",
    "use_transformers_continuous_batching": "it samples in a thread of its own, with answers packed together",
    "rollout_func": "it samples in a way of its own",
}


def attach(
    trainer: Any,
    direction: Direction | RemovalSpec,
    *,
    strength: float | None = None,
    scope: Scope | None = None,
    mode: Mode | None = None,
    fade: float = 0.0,
) -> "Attachment":
    """Keep `direction` removed in every pass that `trainer` makes, for the length of a `with` block.

    The options are those of `RemovalSpec`, with its defaults. A spec that is given in place of a direction has its own.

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
    return Attachment(trainer, spec, fade)


class Attachment:
    """While it is entered, it stands between the trainer and some of its public methods."""

    def __init__(self, trainer: Any, spec: RemovalSpec, fade: float) -> None:
        check_attachable(trainer, spec)
        self.spec = spec
        self.receipts: list[dict[str, Receipt]] = []
        """For each step so far, it holds the receipts of this process's passes, by their names."""
        self._trainer = trainer
        self._fade = fade
        self._policy = Passes(trainer.model, spec, no_gradient_name="scoring", terms=LossTerms([Fade(fade)]))
        reference = getattr(trainer, "ref_model", None)
        self._reference = None if reference is None else Passes(reference, spec, no_gradient_name="reference")
        self._terms = UpdateTerms(self._policy, trainer.accelerator) if self._policy.terms.of_streams else None
        self._window = Window([], 1)
        self._learned_answers = 0
        self._undo = ExitStack()
        warn_if_other_model(spec.direction, ModelSettings(name=str(language_model(trainer.model).name_or_path)))

    def __enter__(self) -> Self:
        trainer = self._trainer
        if getattr(trainer, "_caft_attachment", None):
            raise CaftError("this trainer has a removal attached already: put all the vectors in one direction")
        stand_ins: dict[str, Method] = {
            "train": self._train,
            "get_batch_samples": self._get_batch_samples,
            "compute_loss": self._compute_loss,
            "log": self._log,
            "save_model": self._save_model,
        }
        with ExitStack() as undo:
            for passes in self._models:
                undo.enter_context(passes.watched())
            undo.enter_context(patched(trainer, _caft_attachment=self, **_wrapped(trainer, stand_ins)))
            accelerator = trainer.accelerator
            undo.enter_context(patched(accelerator, **_wrapped(accelerator, {"backward": self._backward})))
            callback = _Events(self)
            trainer.add_callback(callback)
            undo.callback(trainer.remove_callback, callback)
            self._undo = undo.pop_all()
        if is_grpo(trainer):  # It may have answers left from an earlier `train()`, which had another removal or none.
            trainer._buffered_inputs = None
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Switch the removal off for the length of a `with` block, as to score the shipped model in a callback.

        with attached.paused():
            trainer.evaluate(metric_key_prefix="shipped")
        """
        with ExitStack() as undo:
            for passes in self._models:
                undo.enter_context(passes.paused())
            yield

    @property
    def _models(self) -> list[Passes]:
        return [self._policy, self._reference] if self._reference else [self._policy]

    # The trainer's methods

    def _train(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.get("resume_from_checkpoint")
        if folder is True:
            folder = get_last_checkpoint(self._trainer.args.output_dir)
        if folder:
            self._resume_from(Path(folder))
        return train(*args, **kwargs)

    def _get_batch_samples(self, get_batch_samples: Method, *args: Any, **kwargs: Any) -> Any:
        batches, items = get_batch_samples(*args, **kwargs)
        if not is_grpo(self._trainer):  # GRPO's batches hold only prompts as yet.
            copies: list[Batch] = [dict(batch) for batch in batches]  # A loss may take the labels out of its own.
            self._window = Window(copies, len(batches))
        return batches, items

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

    def _save_model(self, save_model: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The removal is written first, so that neither a crash nor an upload finds the weights without it."""
        self._save_removal(output_dir)
        save_model(output_dir, *args, **kwargs)

    # Checkpoints

    def _save_removal(self, output_dir: str | None = None) -> None:
        if not self._trainer.args.should_save:
            return
        folder, scheme = Path(output_dir or self._trainer.args.output_dir), scheme_of(self._trainer.model)
        self.spec.save(folder)
        fading = FadeState(fade=self._fade, scales=self._policy.terms.scales.get(Fade.name, {}))
        files = {FADE_FILE: self._fade and fading, ATTACHED_MODEL_FILE: scheme and AttachedModel(load_in_4bit=scheme)}
        for name, content in files.items():
            if content:
                write_json(folder / name, content.model_dump(mode="json"))
            else:
                (folder / name).unlink(missing_ok=True)

    def _resume_from(self, folder: Path) -> None:
        """Take fade's stored scales, unless the checkpoint was trained in another way."""
        file, scheme = folder / ATTACHED_MODEL_FILE, scheme_of(self._trainer.model)
        if file.exists() and (bits := AttachedModel.read(file).load_in_4bit) != scheme:
            raise CaftError(f"{folder} was trained with load_in_4bit={bits!r}, and this trainer's model has {scheme!r}")
        stored = RemovalSpec.load(folder)
        if stored is None:
            raise CaftError(
                f"{folder} was trained with no removal, so it cannot be resumed with one: "
                "to go on from its weights, load them as the trainer's model, and train into another output_dir"
            )
        file = folder / FADE_FILE
        fading = FadeState.parse(read_json(file), file) if file.exists() else FadeState()
        was, now = stored.describe() | {"fade": fading.fade}, self.spec.describe() | {"fade": self._fade}
        if changes := differences(was, now):
            raise CaftError(f"{folder} was trained with another removal:\n" + "\n".join(changes))
        self._policy.terms.scales = {Fade.name: fading.scales} if fading.scales else {}

    # Each step

    def _begin_step(self) -> None:
        check_attachable(self._trainer, self.spec)
        reference = self._reference.model if self._reference else None
        if getattr(self._trainer, "ref_model", None) is not reference:
            raise ReceiptError("the trainer's ref_model was replaced after attach, so its pass would lack the removal")

    def _check_were_sampled_here(self, answers: int) -> None:
        """GRPO learns from each answer `num_iterations` times, so any more must have been sampled somewhere else."""
        self._learned_answers += answers
        if self._learned_answers > self._policy.sampled_answers * self._trainer.num_iterations:
            raise ReceiptError("this update's answers were not sampled by the model that has the removal")

    def _end_step(self) -> None:
        self.receipts.append({name: found for passes in self._models for name, found in passes.take_receipts().items()})
        if "update" not in self.receipts[-1]:
            raise ReceiptError("this step took no gradient through the model that has the removal")
        if self._terms:
            self._terms.end_step()


class _Events(TrainerCallback):
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._attachment._begin_step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._attachment._end_step()

    def on_push_begin(self, *_: Any, **__: Any) -> None:
        """A push uploads `output_dir`, into which the trainer copies only the checkpoint's files that it knows."""
        self._attachment._save_removal()


def _wrapped(target: Any, stand_ins: dict[str, Method]) -> dict[str, Method]:
    """Each stand-in gets the method that it replaces as its first argument, and shows that one's signature."""
    originals = {name: getattr(target, name) for name in stand_ins}
    return {name: wraps(original)(partial(stand_ins[name], original)) for name, original in originals.items()}


class FadeState(Settings):
    fade: NonNegativeFloat = 0.0
    scales: dict[int, PositiveFloat] = {}


def is_grpo(trainer: Any) -> bool:
    return "GRPOTrainer" in _classes_from("trl", trainer)


def check_attachable(trainer: Any, spec: RemovalSpec) -> None:
    """Refuse whatever would run without the removal, or with it at the wrong tokens."""
    if "Trainer" not in _classes_from("transformers", trainer):
        kind = trainer if isinstance(trainer, type) else type(trainer)
        raise CaftError(f"attach takes a Trainer that has been built, not {kind.__name__}: a model takes caft.remove")
    of_trl = _classes_from("trl", trainer)
    if of_trl and of_trl[0] not in _OF_TRL:
        raise CaftError(f"of TRL's trainers, attach follows {' and '.join(_OF_TRL)}, and not {of_trl[0]}")
    if trainer.model_init is not None:
        raise CaftError("with model_init, train() makes a new model, which has no removal: give the trainer `model`")
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise CaftError(f"a {type(adapter).__name__} adds tokens that the labels lack: use an adapter such as LoRA")
    if trainer.args.n_gpu > 1:
        raise CaftError(
            "one process with several GPUs uses DataParallel, whose copies of the model would share one mask: "
            "launch with torchrun or accelerate, or set CUDA_VISIBLE_DEVICES to one GPU"
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    for size in ("tp_size", "cp_size", "sp_size"):
        if getattr(parallelism, size, 1) > 1:
            raise CaftError(f"attach needs whole sequences and whole states in each process, so {size} must be 1")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.activation_checkpointing:
        raise CaftError(
            "FSDP's own activation_checkpointing runs blocks again in a way that the removal cannot follow: "
            "take it out of the FSDP config, and give the training argument gradient_checkpointing=True"
        )
    if is_grpo(trainer):
        _check_sampling(trainer, spec)


def _check_sampling(trainer: Any, spec: RemovalSpec) -> None:
    for option, reason in _SAMPLES_ELSEWHERE.items():
        if getattr(trainer, option, None) or getattr(trainer.args, option, None):
            raise CaftError(f"with {option} the answers would lack the removal, because {reason}: leave it off")
    if spec.scope == "response" and (trainer.tools or trainer.environment_factories):
        raise CaftError(
            "with tools, sampling takes an answer's earlier turns for prompt and the update does not, "
            "so the two would edit different tokens: attach with scope='all'"
        )


def _classes_from(package: str, trainer: Any) -> list[str]:
    """Name the trainer's classes that `package` defines, the most special first."""
    return [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] == package]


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
