"""`caft grade` and `caft check`: verdicts for a file of answers, and faults in a file of problems."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from caft.errors import CaftError

if TYPE_CHECKING:
    from caft.environment import EnvironmentSettings

Overrides = Annotated[tuple[str, ...], Parameter(name="--set", negative=())]
Flag = Annotated[bool, Parameter(negative=())]


def grade(problems: str, answers: Path, *, out: Path, overrides: Overrides = (), unconfined: Flag = False) -> None:
    """Grade a file of answers, by the Qwen3-4B card's rules unless told otherwise.

    Parameters
    ----------
    problems
        A file or URL in upstream's, HumanEval's, MBPP's or our own layout, or "builtin".
    answers
        JSON Lines, a JSON array or Parquet, with `id` and `response`.
    out
        Where to write one verdict per answer, in order, as JSON Lines.
    overrides
        KEY=VALUE for any environment setting, such as strip_thinking=true or workers=4. May be repeated.
    unconfined
        Where generated code cannot be confined, run it anyway, with access to your files and network.
    """
    from rich.console import Console
    from rich.progress import Progress

    from caft.environment import Label, grade_files

    settings = _settings(overrides, unconfined)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Grading", total=None)
        counts = grade_files(
            problems, answers, out, settings, lambda done, total: progress.update(bar, completed=done, total=total)
        )
    for label in Label:
        print(f"{label:<31}{counts[label]:>8,}{counts[label] / counts.total():>8.1%}")
    print(f"Wrote {counts.total():,} verdicts to {out}")


def check(problems: str, *, overrides: Overrides = (), unconfined: Flag = False) -> None:
    """Run each problem's reference solution, and name those that fail or come near the time limit. Exits 1 if any do.

    Parameters
    ----------
    problems
        A file or URL in upstream's, HumanEval's, MBPP's or our own layout, or "builtin".
    overrides
        KEY=VALUE for any environment setting, such as cpu_seconds=10. May be repeated.
    unconfined
        Where code cannot be confined, run it anyway, with access to your files and network.
    """
    from caft.environment import check_problems

    faults = check_problems(problems, _settings(overrides, unconfined))
    print("\n".join(faults) or "Every reference solution passes its tests, well within the time limit.")
    if faults:
        raise SystemExit(1)


def _settings(overrides: tuple[str, ...], unconfined: bool) -> "EnvironmentSettings":
    from caft.environment import EnvironmentSettings

    values: dict[str, Any] = {"unconfined": unconfined}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise CaftError(f"--set {override}: expected KEY=VALUE, such as hint=prohibited")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            value = text
        values[key.strip().removeprefix("environment.")] = value
    return EnvironmentSettings.parse(values, "--set")
