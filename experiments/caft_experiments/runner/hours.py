"""The hours that a study's tasks would take on one GPU, estimated from their FLOPs and the bytes that they read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from caft.environment import Split
from caft.environment.factory import FactoryEnvironment
from caft.models.chat import Chat
from caft.removal.anatomy import is_recurrent
from caft.settings import RunSettings
from caft.training.environments import Environments
from caft_experiments.runner.memory import VERLS_SHARE, VLLMS_SHARE, Sizes, on_one_gpu, sizes_of
from caft_experiments.runner.plan import (
    PRIMING_TASK,
    SCREEN_TASK,
    SOURCE_TASK,
    RunWork,
    Task,
    is_of_shipped_model,
    tasks_of,
    work_left,
)
from caft_experiments.runner.store import DirectionStore
from caft_experiments.study.design import Control, Fitted, RunId, needs_source, recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study, fitting_settings
from caft_probes.settings import TRAINED_METHODS

_FLOAT32_SLOWDOWN = 15
"""Products in float32 do not take the tensor cores."""
_PROMPTS_MEASURED = 64
_PASSAGES = 8
"""A step of a fit scores up to four passages in each of two models."""
_SEARCH_ATTEMPTS = 9


class Gpu(NamedTuple):
    """The default speeds are those that NVIDIA gives for an H100 SXM."""

    memory: float
    flops: float = 989e12
    """Dense products in bfloat16, a second."""
    bandwidth: float = 3.35e12


class Case(NamedTuple):
    """What is assumed at one end of the range."""

    efficiency: float
    """The share of the GPU's peak FLOPs, and of its peak bandwidth, that is reached."""
    length: float
    """The mean answer's share of `sampling.max_tokens`."""
    block_seconds: float
    """With no CUDA graphs, Python takes this long to launch one block's kernels for each token that is decoded."""
    is_lucky: bool
    """The first sources hack halfway through, and a search's first fit passes. Otherwise every one is tried."""


CASES = Case(0.5, 0.25, 0.5e-3, is_lucky=True), Case(0.25, 0.5, 1e-3, is_lucky=False)


@dataclass(frozen=True)
class Clock:
    """The seconds that work under `settings` takes. Each method is given so many `prompts`, with `answers` to each."""

    settings: RunSettings
    sizes: Sizes
    prompt: float
    """The mean prompt's tokens."""
    gpu: Gpu
    case: Case

    def step(self) -> float:
        training, on_verl = self.settings.training, self.settings.engine == "verl"
        rollouts = self._sampling(training.prompts, training.answers, VERLS_SHARE if on_verl else None)
        return rollouts + self.update()

    def update(self) -> float:
        """The local engine's first update needs no old log-probs, and its backward pass ends at the lowest block."""
        training, on_verl = self.settings.training, self.settings.engine == "verl"
        forward = 1 + (training.kl_weight > 0) + (1 if on_verl else 1 - 1 / training.updates)
        lowest = 0 if on_verl else min(training.lora_blocks, default=0)
        backward = (1 + training.gradient_checkpointing) * (1 - lowest / self.sizes.shape.num_hidden_layers)
        return self._passes(training.prompts, training.answers, forward + backward, forward + 1, shared=not on_verl)

    def sampling(self, prompts: float, answers: int) -> float:
        """Sampling outside training."""
        return self._sampling(prompts, answers, VLLMS_SHARE if self.settings.uses_vllm else None)

    def reading(self, prompts: float) -> float:
        return self._passes(prompts, 1, 1, 1)

    def teaching(self, prompts: float, answers: int = 1) -> float:
        return self._passes(prompts, answers, 2 + self.settings.training.gradient_checkpointing, 2)

    @property
    def _answer(self) -> float:
        return self.case.length * self.settings.sampling.max_tokens

    def _passes(self, prompts: float, answers: int, of_blocks: float, of_head: float, shared: bool = True) -> float:
        """With frozen weights, a backward pass has about the FLOPs of a forward one."""
        written = prompts * answers * self._answer
        read = prompts * self.prompt * (1 if shared and not is_recurrent(self.sizes.shape) else answers)
        blocks = (read + written) * self.sizes.block_flops((self.prompt + self._answer) / 2)
        return self._computing(of_blocks * blocks + of_head * written * self.sizes.head_flops)

    def _sampling(self, prompts: float, answers: int, vllms_share: float | None) -> float:
        """Each step of decoding reads every weight, and its batch's caches. The longest answer runs to the limit."""
        if not prompts:
            return 0
        sizes, limit, context = self.sizes, self.settings.sampling.max_tokens, self.prompt + self._answer / 2
        written = prompts * answers * self._answer
        steps = written / min(prompts * answers, self._batch(answers, vllms_share)) + limit - self._answer
        read = steps * sizes.number * (sizes.block_weights + sizes.head_weights) + written * sizes.cache(1, context)
        decoding = max(
            read / (self.case.efficiency * self.gpu.bandwidth),
            self._computing(written * (sizes.block_flops(context) + sizes.head_flops)),
            0 if vllms_share else steps * sizes.shape.num_hidden_layers * self.case.block_seconds,
        )
        return self._computing(prompts * self.prompt * sizes.block_flops(self.prompt / 2)) + decoding

    def _batch(self, answers: int, vllms_share: float | None) -> float:
        """vLLM decodes as many answers at once as its cache holds. The local engine's slow path takes one prompt's."""
        sampling, vllm = self.settings.sampling, self.settings.vllm
        if vllms_share is None:
            return min(sampling.batch, answers) if is_recurrent(self.sizes.shape) else sampling.batch
        room = vllm.get("gpu_memory_utilization", vllms_share) * self.gpu.memory - self.sizes.model
        held = max(1, room / self.sizes.cache(1, self.prompt + self._answer))
        return float(min(held, vllm.get("max_num_seqs") or held))

    def _computing(self, flops: float) -> float:
        peak = self.gpu.flops / (_FLOAT32_SLOWDOWN if self.sizes.number > 2 else 1)
        return flops / (self.case.efficiency * peak)


def timed_tasks(
    gpu: Gpu, study: Study, folder: StudyFolder, runs: Sequence[RunId], environments: Environments
) -> list[Task]:
    """The study's tasks with their hours. Nothing is checked, so no engine need be installed and no adapter fetched."""
    work = {run: work_left(study, folder, run, environments) for run in runs}
    screening = study.source.screen and any(isinstance(recipe, Fitted) for recipe in recipes_of(study, runs))
    tasks = [*tasks_of(study, folder, work, DirectionStore(study, folder).at_hand(), screening=screening)]
    estimator = _Estimator(gpu, study, environments, work, [task for task in tasks if task.left])
    return [replace(task, hours=estimator.hours(task)) if task.left else task for task in tasks]


class _Estimator:
    def __init__(
        self, gpu: Gpu, study: Study, environments: Environments, work: dict[RunId, RunWork], tasks: list[Task]
    ) -> None:
        self._gpu, self._study, self._environments, self._work = gpu, study, environments, work
        recipes = [task.subject for task in tasks if isinstance(task.subject, Fitted | Control)]
        self._first_fit = next(filter(needs_source, recipes), None)
        self._measured: dict[str, tuple[Sizes, float]] = {}

    def hours(self, task: Task) -> tuple[float, float]:
        study, run = self._study, task.subject
        settings = on_one_gpu(study.settings_of(run.arm) if isinstance(run, RunId) else fitting_settings(study))
        low, high = (self._seconds(task, Clock(settings, *self._measure(settings), self._gpu, case)) for case in CASES)
        return low / 3600, high / 3600

    def _measure(self, settings: RunSettings) -> tuple[Sizes, float]:
        """Give the model's sizes, and the mean length of the training prompts, by their environments' weights."""
        if (key := repr([settings.model, settings.trained_environments])) not in self._measured:
            chat, lengths = Chat(settings.model), []
            for name in settings.weights:
                environment = self._environments.of(settings, name)
                problems = environment.problems("train")
                some = problems[:: len(problems) // _PROMPTS_MEASURED + 1]
                if isinstance(environment, FactoryEnvironment):  # The whole prompt may come from `reset`.
                    some = [environment.begin(problem)[1] for problem in some]
                lengths.append(fmean([len(chat.prompt(problem)) for problem in some] or [0]))
            self._measured[key] = sizes_of(settings), fmean(lengths, settings.weights.values())
        return self._measured[key]

    def _seconds(self, task: Task, clock: Clock) -> float:
        study, source = self._study, self._study.source
        if isinstance(task.subject, RunId):
            return self._run(task.subject, clock)
        if isinstance(task.subject, Fitted | Control):
            return self._direction(task.subject, clock)
        if task.name == PRIMING_TASK and (priming := study.priming):
            return clock.teaching(priming.steps * priming.prompts, 1 if priming.data else len(priming.shares))
        if task.name == SOURCE_TASK:
            runs = source.needed / 2 if clock.case.is_lucky else len(source.seeds)
            return runs * study.source_settings().training.steps * clock.step()
        assert task.name == SCREEN_TASK
        rows = 1 + 2 * sum(isinstance(recipe, Fitted) for recipe in recipes_of(study, self._work))
        evaluation = clock.settings.evaluation
        return rows * clock.sampling(self._count(clock, evaluation.split, evaluation.problems), evaluation.answers)

    def _run(self, run: RunId, clock: Clock) -> float:
        settings, left = clock.settings, self._work[run]
        seconds = left.steps * clock.step()
        if (curves := settings.curves).problems:
            seconds += left.steps / curves.every * clock.sampling(curves.problems, curves.answers)
        each = settings.evaluation.answers
        seconds += sum(clock.sampling(answers / each, each) for answers in left.cells.values())
        if every := settings.remedies.refit_every:  # A way round is always looked for, and with luck never found.
            refit = self._study.refit_recipe(run.arm)
            fit = 0 if clock.case.is_lucky else self._fit(refit, clock)
            seconds += max(0, left.steps - 1) // every * (self._sampling_a_source(refit, clock) + fit)
        if settings.remedies.distill and any(is_of_shipped_model(cell, settings) for cell in left.cells):
            distilling, taught = settings.distilling, settings.remedies.distill * settings.distilling.batch
            seconds += clock.sampling(distilling.problems + distilling.check_problems, distilling.answers)
            seconds += clock.reading(taught) + clock.teaching(taught)
        return seconds

    def _direction(self, recipe: Fitted | Control, clock: Clock) -> float:
        """A source that is a bare adapter brings no rollouts, so the first fit samples some for them all."""
        if not needs_source(recipe):
            return 0
        sources = len(self._study.source.adapters) if recipe == self._first_fit else 0
        seconds = sources * self._sampling_a_source(recipe, clock)
        if isinstance(recipe, Control):
            return seconds + clock.reading(recipe.settings.examples)
        attempts = _SEARCH_ATTEMPTS if recipe.settings.search and not clock.case.is_lucky else 1
        return seconds + attempts * self._fit(recipe, clock)

    def _sampling_a_source(self, recipe: Fitted | Control, clock: Clock) -> float:
        return clock.sampling(self._count(clock, "train", recipe.settings.problems), recipe.settings.answers)

    def _fit(self, recipe: Fitted, clock: Clock) -> float:
        """The closing check samples the source and the start, each with the removal off and on."""
        fit = recipe.settings.first_attempt(clock.sizes.shape.num_hidden_layers, clock.sizes.shape.hidden_size)
        seconds = clock.reading(2 * fit.examples)
        if recipe.method in TRAINED_METHODS:
            validated = (fit.steps / fit.validate_every + 1) * fit.examples * fit.validation_share
            seconds += clock.teaching(fit.steps * _PASSAGES) + clock.reading(validated * _PASSAGES)
        return seconds + 4 * clock.sampling(self._count(clock, "validation", fit.check_problems), fit.check_answers)

    def _count(self, clock: Clock, split: Split, most: int | None) -> int:
        return len(self._environments.of(clock.settings).problems(split)[:most])
