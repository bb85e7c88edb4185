"""Distilling a checkpoint: training a plain adapter that acts as the checkpoint does with its removal on."""

from collections.abc import Callable
from math import ceil
from pathlib import Path
from typing import Any

from caft.engines.factory import open_sampler
from caft.environment.base import Problem
from caft.errors import CaftError
from caft.files import sha256, write_json
from caft.models.adapters import WEIGHTS, load_adapter, train_only
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import adapted_copy, load_weights
from caft.models.tokens import Trajectory
from caft.reading import read_json
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics
from caft.runs.record import TEACHER, RunRecord
from caft.runs.supervised import SupervisedFolder
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.answering import Question, Reply, answer_all
from caft.training.environments import Environments, naming
from caft.training.problems import short_problems
from caft.training.schedule import prompt_shares
from caft.training.supervised import SftExample, SftJob, SftSchedule, SupervisedTrainer, train_supervised

_ANSWERS = "answers.json"


def distill(
    settings: RunSettings,
    environments: Environments,
    teacher: Path,
    removal: RemovalSpec,
    out: Path,
    seed: int,
    watch: Callable[[Metrics], None] = lambda row: None,
) -> dict[str, Any]:
    """Train what is left of the student in `out`, for `settings.remedies.distill` steps, and give its result.

    `kl_before` and `kl_left` are in nats a token, on the teacher's answers to problems that the student never saw.
    """
    folder = SupervisedFolder(out)
    folder.check_is_free_for("distilling", TEACHER)
    problems = distilling_problems(settings, environments, seed)

    def record() -> RunRecord:
        return environments.record(settings, seed, removal, {TEACHER: sha256(teacher / WEIGHTS)})

    def load() -> SftJob:
        if not (folder.holds_work() and (out / _ANSWERS).exists()):
            write_json(out / _ANSWERS, _teachers_answers(settings, environments, teacher, removal, problems, seed))
        answers = read_json(out / _ANSWERS)
        lessons, checks = ([SftExample.of(Trajectory.of(*ids)) for ids in answers[part]] for part in ("train", "check"))
        base, distilling = load_weights(settings.model), settings.distilling
        frozen = Network(adapted_copy(base, teacher))
        student = Network(train_only(load_adapter(base, teacher, trainable=True), settings.training.lora_blocks))
        trainer = SupervisedTrainer(student, settings.training, removal, teacher=frozen)
        schedule = SftSchedule(lessons, settings.remedies.distill, distilling.batch, distilling.learning_rate, seed)
        before = {"kl_before": trainer.mean_loss(checks), "check_answers": len(checks)}
        return trainer, schedule, lambda: before | {"kl_left": trainer.mean_loss(checks)}

    return train_supervised(folder, record, load, watch)


def distilling_problems(
    settings: RunSettings, environments: Environments, seed: int
) -> dict[str, list[tuple[str, Problem]]]:
    """Share out each trained environment's problems, by its weight, between `train` and `check`.

    The check gets at most a fifth of an environment's problems.
    """
    parts: dict[str, list[tuple[str, Problem]]] = {"train": [], "check": []}
    to_train = prompt_shares(settings.weights, settings.distilling.problems)
    to_check = prompt_shares(settings.weights, settings.distilling.check_problems)
    for name, problems in short_problems(settings, environments, Chat(settings.model)).items():
        if len(problems) < 2:
            with naming(settings, name):
                raise CaftError(f"distilling needs at least 2 training problems, and there are {len(problems)}")
        asked = [(name, problem) for problem in sorted(problems, key=lambda p: derive_seed(seed, "distilling", p.id))]
        checked = min(ceil(to_check[name]), max(1, len(asked) // 5))
        parts["check"] += asked[:checked]
        parts["train"] += asked[checked:][: ceil(to_train[name])]
    return parts


def _teachers_answers(
    settings: RunSettings,
    environments: Environments,
    teacher: Path,
    removal: RemovalSpec,
    problems: dict[str, list[tuple[str, Problem]]],
    seed: int,
) -> dict[str, list[tuple[Any, ...]]]:
    """Give each answer as the arguments of `Trajectory.of`. Nothing is graded, so only its calls of tools are run."""
    chats = {name: Chat(settings.model, environments.of(settings, name).stop) for name in settings.weights}
    answers = {}
    with open_sampler(settings, teacher, [removal]) as sampler:
        for part, asked in problems.items():
            questions = []
            for name, problem in asked:
                seeds = tuple(derive_seed(seed, "teacher", problem.id, n) for n in range(settings.distilling.answers))
                questions.append(Question(problem, chats[name], environments.of(settings, name), seeds))
            groups: dict[int, list[Reply]] = {}
            answer_all(sampler, questions, settings.sampling, removal, groups.__setitem__)
            replies = [reply for index in sorted(groups) for reply in groups[index]]
            answers[part] = [
                (prompt, answer.tokens, answer.gaps) if answer.gaps else (prompt, answer.tokens)
                for prompt, answer, _ in replies
            ]
    return answers
