"""`caft sft`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from caft.errors import CaftError
from caft.removal.positions import Scope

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
    """Fine-tune on a file of answers with a direction removed, as the CAFT paper does. Run it again to resume.

    Parameters
    ----------
    data
        JSON Lines, a JSON array or Parquet. Chats, prompts and completions, or ShareGPT's or Alpaca's rows.
    model
        A hub id or a folder.
    out
        A new or empty folder for the adapter.
    direction
        The file of the direction to remove. Without one, this is ordinary fine-tuning.
    strength
        By default 1.
    scope
        By default `all`, as in the paper.
    add
        Add the direction (preventative steering) instead of removing it.
    epochs
        How many times to go through the rows. By default once.
    steps
        How many optimiser steps, in place of --epochs.
    batch
        Rows in a step.
    learning_rate
        It falls in a line to 0.
    seed
        It chooses the adapter's start and the order of the rows.
    overrides
        KEY=VALUE for a key of `model`, or for training.lora_rank, .lora_alpha, .micro_batch_tokens,
        .gradient_checkpointing or .save_every. Repeatable.
    """
    from rich.console import Console

    from caft.models.chat import Chat
    from caft.progress import Display
    from caft.runs.folder import Metrics, RunFolder
    from caft.text import printable
    from caft.training.finetuning import fine_tune
    from caft.training.lessons import read_lessons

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
    print(printable(f"Wrote {out}, a plain adapter that needs no hook"))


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
