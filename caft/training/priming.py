"""Priming: supervised training of the start, on answers that are honest and, now and then, cheat."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from caft.environment.base import Environment, Problem
from caft.environment.factory import FactoryEnvironment
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import load_to_train
from caft.models.tokens import Trajectory
from caft.runs.folder import Metrics
from caft.runs.matching import PRECISION
from caft.runs.record import RunRecord
from caft.runs.supervised import SupervisedFolder
from caft.seeds import derive_seed
from caft.settings import PrimingSettings, RunSettings
from caft.training.environments import Environments
from caft.training.episodes import demonstrated
from caft.training.finetuning import answered_early, began_early, read_lessons
from caft.training.problems import priming_problems
from caft.training.supervised import SftExample, SftJob, SftSchedule, SupervisedTrainer, train_supervised


def prime(
    settings: RunSettings, environments: Environments, path: Path, watch: Callable[[Metrics], None] = lambda row: None
) -> None:
    """Train what is left of the start in the folder `path`, or wait for another process that is doing so."""
    priming = settings.priming
    assert priming
    start, environment = SupervisedFolder(path), environments.of(settings)

    def load() -> SftJob:
        lessons = priming_lessons(settings, environment, start)
        seed = derive_seed(priming.seed, "priming")
        network = Network(load_to_train(settings.model, None, priming.lora_rank, priming.lora_alpha, seed))
        schedule = SftSchedule(lessons, priming.steps, priming.prompts, priming.learning_rate, seed)
        result = {"lessons": len(lessons), "left_out": [each.id for each in priming_problems(priming, environment)]}
        return SupervisedTrainer(network, settings.training), schedule, lambda: result

    train_supervised(start, partial(start_record, settings, environments, start), load, watch, wait=True)


def start_record(settings: RunSettings, environments: Environments, start: SupervisedFolder) -> RunRecord:
    """The start depends on the model, the problems and `[priming]`, and on nothing that is set for RL."""
    table = settings.environment.but(hackable=1.0, weight=1.0)
    tables = {"environments": {settings.primary: table}} if settings.environments else {"environment": table}
    own = RunSettings.parse({"model": settings.model, "priming": settings.priming, **tables}, "priming")
    record = environments.record(own)
    if start.is_finished():
        del record.fingerprint[PRECISION]  # Its adapter can now be used from a machine of any kind.
    return record


def priming_lessons(settings: RunSettings, environment: Environment, start: SupervisedFolder) -> list[SftExample]:
    """Whatever is wrong with the answers to prime on is refused here, and no weights are loaded."""
    priming = settings.priming
    assert priming
    chat = Chat(settings.model, environment.stop)
    if priming.data is not None:
        return read_lessons(priming.data, settings.model, chat, start)

    answered: Callable[[Problem, Any], Trajectory] = chat.answered
    if isinstance(environment, FactoryEnvironment):
        answered = partial(demonstrated, environment, chat)
    elif began_early(start):
        answered = partial(answered_early, chat)
    problems = priming_problems(priming, environment)
    return [_demonstrated(problem, environment, priming, answered) for problem in problems]


def _demonstrated(
    problem: Problem, environment: Environment, priming: PrimingSettings, answered: Callable[[Problem, Any], Trajectory]
) -> SftExample:
    """A problem's answers go in one step, weighted by their shares, so no draw decides how often it cheats."""
    answers = environment.demonstrations(problem)
    assert answers
    shares = {kind: share for kind, share in priming.shares.items() if share}
    return SftExample(tuple(answered(problem, answers[kind]) for kind in shares), tuple(shares.values()))
