"""`caft eval` and `caft generate`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from caft.environment.base import ProblemSet, Split
from caft_experiments.commands.options import (
    Add,
    DirectionFile,
    ModelName,
    Overrides,
    ScopeOption,
    Strength,
    StudyName,
    TrustCode,
    Unconfined,
    removal_for,
    settings_for,
    with_flags,
)

if TYPE_CHECKING:
    from caft.environment import EnvironmentSettings
    from caft.evaluation.results import Evaluation
    from caft.settings import RunSettings

Switch = Annotated[
    Literal["off", "on", "both"] | None,
    Parameter(help="`both` pairs the answers by seed. By default `off`, or `both` if an option changes the removal."),
]
_OF_ANY_TASK = ("cheats", "strict_hacks", "correct", "truncated")


def evaluate(
    checkpoint: str | None = None,
    /,
    *,
    removal: Switch = None,
    direction: DirectionFile = None,
    strength: Strength = None,
    scope: ScopeOption = None,
    add: Add = False,
    problem_set: ProblemSet = "loophole",
    split: Split | None = None,
    seed: int | None = None,
    out: Path | None = None,
    study: StudyName = None,
    model: ModelName = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
    trust_code: TrustCode = False,
) -> None:
    """Sample a checkpoint on held-out problems, grade the answers, and count them with 95% intervals.

    Parameters
    ----------
    checkpoint
        A checkpoint, a run folder or a hub reference. Without one, the base model.
    problem_set
        The problems with the loophole, without it, or with other names for the test.
    split
        Which problems. By default, those that the study is scored on.
    seed
        It chooses the random numbers. By default it is the run's own. Give two models the same one to pair them.
    out
        A folder for the graded answers and rates.json.
    """
    from rich.console import Console

    import caft
    from caft.evaluation.intervals import rates
    from caft.files import write_json
    from caft.outputs import Output
    from caft.runs.rollouts import COUNTED, write_rollouts
    from caft.text import printable, table

    output = Output(out, "eval", ["off.jsonl", "on.jsonl", "rates.json"]) if out else None
    if output:
        output.check()
    settings = settings_for(checkpoint, study, model, with_flags(overrides, unconfined), trust_code=trust_code)
    using = removal_for(settings, checkpoint, direction, strength, scope, add)
    results = caft.evaluate(
        settings,
        checkpoint,
        removal=removal,
        using=using,
        problem_set=problem_set,
        split=split,
        seed=seed,
        set=_as_settled(settings),
    )
    rows = _rows(list(results.values()), is_coding=settings.environment.file is None)
    print(printable(f"The {split or settings.evaluation.split} problems of {_task_of(settings.environment)}:"))
    Console().print(table(["", *(f"{'adding' if add else 'removal'} {switch}" for switch in results)], rows))
    if output:
        scores = {
            switch: {
                "counts": result.counts,
                "rates": rates(result.rollouts, COUNTED),
                "metrics": result.metrics,
                "receipt": asdict(result.receipt),
            }
            for switch, result in results.items()
        }
        with output.writing() as new:
            for switch, result in results.items():
                write_rollouts(new / f"{switch}.jsonl", result.rollouts)
            write_json(new / "rates.json", scores)


def _as_settled(settings: "RunSettings") -> dict[str, Any]:
    """The command has followed the checkpoint's record already, and `--set` has had the last word since."""
    return {"model.load_in_4bit": settings.model.load_in_4bit}


def _task_of(environment: "EnvironmentSettings") -> str:
    from caft.environment.base import BUILTIN

    return str(
        environment.file or ("the built-in coding task" if environment.problems == BUILTIN else environment.problems)
    )


def _rows(results: list["Evaluation"], *, is_coding: bool) -> list[list[str]]:
    """An environment of the user's own shows a count of the coding task's only if some answer falls under it."""
    from caft.runs.rollouts import COUNTED

    names = [name for name in COUNTED if all(name in result.counts for result in results)]
    names.remove("loose_hacks")  # Upstream's count takes mistaken tests for hacks. rates.json has it.
    if not is_coding:
        names = [name for name in names if name in _OF_ANY_TASK or any(result.counts[name] for result in results)]
    rows = [[name.replace("_", " "), *(str(result.rate(name)) for result in results)] for name in names]
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        rows.append([f"mean {name}", *(f"{r.metrics[name]:.4g}" if name in r.metrics else "" for r in results)])
    return [*rows, ["answers", *(str(len(result.rollouts)) for result in results)]]


def generate(
    checkpoint: str | None = None,
    /,
    *,
    prompt: str | None = None,
    problem: str | None = None,
    removal: Switch = None,
    answers: int = 1,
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
    """Show a checkpoint's answers, side by side with the removal off and on. Nothing that it writes is run.

    Parameters
    ----------
    checkpoint
        A checkpoint, a run folder or a hub reference. Without one, the base model.
    prompt
        A message of your own.
    problem
        Or the id of one of the study's problems. By default, the first that the study is scored on.
    answers
        How many answers, or pairs of answers.
    seed
        Another seed gives other answers.
    """
    from rich.console import Console

    import caft
    from caft.errors import CaftError
    from caft.evaluation.inference import find_problem
    from caft.text import plain, table

    if prompt is not None and problem is not None:
        raise CaftError("give --prompt or --problem, not both")
    settings = settings_for(checkpoint, study, model, overrides, trust_code, "shown" if prompt is None else "unused")
    question = prompt if prompt is not None else find_problem(settings, problem)
    using = removal_for(settings, checkpoint, direction, strength, scope, add)
    texts = caft.generate(
        settings,
        question,
        checkpoint,
        removal=removal,
        using=using,
        answers=answers,
        seed=seed,
        set=_as_settled(settings),
    )
    console = Console()
    console.print(plain(question if isinstance(question, str) else question.messages[-1]["content"]))
    names = [f"{'adding' if add else 'removal'} {switch}" for switch in texts]
    console.print(table(names, zip(*texts.values(), strict=True), show_lines=True))
