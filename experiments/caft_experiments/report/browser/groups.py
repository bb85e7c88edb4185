"""Every group of answers that a study's folder holds, each with its place among the browser's filters."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from caft.runs.diagnostics import DiagnosticsFolder, Finding, Stage
from caft.runs.folder import RunFolder
from caft.runs.rollouts import Rollout, read_rollouts
from caft.settings import ModelSettings
from caft_experiments.report.results import Diagnosed, Results, RunResults
from caft_experiments.report.views import START_ARM, View, screen_arm, set_at
from caft_experiments.study.folder import StudyFolder

_FULL_COLOUR_QUANTILE = 0.99


class Group(NamedTuple):
    place: View
    model: ModelSettings
    """Its tokenizer spells out the prompts."""
    read: Callable[[], list[Rollout]]
    shading: Sequence[dict[str, Any]] = ()
    """Where the projection was computed, this has each answer's tokens with their values."""


def groups_of(results: Results) -> Iterator[Group]:
    """The evaluations come first and the training answers last, since the first groups are kept within the page."""
    study, folder = results.study, results.folder
    if study is None or folder is None:
        return
    runs = [(run, folder.run(run.arm, run.seed), study.settings_of(run.arm).model) for run in results.runs]
    for run, files, model in runs:
        for cell in sorted(run.scores, key=lambda cell: (-cell.step, cell)):
            place = View(run.arm, run.seed, cell.step, cell.problem_set, cell.removal)
            yield Group(place, model, partial(files.evaluation, cell))
    if results.diagnosed:
        yield from _of_diagnostics(results, results.diagnosed, folder, study.model)
    for row in range(len(results.screen["rows"]) if results.screen else 0):
        if (file := folder.screen_answers(row)).exists():
            yield Group(View(screen_arm(row), set="screen"), study.model, partial(read_rollouts, file))
    if results.tuning:
        yield from _of_trials(results.tuning, folder.trials, study.model)
    for run, files, model in [*runs, *((run, folder.source(run.seed), study.model) for run in results.sources)]:
        yield from _of_training(run, files, model)


def _of_training(run: RunResults, files: RunFolder, model: ModelSettings) -> Iterator[Group]:
    logged = {row["step"] for row in run.metrics}
    for step in sorted(logged & {*files.rollout_steps()}):
        place = View(run.arm, run.seed, step, "training", "on" if run.has_removal else "off")
        yield Group(place, model, partial(files.rollouts, step))


def _of_trials(tuning: dict[str, Any], trials: StudyFolder, model: ModelSettings) -> Iterator[Group]:
    for name in [candidate["name"] for arm in tuning["arms"].values() for candidate in arm["tried"]]:
        for seed in tuning["seeds"]:
            files = trials.run(name, seed)
            for cell in [cell for cell in files.cells() if cell.step == files.last_step()]:
                place = View(name, seed, cell.step, "tuning", cell.removal)
                yield Group(place, model, partial(files.evaluation, cell))


def _of_diagnostics(
    results: Results, diagnosed: Diagnosed, folder: StudyFolder, model: ModelSettings
) -> Iterator[Group]:
    home, inputs = DiagnosticsFolder.within(folder.path), diagnosed.inputs

    def fixed() -> list[Rollout]:
        return home.answers(inputs, "hacks") + home.answers(inputs, "honest")

    yield Group(View(START_ARM, set="fixed"), model, fixed)
    yield Group(View(START_ARM, set="lessons"), model, partial(home.answers, inputs, "lessons"))
    yield from _sampled(View(START_ARM), diagnosed.start, home, model)
    for run in results.runs:
        place = View(run.arm, run.seed)
        yield from _sampled(place, run.findings, DiagnosticsFolder.within(folder.run(run.arm, run.seed).path), model)
        projections = [finding for finding in run.findings if finding["name"] == "projection"]
        for finding in projections:
            shading = _shading(inputs, finding, _full_colour_at(projections))
            yield Group(_at(place, finding, "fixed"), model, fixed, shading)


def _sampled(place: View, findings: list[Finding], folder: DiagnosticsFolder, model: ModelSettings) -> Iterator[Group]:
    for finding in findings:
        for name in finding["answers"]:
            problem_set = f"re-elicitation-{name}" if finding["name"] == "re-elicitation" else finding["name"]
            yield Group(_at(place, finding, problem_set), model, partial(folder.answers, finding, name))


def _at(place: View, finding: Finding, problem_set: str) -> View:
    return place._replace(step=finding["step"], set=set_at(problem_set, Stage.of(finding)), removal="off")


def _full_colour_at(projections: list[Finding]) -> float:
    """All of a run's models share one scale, so that a projection which fades is seen to."""
    values = [abs(value) for finding in projections for answer in finding["by_token"] for value in answer]
    return float(np.quantile(values, _FULL_COLOUR_QUANTILE)) or 1.0


def _shading(inputs: dict[str, Any], finding: Finding, scale: float) -> list[dict[str, Any]]:
    deciding = dict(enumerate(marks["deciding"] for marks in inputs["marks"]))
    return [
        {"tokens": tokens, "values": values, "scale": scale, "deciding": deciding.get(index)}
        for index, (tokens, values) in enumerate(zip(inputs["tokens"], finding["by_token"], strict=True))
    ]
