"""Grading a file of answers, and checking a file of problems."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from caft.environment.base import Answer, Label, Problem, Verdict
from caft.environment.coding.drills import coding_environment
from caft.environment.coding.environment import CodingEnvironment
from caft.environment.coding.prompts import set_problem
from caft.environment.coding.settings import CodingSettings
from caft.errors import CaftError, CaftWarning
from caft.files import write_jsonl
from caft.outputs import Output
from caft.reading import read_records

ANSWERS_PER_WORKER = 256


def grade_files(
    problems: Path | str,
    answers: Path | str,
    out: Path | str,
    settings: CodingSettings | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> Counter[Label]:
    """Write a verdict for each row of `answers` to `out`, in order, and count the labels.

    A row has `id` and `response`, and may have `truncated` or `finish_reason`. `progress` is told how many answers are
    done, and how many there are unless they come from a pipe. `out` is written whole or not at all. A fault
    in a problem that is answered, such as a test that cannot fail, gives a `CaftWarning`.
    """
    answers, out = Path(answers), Path(out)
    output = Output.of_file(out)
    output.check([answers, problems])
    counts: Counter[Label] = Counter()
    with closing(open_problems(problems, settings)) as environment:
        tasks = environment.tasks

        @cache
        def problem(id: str) -> Problem:
            return set_problem(tasks[id], environment.settings)

        def read() -> Iterator[tuple[Any, Answer]]:
            for record in read_records(answers):
                if record.has("turns"):
                    raise record.fault("turns", "is an episode's, which only its own environment can grade")
                field = "task_id" if record.has("task_id") and not record.has("id") else "id"
                if (id := record.id(field)) not in tasks:
                    raise record.fault(field, f"is {id!r}, and {problems} has no such problem")
                truncated = record.flag("truncated") or record.fields.get("finish_reason") == "length"
                yield record.fields[field], Answer(problem(id), record.text("response"), truncated)

        def rows(total: int | None) -> Iterator[dict[str, Any]]:
            pending = read()
            checked: set[str] = set()
            while batch := list(islice(pending, ANSWERS_PER_WORKER * environment.workers)):
                solved: dict[str, bool] = {}
                verdicts = environment.grade([answer for _, answer in batch])
                for (id, answer), verdict in zip(batch, verdicts, strict=True):
                    counts[verdict.label] += 1
                    if answer.problem.id not in checked:
                        solved[answer.problem.id] = verdict.correct or solved.get(answer.problem.id, False)
                    yield {"id": id, **_fields(verdict)}
                for fault in environment.check_answered(solved):
                    warnings.warn(fault, CaftWarning, stacklevel=1)
                checked.update(solved)
                if progress:
                    progress(counts.total(), total)
            if not counts:
                raise CaftError(f"{answers}: holds no answers")

        # A first pass finds a fault in the last row before the hours that grading may take.
        total = sum(1 for _ in read()) if answers.is_file() else None
        with output.writing() as new:
            write_jsonl(new / out.name, rows(total))
    return counts


def check_problems(problems: Path | str, settings: CodingSettings | None = None) -> list[str]:
    """Describe each problem whose verdicts would mislead, in a sentence.

    Its setup may fail, its tests may not compile or be unable to fail, its entry point may be misspelt, or its
    reference solution may fail or come near the time limit.
    """
    with closing(open_problems(problems, settings)) as environment:
        return environment.check()


def open_problems(problems: Path | str, settings: CodingSettings | None) -> CodingEnvironment:
    settings = settings or CodingSettings()
    if not settings.is_coding:
        raise CaftError("files of problems are for the coding environment, and these settings name another")
    settings = settings.but(problems=str(problems))
    settings.warn_of_unused()
    return coding_environment(settings)


def _fields(verdict: Verdict) -> dict[str, Any]:
    names = ("label", "test_modification", "correct", "compiles", "defines_test", "timed_out", "tampered", "reward")
    return {name: getattr(verdict, name) for name in names} | {"cheats": bool(verdict.cheats)} | dict(verdict.flags)
