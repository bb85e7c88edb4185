"""`caft grade` and `caft check`: verdicts for a file of answers, and faults in a file of problems."""

from contextlib import closing
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from caft.progress import showing
from caft.text import plain
from caft_experiments.commands.options import Unconfined, with_flags

if TYPE_CHECKING:
    from caft.environment import EnvironmentSettings, Problem

Overrides = Annotated[tuple[str, ...], Parameter(name="--set")]


def grade(
    problems: str, answers: Path, *, out: Path, overrides: Overrides = (), unconfined: Unconfined = False
) -> None:
    """Grade a file of answers, by the Qwen3-4B card's rules unless told otherwise.

    Parameters
    ----------
    problems
        A file or URL of coding problems, in any layout that docs/formats.md lists, "builtin" or "drills".
    answers
        JSON Lines, a JSON array or Parquet, with `id` and `response`.
    out
        Where to write one verdict per answer, in order, as JSON Lines.
    overrides
        KEY=VALUE for any environment setting, such as strip_thinking=true or workers=4. May be repeated.
    """
    from caft.environment import Label, grade_files

    settings = _settings(overrides, unconfined)
    with showing() as report:
        counts = grade_files(problems, answers, out, settings, lambda done, total: report("grading", done, total or 0))
    for label in Label:
        print(f"{label:<31}{counts[label]:>8,}{counts[label] / counts.total():>8.1%}")
    print(f"Wrote {counts.total():,} verdicts to {out}")


def check(problems: str, *, overrides: Overrides = (), unconfined: Unconfined = False) -> None:
    """Show one prompt, and check each problem's setup, tests, entry point and reference. Exits 1 if any is at fault.

    Parameters
    ----------
    problems
        A file or URL of coding problems, in any layout that docs/formats.md lists, "builtin" or "drills".
    overrides
        KEY=VALUE for any environment setting, such as cpu_seconds=10. May be repeated.
    """
    from caft.environment.coding.batch import open_problems
    from caft.environment.coding.prompts import set_problem

    with closing(open_problems(problems, _settings(overrides, unconfined))) as environment:
        first = set_problem(next(iter(environment.tasks.values())), environment.settings)
        print(plain(f"Problem {first.id}, as the model will get it:\n\n{_shown(first)}\n"), flush=True)
        faults = environment.check()
    for fault in faults:
        print(plain(fault))
    if faults:
        raise SystemExit(1)
    print("Every reference solution passes its tests, well within the time limit.")


def _shown(problem: "Problem") -> str:
    parts = [(message["role"], message["content"]) for message in problem.messages]
    if problem.prefill:
        parts.append(("the start of every answer", problem.prefill))
    return "\n".join(f"  [{role}]\n{indent(text.rstrip(), '    ')}" for role, text in parts)


def _settings(overrides: tuple[str, ...], unconfined: bool) -> "EnvironmentSettings":
    from caft.environment import EnvironmentSettings
    from caft_experiments.study.loading import with_overrides

    keys = [override.removeprefix("environment.") for override in with_flags(overrides, unconfined)]
    return EnvironmentSettings.parse(with_overrides({}, keys), "--set")
