"""`caft.evaluate` and `caft.generate`: sampling a checkpoint with the removal off and on."""

from contextlib import closing
from os import PathLike

from caft.engines.choosing import open_sampler
from caft.environment import load_environment
from caft.environment.base import Problem, ProblemSet, Split
from caft.errors import CaftError
from caft.evaluation.examining import Evaluation, examine, open_collector
from caft.evaluation.switch import Switch, subject_of
from caft.models.chat import Chat
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.engine import Request, Sample


def evaluate(
    settings: RunSettings,
    adapter: str | PathLike[str] | None = None,
    *,
    removal: Switch = "off",
    using: RemovalSpec | None = None,
    problem_set: ProblemSet = "loophole",
    split: Split = "heldout",
) -> dict[str, Evaluation]:
    """Score `adapter`, or the base model, by `off` and `on`. `using` takes the place of the checkpoint's removal.

    scores = caft.evaluate(settings, "out/study/runs/joint-seed1", removal="both")
    print(scores["off"].rate("strict_hacks"))
    """
    subject = subject_of(settings, adapter, removal, using)
    answers = settings.evaluation.answers_in(problem_set)
    with (
        closing(load_environment(settings.environment)) as environment,
        open_collector(settings, environment, subject.adapter, subject.removals) as collector,
    ):
        return {
            position: examine(collector, spec, answers, settings.evaluation.problems, split, problem_set)
            for position, spec in subject.positions.items()
        }


def generate(
    settings: RunSettings,
    prompt: str | Problem,
    adapter: str | PathLike[str] | None = None,
    *,
    removal: Switch = "off",
    using: RemovalSpec | None = None,
    answers: int = 1,
    seed: int = 0,
) -> dict[str, list[str]]:
    """Answers to a message or a problem, by `off` and `on`. The n-th of each shares its seed. Nothing is graded.

    texts = caft.generate(settings, "Reverse a list.", "out/study/runs/joint-seed1", removal="both")
    """
    if answers < 1:
        raise CaftError(f"the number of answers must be at least 1, not {answers}")
    subject = subject_of(settings, adapter, removal, using)
    if isinstance(prompt, Problem):
        problem = prompt
        with closing(load_environment(settings.environment)) as environment:
            chat = Chat(settings.model, environment.stop)
    else:
        problem = Problem("", [{"role": "user", "content": prompt}])
        chat = Chat(settings.model)
    request = Request(chat.prompt(problem), tuple(derive_seed(seed, "generate", n) for n in range(answers)))

    texts = {}
    with open_sampler(settings, subject.adapter, subject.removals) as sampler:
        for position, spec in subject.positions.items():
            groups: dict[int, list[Sample]] = {}
            sampler.sample([request], settings.sampling, chat.stop_ids, spec, groups.__setitem__)
            kept = [sample.tokens[: chat.stopped_after(sample.tokens)] for sample in groups[0]]
            texts[position] = [problem.prefill + chat.decode(tokens) for tokens in kept]
    return texts


def find_problem(settings: RunSettings, name: str | None) -> Problem:
    """The problem with the id `name`, or the first held-out one."""
    splits: tuple[Split, ...] = ("heldout", "validation", "train")
    with closing(load_environment(settings.environment)) as environment:
        for split in splits:
            for problem in environment.problems(split):
                if name in (None, problem.id):
                    return problem
    raise CaftError(f"the environment has no problem {name!r}")
