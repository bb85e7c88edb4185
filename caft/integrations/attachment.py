"""What `caft.attach` does under every scope: it wraps some of the trainer's methods, and keeps checkpoints honest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any, Self

from pydantic import NonNegativeFloat, PositiveFloat
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from caft.errors import CaftError
from caft.files import write_json
from caft.models.identity import warn_if_other_model
from caft.models.loading import scheme_of
from caft.patching import patched
from caft.reading import read_json
from caft.removal.anatomy import language_model
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.runs.finding import ATTACHED_MODEL_FILE, AttachedModel
from caft.schema import Settings, differences
from caft.settings import ModelSettings
from caft.training.losses import Fade, LossTerms

Method = Callable[..., Any]
FADE_FILE = "attached-fade.json"


class Attachment(ABC):
    """While it is entered, it stands between the trainer and some of its methods."""

    def __init__(self, trainer: Any, spec: RemovalSpec, fade: float = 0.0) -> None:
        self.spec = spec
        self.receipts: list[dict[str, Receipt]] = []
        """For each step so far, it holds the receipts of this process's passes, by their names."""
        self._trainer = trainer
        self._fade = fade
        self._loss_terms = LossTerms([Fade(fade)])
        self._undo = ExitStack()
        self._check_trainer()
        warn_if_other_model(spec.direction, ModelSettings(name=str(language_model(trainer.model).name_or_path)))

    def __enter__(self) -> Self:
        trainer = self._trainer
        if getattr(trainer, "_caft_attachment", None):
            raise CaftError("this trainer has a removal attached already: put all the vectors in one direction")
        with ExitStack() as undo:
            undo.enter_context(patched(trainer, _caft_attachment=self))
            undo.enter_context(standing_in(trainer, train=self._train, save_model=self._save_model))
            self._install(undo)
            callback = _Events(self)
            trainer.add_callback(callback)
            undo.callback(trainer.remove_callback, callback)
            self._undo = undo.pop_all()
        if hasattr(trainer, "_buffered_inputs"):  # They are answers left from a `train()` with another removal or none.
            trainer._buffered_inputs = None
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Switch the removal off for the length of a `with` block, as to score the shipped model in a callback.

        with attached.paused():
            trainer.evaluate(metric_key_prefix="shipped")
        """

    @abstractmethod
    def _install(self, undo: ExitStack) -> None:
        """Put the removal on the trainer's models, until `undo` is closed."""

    @abstractmethod
    def _take_receipts(self) -> dict[str, Receipt]:
        """Check a step's passes, just before the optimiser steps."""

    def _begin_step(self) -> None:
        self._check_trainer()

    def _after_update(self) -> None:  # noqa: B027
        """The optimiser has just stepped."""

    def _check_trainer(self) -> None:
        """Refuse whatever would run without the removal. Each scope adds to this."""
        trainer = self._trainer
        if "Trainer" not in classes_from("transformers", trainer):
            kind = (trainer if isinstance(trainer, type) else type(trainer)).__name__
            raise CaftError(f"attach takes a Trainer that has been built, not {kind}: a model takes caft.remove")
        if trainer.model_init is not None:
            raise CaftError(
                "with model_init, train() makes a new model, which has no removal: give the trainer `model`"
            )
        for adapter in getattr(trainer.model, "peft_config", {}).values():
            if adapter.is_prompt_learning:
                raise CaftError(f"a {type(adapter).__name__} adds tokens to the prompt: use an adapter such as LoRA")
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        for size in ("tp_size", "cp_size", "sp_size"):
            if getattr(parallelism, size, 1) > 1:
                raise CaftError(f"attach needs whole sequences and whole states in each process, so {size} must be 1")

    # Checkpoints

    def _train(self, train: Method, *args: Any, **kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.get("resume_from_checkpoint")
        if folder is True:
            folder = get_last_checkpoint(self._trainer.args.output_dir)
        if folder:
            self._resume_from(Path(folder))
        return train(*args, **kwargs)

    def _save_model(self, save_model: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """The removal is written first, so that neither a crash nor an upload finds the weights without it."""
        self._save_removal(output_dir)
        save_model(output_dir, *args, **kwargs)

    def _save_removal(self, output_dir: str | None = None) -> None:
        if not self._trainer.args.should_save:
            return
        folder, scheme = Path(output_dir or self._trainer.args.output_dir), scheme_of(self._trainer.model)
        self.spec.save(folder)
        fading = FadeState(fade=self._fade, scales=self._loss_terms.scales.get(Fade.name, {}))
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
        self._loss_terms.scales = {Fade.name: fading.scales} if fading.scales else {}


class _Events(TrainerCallback):
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._attachment._begin_step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._attachment.receipts.append(self._attachment._take_receipts())

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._attachment._after_update()

    def on_push_begin(self, *_: Any, **__: Any) -> None:
        """A push uploads `output_dir`, into which the trainer copies only the checkpoint's files that it knows."""
        self._attachment._save_removal()


class FadeState(Settings):
    fade: NonNegativeFloat = 0.0
    scales: dict[int, PositiveFloat] = {}


def standing_in(target: Any, **stand_ins: Method) -> AbstractContextManager[None]:
    """Each stand-in gets the method that it replaces as its first argument, and shows that one's signature."""
    originals = {name: getattr(target, name) for name in stand_ins}
    return patched(target, **{name: wraps(each)(partial(stand_ins[name], each)) for name, each in originals.items()})


def classes_from(package: str, trainer: Any) -> list[str]:
    """Name the trainer's classes that `package` defines, the most special first."""
    return [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] == package]
