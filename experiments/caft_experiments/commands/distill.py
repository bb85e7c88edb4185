"""`caft distill`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from caft.errors import CaftError
from caft_experiments.commands.options import (
    Add,
    DirectionFile,
    ModelName,
    Overrides,
    ScopeOption,
    Strength,
    StudyName,
    TrustCode,
    removal_for,
    settings_for,
)


def distill(
    checkpoint: str,
    /,
    *,
    out: Path,
    steps: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 16,
    seed: int = 0,
    direction: DirectionFile = None,
    strength: Strength = None,
    scope: ScopeOption = None,
    add: Add = False,
    study: StudyName = None,
    model: ModelName = None,
    overrides: Overrides = (),
    trust_code: TrustCode = False,
) -> None:
    """Train a plain adapter that acts as a checkpoint does with its removal on. Run it again to resume.

    Parameters
    ----------
    checkpoint
        The teacher: a checkpoint, a run folder or a hub reference.
    out
        A new or empty folder for the adapter.
    steps
        How many optimiser steps. The table `distilling` has the other settings.
    seed
        It chooses the problems, their order and the teacher's answers.
    """
    from rich.console import Console

    from caft.engines import distilling
    from caft.environment import load_environment
    from caft.evaluation.switch import subject_of
    from caft.models.adapters import check_adapter_fits
    from caft.models.loading import without_weights
    from caft.progress import Display
    from caft.runs.folder import Metrics
    from caft.settings import RunSettings
    from caft.text import printable

    whole = settings_for(checkpoint, study, model, overrides, trust_code)
    settings = RunSettings(**{key: getattr(whole, key) for key in RunSettings.model_fields})
    settings = settings.but(remedies={"distill": steps})
    if settings.priming and settings.priming.data:
        settings = settings.but(priming=None)  # Its file is not read here, and it leaves no problem out.
    using = removal_for(whole, checkpoint, direction, strength, scope, add)
    teacher, positions = subject_of(settings, checkpoint, "on", using)
    removal = positions["on"]
    if teacher is None or removal is None:
        raise CaftError("name the checkpoint to distil: caft distill CHECKPOINT --out DIR")
    if not add and (fault := settings.remedies.fault_with_removal(removal.mode)):
        raise CaftError(
            f"{checkpoint} was trained with its direction added, and {fault}. Its shipped model needs no distilling. "
            "To build the steering into an adapter all the same, give --add"
        )
    check_adapter_fits(without_weights(settings.model), teacher)

    display = Display(Console(stderr=True))

    def watch(row: Metrics) -> None:
        display.doing("distilling", row["step"], steps)
        display.say(f"step {row['step']}/{steps}  KL {row['loss']:.4f}")

    with display.shown(), closing(load_environment(settings.environment)) as environment:
        display.doing("sampling the teacher")
        result = distilling.distill(settings, environment, teacher, removal, out, seed, watch)
    print(
        f"KL from the teacher, on {result['check_answers']} of its answers that were not trained on: "
        f"{result['kl_before']:.3g} nats a token before, and {result['kl_left']:.3g} left."
    )
    print(printable(f"Wrote {out}, a plain adapter with no removal"))
