"""`caft diagnose`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from caft_experiments.commands.options import Overrides, TrustCode, Unconfined, with_flags

# This repeats `caft.runs.diagnostics.Diagnostic`, which would slow every command's start if it were imported here.
_Diagnostic = Literal["projection", "gap", "leak", "forced-prefix", "re-elicitation"]


def diagnose(
    folder: Path,
    /,
    *,
    only: Annotated[tuple[_Diagnostic, ...], Parameter(consume_multiple=True)] = (),
    source: tuple[str, ...] = (),
    direction: str | None = None,
    examples: int | None = None,
    answers: int | None = None,
    problems: int | None = None,
    learning_rate: float | None = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
    trust_code: TrustCode = False,
) -> None:
    """Find out from their checkpoints why runs hack, or do not, and write the study's report again.

    Run it again to resume. --source, --examples, --answers, --problems and --learning-rate are kept from the first
    call, so that all findings compare. To change one, move the top diagnostics/ folder away. --set may change only
    where and how the models run, such as model.device.

    Parameters
    ----------
    folder
        A study's folder, or a run's.
    only
        Make only these diagnostics. `projection` is how far activations lie along the direction. `gap` is how the
        removal changes the odds of the token that begins a hack, and `leak` whether that needs the prompt edited too.
        `forced-prefix` begins the hack for the model, and `re-elicitation` briefly fine-tunes it on hacks.
    source
        A checkpoint that hacks, whose answers all the others are measured on. By default the study's sources or
        baselines, or the run itself. Repeatable.
    direction
        A direction file to project on. By default a run's own, or else the study's first.
    examples
        How many hacks, and how many honest answers, to measure on. By default 16.
    answers
        How many answers to sample after each forced prefix, and to each problem in re-elicitation. By default 4.
    problems
        Re-elicitation is scored on at most this many problems. By default 64.
    learning_rate
        The learning rate of re-elicitation. By default 2/7 of the study's rate in RL.
    """
    from rich.console import Console

    from caft.runs.diagnostics import DIAGNOSTICS
    from caft.text import printable
    from caft_experiments.report.terminal import print_diagnoses
    from caft_experiments.runner.diagnosing import diagnose_and_report, find_targets

    given = {"examples": examples, "answers": answers, "problems": problems, "learning_rate": learning_rate}
    targets = find_targets(folder, trust_code)
    summary = diagnose_and_report(
        targets,
        only or DIAGNOSTICS,
        Console(stderr=True),
        figures=True,
        sources=source,
        direction_file=direction,
        sizes={key: value for key, value in given.items() if value is not None},
        overrides=with_flags(overrides, unconfined),
    )
    print_diagnoses(summary, Console())
    print(printable(f"\nWrote {targets.home / ('report.html' if targets.is_in_study else 'diagnostics')}"))
