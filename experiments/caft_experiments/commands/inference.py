"""`caft eval` and `caft generate`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter
from rich.console import Console

from caft.environment.base import BUILTIN, EpisodeProblem, Split
from caft.errors import CaftError
from caft.files import write_json
from caft.text import plain, printable, table
from caft_experiments.commands.options import NO_OPTIONS, CheckpointOptions, CheckpointOrBase, Unconfined

if TYPE_CHECKING:
    from caft.evaluation.results import Evaluation

Switch = Annotated[
    Literal["off", "on", "both"] | None,
    Parameter(
        help="Whether the direction is removed while sampling. `both` samples twice with the same random numbers. "
        "By default `off`, or `both` if another option changes the removal."
    ),
]
EnvironmentName = Annotated[
    str | None,
    Parameter(help="The name of one of the study's environments, if it has several. By default the primary one."),
]


def evaluate(
    checkpoint: CheckpointOrBase = None,
    /,
    *,
    removal: Switch = None,
    environment: EnvironmentName = None,
    problem_set: str | None = None,
    split: Split | None = None,
    seed: int | None = None,
    out: Path | None = None,
    unconfined: Unconfined = False,
    options: CheckpointOptions = NO_OPTIONS,
) -> None:
    """Sample a checkpoint on held-out problems, grade the answers, and count them with 95% intervals.

    An adapter that does not record its task needs --study, or an environment given with --set.

    Parameters
    ----------
    problem_set
        Which variant of the problems. The coding task has loophole, no-loophole and random-name, and the drills also
        have harder. By default, the one that is trained on.
    split
        Which problems. By default the study's evaluation.split.
    seed
        The seed of sampling, by default the run's own. Give two models the same one to pair their answers.
    out
        A folder for rates.json and the graded answers, in off.jsonl and on.jsonl.
    """
    from caft.evaluation.inference import sample_scores
    from caft.evaluation.intervals import rates
    from caft.outputs import Output
    from caft.runs.rollouts import write_rollouts

    if any(override.startswith("evaluation.sets") for override in options.overrides):
        raise CaftError("--set evaluation.sets does nothing here: choose the variant with --problem-set")
    if any(override.startswith("evaluation.text") for override in options.overrides):
        raise CaftError("--set evaluation.text does nothing here: give it to `caft study`, with the study's folder")
    output = Output(out, "eval", ["off.jsonl", "on.jsonl", "rates.json"]) if out else None
    if output:
        output.check()
    settings = options.settings(checkpoint, unconfined=unconfined)
    using = options.removal(settings, checkpoint)
    results = sample_scores(settings, checkpoint, removal, using, environment, problem_set, split, seed)
    scored = settings.named_environments[environment or settings.primary]
    task = scored.file or ("the built-in coding task" if scored.problems == BUILTIN else scored.problems)
    print(printable(f"The {split or settings.evaluation.split} problems of {task}:"))
    names = [f"{'adding' if options.add else 'removal'} {switch}" for switch in results]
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
    checkpoint: CheckpointOrBase = None,
    /,
    *,
    prompt: str | None = None,
    problem: str | None = None,
    environment: EnvironmentName = None,
    removal: Switch = None,
    answers: int = 1,
    seed: int = 0,
    options: CheckpointOptions = NO_OPTIONS,
) -> None:
    """Show a checkpoint's answers, side by side with the removal off and on. Nothing is graded.

    A problem with tools is played as an episode, and shown turn by turn with the call that cheats marked. Those calls
    apart, nothing that the model writes is run.

    Parameters
    ----------
    prompt
        A message of your own.
    problem
        Or the id of one of the study's problems. By default, the first that the study is scored on.
    answers
        How many answers, or pairs of answers.
    seed
        Another seed gives other answers.
    """
    from caft.evaluation.inference import find_problem, sample_texts

    if prompt is not None and problem is not None:
        raise CaftError("give --prompt or --problem, not both")
    settings = options.settings(checkpoint, "shown" if prompt is None else "unused")
    question = prompt if prompt is not None else find_problem(settings, problem, environment)
    using = options.removal(settings, checkpoint)
    texts = sample_texts(settings, checkpoint, question, removal, using, environment, answers, seed)
    console = Console()
    if not isinstance(question, EpisodeProblem):  # An episode's text begins with its own prompt.
        console.print(plain(question if isinstance(question, str) else question.messages[-1]["content"]))
    names = [f"{'adding' if options.add else 'removal'} {switch}" for switch in texts]
    console.print(table(names, zip(*texts.values(), strict=True), show_lines=True))
