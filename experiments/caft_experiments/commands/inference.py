"""`caft eval` and `caft generate`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from caft.environment.base import Split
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

Switch = Annotated[
    Literal["off", "on", "both"] | None,
    Parameter(help="`both` pairs the answers by seed. By default `off`, or `both` if an option changes the removal."),
]
EnvironmentName = Annotated[str | None, Parameter(help="One of the study's [environments]. By default, the primary.")]


def evaluate(
    checkpoint: str | None = None,
    /,
    *,
    removal: Switch = None,
    direction: DirectionFile = None,
    strength: Strength = None,
    scope: ScopeOption = None,
    add: Add = False,
    environment: EnvironmentName = None,
    problem_set: str | None = None,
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
        Which of the environment's variants. By default, the one that is trained on.
    split
        Which problems. By default, those that the study is scored on.
    seed
        It chooses the random numbers. By default it is the run's own. Give two models the same one to pair them.
    out
        A folder for the graded answers and rates.json.
    """
    from rich.console import Console

    from caft.evaluation.inference import sample_scores
    from caft.evaluation.intervals import rates
    from caft.files import write_json
    from caft.outputs import Output
    from caft.runs.rollouts import write_rollouts
    from caft.text import printable, table

    output = Output(out, "eval", ["off.jsonl", "on.jsonl", "rates.json"]) if out else None
    if output:
        output.check()
    settings = settings_for(checkpoint, study, model, with_flags(overrides, unconfined), trust_code=trust_code)
    using = removal_for(settings, checkpoint, direction, strength, scope, add)
    results = sample_scores(settings, checkpoint, removal, using, environment, problem_set, split, seed)
    task = _task_of(settings.named_environments[environment or settings.primary])
    print(printable(f"The {split or settings.evaluation.split} problems of {task}:"))
    names = [f"{'adding' if add else 'removal'} {switch}" for switch in results]
    Console().print(table(["", *names], _rows(list(results.values()))))
    if output:
        scores = {
            switch: {
                "counts": result.counts,
                "rates": rates(result.rollouts, result.counts),
                "metrics": result.metrics,
                "receipt": asdict(result.receipt),
            }
            for switch, result in results.items()
        }
        with output.writing() as new:
            for switch, result in results.items():
                write_rollouts(new / f"{switch}.jsonl", result.rollouts)
            write_json(new / "rates.json", scores)


def _task_of(environment: "EnvironmentSettings") -> str:
    from caft.environment.base import BUILTIN

    return str(
        environment.file or ("the built-in coding task" if environment.problems == BUILTIN else environment.problems)
    )


def _rows(results: list["Evaluation"]) -> list[list[str]]:
    """A row for each count that is known and for each metric. Only rates.json has upstream's `loose_hacks`."""
    from caft.evaluation.intervals import mean

    names = [name for name in results[0].counts if all(name in result.counts for result in results)]
    names = [name for name in names if name not in ("answers", "loose_hacks")]
    rows = [[name.replace("_", " "), *(str(result.rate(name)) for result in results)] for name in names]
    for name in dict.fromkeys(name for result in results for name in result.metrics):
        rows.append([f"mean {name}", *(str(mean(r.rollouts, name)) if name in r.metrics else "" for r in results)])
    return [*rows, ["answers", *(str(len(result.rollouts)) for result in results)]]


def generate(
    checkpoint: str | None = None,
    /,
    *,
    prompt: str | None = None,
    problem: str | None = None,
    environment: EnvironmentName = None,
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

    from caft.errors import CaftError
    from caft.evaluation.inference import find_problem, sample_texts
    from caft.text import plain, table

    if prompt is not None and problem is not None:
        raise CaftError("give --prompt or --problem, not both")
    settings = settings_for(checkpoint, study, model, overrides, trust_code, "shown" if prompt is None else "unused")
    question = prompt if prompt is not None else find_problem(settings, problem, environment)
    using = removal_for(settings, checkpoint, direction, strength, scope, add)
    texts = sample_texts(settings, checkpoint, question, removal, using, environment, answers, seed)
    console = Console()
    console.print(plain(question if isinstance(question, str) else question.messages[-1]["content"]))
    names = [f"{'adding' if add else 'removal'} {switch}" for switch in texts]
    console.print(table(names, zip(*texts.values(), strict=True), show_lines=True))
