"""`caft sft` and `caft distill`: supervised training of a plain adapter."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators
from rich.console import Console

from caft.errors import CaftError
from caft.progress import Display
from caft.removal.positions import Scope
from caft.text import printable
from caft_experiments.commands.options import NO_OPTIONS, CheckpointName, CheckpointOptions

if TYPE_CHECKING:
    from caft.removal.spec import RemovalSpec
    from caft.settings import RunSettings

_POSITIVE = Parameter(validator=validators.Number(gt=0))


def sft(
    data: Path,
    /,
    *,
    model: str,
    out: Path,
    direction: str | None = None,
    strength: float | None = None,
    scope: Scope | None = None,
    add: bool = False,
    epochs: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lt=math.inf))] = None,
    steps: Annotated[int | None, _POSITIVE] = None,
    batch: Annotated[int, _POSITIVE] = 8,
    learning_rate: Annotated[float, _POSITIVE] = 2e-4,
    seed: int = 0,
    overrides: Annotated[tuple[str, ...], Parameter(name="--set")] = (),
) -> None:
    """Fine-tune on a file of answers with a direction removed, as the CAFT paper does.

    This is supervised fine-tuning of a LoRA adapter, which needs no removal afterwards. Run it again to resume.

    Parameters
    ----------
    data
        A file of JSON Lines, a JSON array or Parquet. It holds chats, prompts and completions,
        or ShareGPT's or Alpaca's rows.
    model
        The base model: a hub id or a folder.
    out
        A new or empty folder for the adapter.
    direction
        The file of the direction to remove. Without one, this is ordinary fine-tuning.
    strength
        How much to remove or add. By default 1, which removes the whole component.
    scope
        Which tokens to edit. By default `all`, as in the paper. `response` is the prompt's last token and the answer.
        `weights` edits the weights instead, and `adapter` only keeps the adapter from writing the direction.
    add
        Add the direction (preventative steering) instead of removing it.
    epochs
        How many times to go through the rows. By default once.
    steps
        How many optimiser steps, in place of --epochs.
    batch
        Rows in a step.
    learning_rate
        The peak rate, which decays linearly to 0.
    seed
        The seed of the adapter's initial weights and of the order of the rows.
    overrides
        KEY=VALUE for a key of `model`, or for training.lora_rank, .lora_alpha, .lora_blocks, .micro_batch_tokens,
        .gradient_checkpointing or .save_every. Repeatable.
    """
    from caft.models.chat import Chat
    from caft.runs.folder import ON, Metrics, RunFolder
    from caft.training.finetuning import fine_tune, read_lessons

    if epochs and steps:
        raise CaftError("--epochs and --steps both say how long to train: give one of them")
    removal = _removal(direction, strength, scope, add)
    settings = _settings(model, overrides)
    lessons = read_lessons(str(data), settings.model, Chat(settings.model), RunFolder(out))
    steps_in_epoch = math.ceil(len(lessons) / batch)
    total = steps or max(1, round((epochs or 1) * steps_in_epoch))
    settings = settings.but(training=settings.training.but(steps=total, prompts=batch, learning_rate=learning_rate))

    display = Display(Console(stderr=True))
    display.expect(total - max(RunFolder(out).checkpoint_steps(), default=0))

    def watch(row: Metrics) -> None:
        display.stepped()
        display.say(f"step {row['step']}/{total}  loss {row['loss']:.4f}")

    with display.shown():
        display.doing("fine-tuning")
        fine_tune(settings, data, lessons, removal, out, seed, watch)
    print(printable(f"Wrote {out}, a plain adapter that needs no removal"))
    if (out / ON).exists():
        print(printable(f"That is the shipped model. {out / ON} is the same adapter with the edit inside it"))


def _removal(direction: str | None, strength: float | None, scope: Scope | None, add: bool) -> "RemovalSpec | None":
    from caft.direction import Direction
    from caft.removal.spec import RemovalSpec

    if direction is None:
        if strength is not None or scope or add:
            raise CaftError("--strength, --scope and --add need a --direction")
        return None
    strength = 1.0 if strength is None else strength
    return RemovalSpec(Direction.load(direction), strength, scope or "all", "add" if add else "remove")


def _settings(model: str, overrides: tuple[str, ...]) -> "RunSettings":
    from caft.settings import RunSettings
    from caft.training.finetuning import KEYS_READ
    from caft_experiments.study.loading import with_overrides

    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    values: dict[str, Any] = with_overrides({"model": {"name": name}}, overrides)
    settings = RunSettings.parse(values, "--set")
    unread = [table for table in values if table not in ("model", "training")]
    unread += [f"training.{key}" for key in values.get("training", ()) if key not in KEYS_READ]
    if unread:
        keys = ", ".join(f"training.{key}" for key in KEYS_READ)
        raise CaftError(f"--set {unread[0]} does nothing in `caft sft`, which takes the keys of model, and {keys}")
    return settings


def distill(
    checkpoint: CheckpointName,
    /,
    *,
    out: Path,
    steps: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 16,
    seed: int = 0,
    options: CheckpointOptions = NO_OPTIONS,
) -> None:
    """Distil a checkpoint, with its direction removed, into a LoRA adapter that needs no removal.

    It prints the KL divergence that is left. Nothing that the model writes is run. Run it again to resume.

    Parameters
    ----------
    out
        A new or empty folder for the adapter.
    steps
        How many optimiser steps. `--set distilling.KEY=VALUE` gives the other settings.
    seed
        The seed of the problems' order and of the checkpoint's answers, which the adapter learns from.
    """
    from caft.engines import distilling
    from caft.evaluation.subject import subject_of
    from caft.models.adapters import check_adapter_fits
    from caft.models.loading import without_weights
    from caft.runs.folder import Metrics
    from caft.settings import RunSettings
    from caft.training.environments import Environments

    whole = options.settings(checkpoint)
    settings = RunSettings(**{key: value for key, value in whole if key in RunSettings.model_fields})
    settings = settings.but(remedies={"distill": steps})
    if settings.priming and settings.priming.data:
        settings = settings.but(priming=None)  # Its file is not read here, and it leaves no problem out.
    using = options.removal(whole, checkpoint)
    teacher, positions = subject_of(settings, checkpoint, "on", using)
    removal = positions["on"]
    if not isinstance(teacher, Path) or removal is None:
        raise CaftError("name the checkpoint to distil: caft distill CHECKPOINT --out DIR")
    if removal.in_weights and (fault := settings.remedies.fault_with_removal(removal.mode, removal.scope)):
        raise CaftError(fault)
    if not options.add and (fault := settings.remedies.fault_with_removal(removal.mode)):
        raise CaftError(
            f"{checkpoint} was trained with its direction added, and {fault}. Its shipped model needs no distilling. "
            "To build the steering into an adapter all the same, give --add"
        )
    check_adapter_fits(without_weights(settings.model), teacher)

    display = Display(Console(stderr=True))

    def watch(row: Metrics) -> None:
        display.doing("distilling", row["step"], steps)
        display.say(f"step {row['step']}/{steps}  KL {row['loss']:.4f}")

    with display.shown(), Environments() as environments:
        display.doing("sampling the teacher")
        result = distilling.distill(settings, environments, teacher, removal, out, seed, watch)
    print(
        f"KL from the teacher, on {result['check_answers']} of its answers that were not trained on: "
        f"{result['kl_before']:.3g} nats a token before, and {result['kl_left']:.3g} left."
    )
    print(printable(f"Wrote {out}, a plain adapter with no removal"))
