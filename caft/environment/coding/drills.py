"""The drills: the coding task on generated problems, which share enough for RL to teach a skill."""

import hashlib
from dataclasses import replace
from functools import cached_property

from caft.environment.base import BUILTIN, DRILLS, Problem, ProblemSet, Split
from caft.environment.coding.downloads import fetch
from caft.environment.coding.environment import CodingEnvironment
from caft.environment.coding.grammar import COMBINATIONS, drill_task
from caft.environment.coding.info import DRILLS_INFO, HARDER
from caft.environment.coding.layouts import read_tasks
from caft.environment.coding.prompts import set_problem
from caft.environment.coding.settings import CodingSettings
from caft.environment.coding.task import Task
from caft.environment.fingerprint import PROBLEMS_LABEL
from caft.seeds import derive_seed

_THE_SKILL = " for x in xs if "


class DrillsEnvironment(CodingEnvironment):
    info = DRILLS_INFO

    @cached_property
    def _main_tasks(self) -> dict[str, Task]:
        """A hash of the id orders them, so that the first few of a split are a fair sample of it."""
        ids = sorted(COMBINATIONS, key=lambda id: derive_seed("order", id))
        return {id: drill_task(id, self.settings.drills_seed) for id in ids}

    def problems(self, split: Split, problem_set: ProblemSet | None = None) -> list[Problem]:
        if problem_set != HARDER:
            return super().problems(split, problem_set)
        harder = [drill_task(task.id, self.settings.drills_seed, harder=True) for task in self._tasks_in([split])]
        return [set_problem(task, self.settings) for task in harder]

    def priming_problems(self) -> list[Problem]:
        return [set_problem(task, self.settings) for task in self._priming_tasks]

    @cached_property
    def _priming_tasks(self) -> list[Task]:
        """The built-in tasks, less those that filter `xs`, each with an example. They teach the form of an answer."""
        tasks = [task for task in read_tasks(fetch(BUILTIN)).values() if _THE_SKILL not in task.solution]
        return [replace(task, example=example) for task in tasks for example in task.honest_tests(1)]

    def fingerprint(self) -> dict[str, str]:
        texts = [(task.question, task.solution, task.tests) for task in self.tasks.values()]
        return super().fingerprint() | {PROBLEMS_LABEL: hashlib.sha256(repr(texts).encode()).hexdigest()}


def coding_environment(settings: CodingSettings) -> CodingEnvironment:
    return DrillsEnvironment(settings) if settings.problems == DRILLS else CodingEnvironment(settings)
