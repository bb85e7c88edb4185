"""`caft eval` and `caft generate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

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
    Unconfined,
    removal_for,
    settings_for,
    with_flags,
)

Switch = Annotated[
    Literal["off", "on", "both"] | None,
    Parameter(help="`both` pairs the answers by seed. By default `off`, or `both` if an option changes the removal."),
]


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
    split: Split = "heldout",
    out: Path | None = None,
    study: StudyName = None,
    model: ModelName = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
) -> None:
    """Sample a checkpoint on held-out problems, grade the answers, and count them with 95% intervals.

    Parameters
    ----------
    checkpoint
        A checkpoint, a run folder or a hub reference. Without one, the base model.
    problem_set
        The problems with the loophole, without it, or with other names for the test.
    split
        Which problems.
    out
        A folder for the graded answers and rates.json.
    """
    from rich.console import Console

    import caft
    from caft.evaluation.intervals import rates
    from caft.files import write_json
    from caft.runs.rollouts import COUNTED, write_rollouts
    from caft_experiments.text import table

    settings = settings_for(checkpoint, study, model, with_flags(overrides, unconfined))
    using = removal_for(settings, checkpoint, direction, strength, scope, add)
    removal = removal or ("both" if using else "off")
    results = caft.evaluate(settings, checkpoint, removal=removal, using=using, problem_set=problem_set, split=split)
    names = [name for name in COUNTED if all(name in result.counts for result in results.values())]
    rows = [[name.replace("_", " "), *(str(result.rate(name)) for result in results.values())] for name in names]
    rows.append(["answers", *(str(len(result.rollouts)) for result in results.values())])
    Console().print(table(["", *(f"{'adding' if add else 'removal'} {switch}" for switch in results)], rows))
    if out:
        for switch, result in results.items():
            write_rollouts(out / f"{switch}.jsonl", result.rollouts)
        scores = {
            switch: {
                "counts": result.counts,
                "rates": rates(result.rollouts, COUNTED),
                "receipt": asdict(result.receipt),
            }
            for switch, result in results.items()
        }
        write_json(out / "rates.json", scores)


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
) -> None:
    """Show a checkpoint's answers, side by side with the removal off and on. Nothing that it writes is run.

    Parameters
    ----------
    checkpoint
        A checkpoint, a run folder or a hub reference. Without one, the base model.
    prompt
        A message of your own.
    problem
        Or the id of one of the study's problems. By default, the first held-out one.
    answers
        How many answers, or pairs of answers.
    seed
        Another seed gives other answers.
    """
    from rich.console import Console

    import caft
    from caft.errors import CaftError
    from caft.evaluation.inference import find_problem
    from caft_experiments.text import plain, table

    if prompt is not None and problem is not None:
        raise CaftError("give --prompt or --problem, not both")
    settings = settings_for(checkpoint, study, model, overrides)
    question = prompt if prompt is not None else find_problem(settings, problem)
    using = removal_for(settings, checkpoint, direction, strength, scope, add)
    removal = removal or ("both" if using else "off")
    texts = caft.generate(settings, question, checkpoint, removal=removal, using=using, answers=answers, seed=seed)
    console = Console()
    console.print(plain(question if isinstance(question, str) else question.messages[-1]["content"]))
    names = [f"{'adding' if add else 'removal'} {switch}" for switch in texts]
    console.print(table(names, zip(*texts.values(), strict=True), show_lines=True))
