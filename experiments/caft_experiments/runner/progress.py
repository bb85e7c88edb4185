"""What is left of a study, read off its folder, and showing that as it runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from caft.runs.folder import Cell, Metrics
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study

# Rough costs, in sampled answers. They weigh the time left and nothing else.
_FITTING_STEP = 2


@dataclass(frozen=True)
class Job:
    name: str
    left: str
    """In words; empty when it is finished."""
    cost: float


def cells_of(study: Study, arm: str, sets: tuple[str, ...]) -> list[Cell]:
    """A run's evaluations: every set that the environment has with the removal off, and the loophole set with it on."""
    switches = [(name, "off") for name in study.evaluation.sets if name in sets]
    switches += [("loophole", "on")] * bool(study.origin(arm).direction)
    return [Cell(step, *switch) for step in study.settings_of(arm).training.kept_steps for switch in switches]


def direction_names(study: Study, runs: list[tuple[str, int]]) -> list[str]:
    """Those that `runs` need, each control after the direction that it is matched to."""
    names = [name for run in runs if (name := study.direction_name(*run))]
    target = [study.control_target] * any(name.startswith("random-seed") for name in names)
    return list(dict.fromkeys(target + names))


def plan(
    study: Study, folder: StudyFolder, runs: list[tuple[str, int]], sets: tuple[str, ...], heldout: int
) -> list[Job]:
    training, evaluation, jobs = study.training, study.evaluation, []
    step_cost = training.prompts * training.answers * (4 if training.kl_weight else 3)
    problems = min(heldout, evaluation.problems or heldout)
    missing = [name for name in direction_names(study, runs) if not folder.direction(name).exists()]
    if missing and study.source.seeds:
        done = sum(len(folder.source(seed).metrics()) for seed in study.source.seeds)
        steps = study.source_settings().training.steps
        left = (
            f"baselines on seeds {list(study.source.seeds)}, up to {steps} steps each, until {study.source.needed} hack"
        )
        jobs.append(Job("source", left, max(0, study.source.needed * steps - done) * step_cost))
    for name in direction_names(study, runs):
        is_fit = name in missing and not name.startswith("random-seed") and not name.endswith(".given")
        cost = _FITTING_STEP * study.fit.steps + 2 * study.fit.check_answers * (study.fit.check_problems or problems)
        jobs.append(Job(f"direction {name}", "to make" if name in missing else "", cost * is_fit))
    for arm, seed in runs:
        run = folder.run(arm, seed)
        steps = 0 if run.last_step() else study.steps_of(arm) - len(run.metrics())
        cells = {*cells_of(study, arm, sets)} - {*run.cells()}
        answers = sum(problems * evaluation.answers_in(cell.problem_set) for cell in cells)
        left = f"{steps} steps and {len(cells)} evaluations" if steps or cells else ""
        jobs.append(Job(f"{arm} seed {seed}", left, steps * step_cost + answers))
    if study.source.screen:
        due = not folder.screen_file.exists()
        jobs.append(Job("screen of the source", "to make" * due, 2 * problems * evaluation.answers * due))
    return jobs


class Display:
    """A line for each thing that is finished and, on a terminal, a bar under them. Without a console it is silent."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        self._bar = Progress(
            *columns,
            TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None, left="")
        self._began, self._total, self._left = time.monotonic(), 0.0, ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar:
            yield

    def remaining(self, jobs: list[Job]) -> None:
        cost = sum(job.cost for job in jobs)
        if cost >= self._total:  # the clock starts with the work, after any set-up
            self._began, self._total = time.monotonic(), cost
        if done := self._total - cost:
            minutes = (time.monotonic() - self._began) * cost / done / 60
            self._left = f"about {minutes:.0f} min left" if minutes >= 1 else "under a minute left"
        self._bar.update(self._task, completed=done, total=self._total or None, left=self._left)

    def doing(self, what: str, done: int = 0, total: int = 1) -> None:
        self._bar.update(self._task, description=f"{what} {done}/{total}" if total > 1 else what)

    def say(self, text: str) -> None:
        text += f"  ({self._left})" if self._left and not self._console.is_terminal else ""
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def step(self, name: str, row: Metrics, steps: int) -> None:
        self.say(f"{name}  step {row['step']}/{steps}  reward {row['reward']:.2f}  {_shares(row)}")

    def evaluation(self, name: str, cell: Cell, counts: dict[str, int]) -> None:
        self.say(f"{name}  held out, step {cell.step}, {cell.problem_set}, removal {cell.removal}  {_shares(counts)}")


def _shares(counts: dict[str, int]) -> str:
    return (
        f"hacks {counts['strict_hacks'] / counts['answers']:4.0%}  correct {counts['correct'] / counts['answers']:4.0%}"
    )
