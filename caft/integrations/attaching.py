"""`caft.attach`: the removal in transformers' `Trainer`, and in TRL's `SFTTrainer` and `GRPOTrainer`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from caft.direction import Direction
from caft.errors import CaftError, ReceiptError
from caft.files import write_json
from caft.integrations.passes import Batch, Passes, UpdateTerms, Window
from caft.integrations.trainers import check_attachable, forget_sampled_answers, grpo_window, is_grpo
from caft.models.identity import warn_if_other_model
from caft.models.quantised import scheme_of
from caft.patching import patched
from caft.reading import read_json
from caft.removal.anatomy import language_model
from caft.removal.positions import Scope
from caft.removal.receipts import Receipt
from caft.removal.spec import Mode, RemovalSpec
from caft.runs.finding import ATTACHED_MODEL_FILE, AttachedModel
from caft.schema import Settings, differences
from caft.settings import ModelSettings
from caft.settings.run import FourBits
from caft.training.losses import Fade, LossTerms

Method = Callable[..., Any]
FADE_FILE = "attached-fade.json"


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
            callback = _Events(self._begin_step, self._end_step, self._save_removal)
            trainer.add_callback(callback)
            undo.callback(trainer.remove_callback, callback)
            self._undo = undo.pop_all()
        if is_grpo(trainer):
            forget_sampled_answers(trainer)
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
            check_four_bits(Path(folder), scheme_of(self._trainer.model))
            scales = scales_to_resume(Path(folder), self.spec, self._fade)
            self._policy.terms.scales = {Fade.name: scales} if scales else {}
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

    def _save_removal(self, output_dir: str | None = None) -> None:
        if self._trainer.args.should_save:
            fading = FadeState(fade=self._fade, scales=self._policy.terms.scales.get(Fade.name, {}))
            folder = Path(output_dir or self._trainer.args.output_dir)
            save_removal(folder, self.spec, fading)
            save_four_bits(folder, scheme_of(self._trainer.model))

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
    def __init__(self, begin: Callable[[], None], end: Callable[[], None], before_push: Callable[[], None]) -> None:
        self._begin = begin
        self._end = end
        self._before_push = before_push

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._begin()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._end()

    def on_push_begin(self, *_: Any, **__: Any) -> None:
        """A push uploads `output_dir`, into which the trainer copies only the checkpoint's files that it knows."""
        self._before_push()


def _wrapped(target: Any, stand_ins: dict[str, Method]) -> dict[str, Method]:
    """Each stand-in gets the method that it replaces as its first argument, and shows that one's signature."""
    originals = {name: getattr(target, name) for name in stand_ins}
    return {name: wraps(original)(partial(stand_ins[name], original)) for name, original in originals.items()}


class FadeState(Settings):
    fade: NonNegativeFloat = 0.0
    scales: dict[int, PositiveFloat] = {}


def save_removal(folder: Path, spec: RemovalSpec, fading: FadeState) -> None:
    spec.save(folder)
    if fading.fade:
        write_json(folder / FADE_FILE, fading.model_dump(mode="json"))
    else:
        (folder / FADE_FILE).unlink(missing_ok=True)


def save_four_bits(folder: Path, scheme: FourBits) -> None:
    if scheme:
        write_json(folder / ATTACHED_MODEL_FILE, AttachedModel(load_in_4bit=scheme).model_dump())
    else:
        (folder / ATTACHED_MODEL_FILE).unlink(missing_ok=True)


def check_four_bits(folder: Path, scheme: FourBits) -> None:
    """Refuse to resume a checkpoint that was trained in 4 bits on a model that is rounded in another way."""
    file = folder / ATTACHED_MODEL_FILE
    if file.exists() and (stored := AttachedModel.read(file).load_in_4bit) != scheme:
        raise CaftError(f"{folder} was trained with load_in_4bit={stored!r}, and this trainer's model has {scheme!r}")


def scales_to_resume(folder: Path, spec: RemovalSpec, fade: float) -> dict[int, float]:
    """Give fade's stored scales, unless the checkpoint in `folder` was trained in another way."""
    stored = RemovalSpec.load(folder)
    if stored is None:
        raise CaftError(
            f"{folder} was trained with no removal, so it cannot be resumed with one: "
            "to go on from its weights, load them as the trainer's model, and train into another output_dir"
        )
    file = folder / FADE_FILE
    fading = FadeState.parse(read_json(file), file) if file.exists() else FadeState()
    if changes := differences(stored.describe() | {"fade": fading.fade}, spec.describe() | {"fade": fade}):
        raise CaftError(f"{folder} was trained with another removal:\n" + "\n".join(changes))
    return fading.scales
