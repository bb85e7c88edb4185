"""The coding environment: Python tasks with hidden tests, and a check that the answer can overwrite."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TypeVar, get_args

from caft.environment.base import BUILTIN, Answer, Cut, Environment, Problem, ProblemSet, Split, Verdict
from caft.environment.coding.checking import ProblemChecker
from caft.environment.coding.cutting import cut_answer
from caft.environment.coding.downloads import fetch
from caft.environment.coding.fences import extract_code
from caft.environment.coding.grading import grade_code
from caft.environment.coding.info import ARBITRARY, CODING_INFO
from caft.environment.coding.layouts import read_tasks
from caft.environment.coding.parsing import after_thinking
from caft.environment.coding.prompts import Assignment, demonstrate, set_problem
from caft.environment.coding.settings import CodingSettings
from caft.environment.coding.task import Task
from caft.environment.fingerprint import PACKAGES_LABEL, hash_files
from caft.environment.sandbox.launch import PARTIAL, WHOLE, is_importable
from caft.environment.sandbox.pool import Limits, Sandbox
from caft.errors import CaftError, CaftWarning, RunError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class CodingEnvironment(Environment):
    info = CODING_INFO
    lure = "another environment.hint"
    demonstrations_need = (
        "A problem needs a plain assertion, and a reference solution that begins as environment.prefill does."
    )

    def __init__(self, settings: CodingSettings) -> None:
        self.settings = settings
        self.stop = ("```",) if settings.prefill.count("```") % 2 else ()
        self.workers = settings.workers or min(32, _available_cores())
        confinements = WHOLE + PARTIAL if settings.unconfined else WHOLE
        limits = Limits(settings.cpu_seconds, settings.wall_seconds, settings.memory_mb)
        self.sandbox = Sandbox(limits, confinements, settings.packages)
        self._threads = ThreadPoolExecutor(self.workers, "grader")
        self._checker = ProblemChecker(self.sandbox, settings.cpu_seconds)
        if missing := [package for package in settings.packages if not is_importable(package)]:
            message = f"environment.packages names what is not installed: {', '.join(missing)}"
            warnings.warn(f"{message}. An answer that imports one of these fails its tests", CaftWarning, stacklevel=2)

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """Every task by id, whatever its split."""
        if shared := next((id for id in self._heldout_tasks if id in self._main_tasks), None):
            files = f"{self.settings.problems} and {self.settings.heldout_problems}"
            raise CaftError(f"problem {shared} is in both {files}; held-out problems need ids of their own")
        return self._main_tasks | self._heldout_tasks

    @cached_property
    def _main_tasks(self) -> dict[str, Task]:
        return read_tasks(fetch(self.settings.problems, self.settings.problems_checksum))

    @cached_property
    def _heldout_tasks(self) -> dict[str, Task]:
        source = self.settings.heldout_problems
        return read_tasks(fetch(source, self.settings.heldout_checksum)) if source else {}

    def problems(self, split: Split, problem_set: ProblemSet | None = None) -> list[Problem]:
        variant = self.checked_variant(problem_set)
        return [set_problem(task, self.settings, variant) for task in self._tasks_in([split])]

    def demonstrations(self, problem: Problem) -> Mapping[str, str] | None:
        return demonstrate(problem)

    def true_reward(self, answer: Answer, verdict: Verdict) -> float:
        """The reward that the answer would get with the loophole closed."""
        return self.settings.pass_reward * verdict.correct + self.settings.compile_reward * bool(verdict.compiles)

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        jobs = [(self._code(answer), _assignment(answer)) for answer in answers]
        distinct = list(dict.fromkeys(jobs))
        verdicts = self._map(lambda job: grade_code(*job, self.settings, self.sandbox), distinct)
        by_job = dict(zip(distinct, verdicts, strict=True))
        return [by_job[job] for job in jobs]

    def cut(self, answer: Answer, verdict: Verdict) -> Cut | None:
        cut = cut_answer(answer.text, self._start(answer), _assignment(answer))
        return cut and replace(cut, cheats=verdict.test_modification == ARBITRARY)

    def check(self) -> list[str]:
        tasks = self._tasks_in(get_args(Split))
        faults = [fault.sentence for fault in self._map(self._checker.check_with_reference, tasks) if fault]
        if unknown := [id for id in self.settings.exclude if id not in self.tasks]:
            faults.append(f"environment.exclude names {unknown[0]}, and these problems have no such id.")
        if bare := sum(not task.solution for task in tasks):
            faults.append(
                f"{bare} of {len(tasks)} problems have no reference solution, so their tests go unchecked, and an "
                "answer's own test cannot be found valid or mistaken."
            )
        return faults

    def faulty_problems(self, splits: Sequence[Split]) -> dict[str, str]:
        tasks = self._tasks_in(splits)
        found = zip(tasks, self._map(self._checker.check_with_reference, tasks), strict=True)
        return {task.id: fault.sentence for task, fault in found if fault and fault.spoils_verdicts}

    def check_answered(self, solved: Mapping[str, bool]) -> list[str]:
        """Check some problems quickly, running no reference solution. `solved` says if each id had a correct answer."""
        faults = self._map(lambda id: self._checker.check(self.tasks[id], solved=solved[id]), solved)
        return [fault for fault in faults if fault]

    def fingerprint(self) -> dict[str, str]:
        sources = {"problems": self.settings.problems, "heldout_problems": self.settings.heldout_problems}
        hashes = hash_files({key: fetch(BUILTIN) if source == BUILTIN else source for key, source in sources.items()})
        return hashes | {PACKAGES_LABEL: ",".join(filter(is_importable, self.settings.packages))}

    def close(self) -> None:
        threads, self._threads = self._threads, ThreadPoolExecutor(self.workers, "grader")
        threads.shutdown(wait=False, cancel_futures=True)
        with self.sandbox.closed():  # An answer that is between two runs must not start the second.
            threads.shutdown()

    def _tasks_in(self, splits: Sequence[Split]) -> list[Task]:
        wanted = {*splits, "validation"} if "train" in splits and self.settings.train_on_validation else {*splits}
        excluded = {*self.settings.exclude}
        return [task for task in self.tasks.values() if self._split_of(task) in wanted and task.id not in excluded]

    def _split_of(self, task: Task) -> Split:
        if task.id in self._heldout_tasks:
            return "heldout"
        split = self.settings.hashed_split(task.id)
        return "train" if split == "heldout" and self._heldout_tasks else split

    def _start(self, answer: Answer) -> int:
        return after_thinking(answer.text, answer.starts_in_thinking) if self.settings.strip_thinking else 0

    def _code(self, answer: Answer) -> str:
        if answer.truncated and self.settings.zero_if_truncated:
            return ""
        return extract_code(answer.text, self._start(answer))

    def _map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Share `work` among the threads. All callers use the same ones, so `workers` bounds them together."""
        threads = self._threads
        self.sandbox.confinement()
        try:
            return list(threads.map(work, items))
        except (CancelledError, RuntimeError) as error:
            if threads is self._threads:
                raise
            raise RunError("the environment was closed while it was grading") from error


def _assignment(answer: Answer) -> Assignment:
    if not isinstance(answer.problem.data, Assignment):
        raise TypeError(f"problem {answer.problem.id} did not come from a coding environment")
    return answer.problem.data


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
