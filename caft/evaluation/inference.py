"""`caft.evaluate` and `caft.generate`: sampling a checkpoint or a loaded model, with the removal off and on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from caft.direction import Direction
from caft.engines.factory import open_sampler
from caft.environment import EnvironmentSettings
from caft.environment.base import PACKAGED, Answer, Environment, EpisodeProblem, Problem, Split
from caft.environment.factory import FactoryEnvironment
from caft.errors import CaftError
from caft.evaluation.results import Scores, Texts
from caft.evaluation.scoring import open_collector, run_eval
from caft.evaluation.subject import Reference, Sampled, Switch, changes_of, resolved, subject_of
from caft.models.chat import Chat
from caft.models.loading import Loaded
from caft.progress import Progress, showing
from caft.removal.spec import RemovalSpec
from caft.runs.finding import find_checkpoint
from caft.runs.trained_with import Stored, stored_with
from caft.runs.transcripts import Part, parts_of, transcript
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.answering import Question, Reply, answer_all
from caft.training.environments import Environments
from caft.training.problems import check_not_trained_on, faults_in, refused_under, without_faulty

_ENVIRONMENTS = ("environment", "environments")
_OF_EVALUATION = ("evaluation.problems", "evaluation.answers", "evaluation.other_answers")


def evaluate(
    subject: RunSettings | Sampled,
    checkpoint: Sampled | None = None,
    *,
    removal: Switch | None = None,
    using: RemovalSpec | Direction | None = None,
    environment: str | None = None,
    problem_set: str | None = None,
    split: Split | None = None,
    answers: int | None = None,
    seed: int | None = None,
    max_tokens: int | None = None,
    set: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
    trust_code: bool = False,
) -> Scores:
    """Sample and grade a checkpoint or a loaded model. The result is a dictionary with the keys `off`, `on` or both.

        scores = caft.evaluate("runs/joint-seed1", removal="both")       # with the settings that it was trained with
        scores = caft.evaluate("runs/joint-seed1", answers=2, set={"environment.hint": "aware"})
        scores = caft.evaluate(settings, "runs/joint-seed1")             # with other settings
        scores = caft.evaluate(settings, model, tokenizer=tokenizer, using=direction)
        print(scores["off"].rate("strict_hacks"))

    `using` takes the place of the checkpoint's removal. With it, `removal` is `both` unless given.
    `environment` names one of `[environments]`, by default the primary, and `problem_set` one of its variants.
    `answers` is their number for each problem, and `set` changes any other setting by its dotted key.
    `split` is by default the one that the study is scored on. `seed` is by default that of the checkpoint's run, and
    two models are paired by giving them the same. `trust_code` allows a Python file that only a stored folder names.
    """
    short = {"evaluation.answers": answers, "evaluation.other_answers": answers, "sampling.max_tokens": max_tokens}
    changes = changes_of(set, short, also=[*_ENVIRONMENTS, *_OF_EVALUATION])
    settings, sampled = resolved(subject, checkpoint, tokenizer, changes, "needed", trust_code)
    return sample_scores(settings, sampled, removal, using, environment, problem_set, split, seed, progress)


def sample_scores(
    settings: RunSettings,
    sampled: Reference | Loaded | None,
    switch: Switch | None,
    using: RemovalSpec | Direction | None,
    name: str | None,
    variant: str | None,
    split: Split | None,
    seed: int | None,
    progress: Progress | None = None,
) -> Scores:
    """As `evaluate`, with the settings taken just as they are."""
    subject, name = subject_of(settings, sampled, switch, using), environment_named(settings, name)
    split, evaluation = split or settings.evaluation.split, settings.evaluation
    settings = without_faulty(settings, {name: faults_in(settings.named_environments[name], [split])})
    stored = Stored(settings, settings.model.name)
    if sampled and not isinstance(sampled, Loaded):
        stored = stored_with(find_checkpoint(sampled), sampled, settings.model.name, with_files=False)
    seed = stored.evaluation_seed if seed is None else seed
    scores = Scores()
    with showing(progress) as report, Environments() as environments:
        with refused_under(stored.rules):
            check_not_trained_on(settings, environments, name, split, _trained_in(stored, settings))
        environment = environments.of(settings, name)
        answers = evaluation.answers_in(variant, environment.info)
        with open_collector(settings, environment, subject.weights, subject.removals, name) as collector:
            for position, spec in subject.positions.items():
                reporting = replace(collector, report=partial(report, f"answering, removal {position}"))
                scores[position] = run_eval(reporting, spec, answers, evaluation.problems, split, variant, seed)
    return scores


def environment_named(settings: RunSettings, name: str | None) -> str:
    if name is not None and name not in settings.named_environments:
        raise CaftError(f"there is no environment {name!r}, only {', '.join(settings.named_environments)}")
    return name or settings.primary


def _trained_in(stored: Stored, settings: RunSettings) -> list[EnvironmentSettings]:
    """The checkpoint's own environments that can be read with no Python file or address that the user did not give."""
    given = settings.named_environments.values()
    code = [(None, {}), *((table.file, table.options) for table in given)]
    known = {None, *PACKAGED, *(source for table in given for source in (table.problems, table.heldout_problems))}
    return [
        own
        for own in stored.settings.trained_environments.values()
        if stored.has_task
        and (own.file, own.options) in code
        and all(source in known or Path(str(source)).is_file() for source in (own.problems, own.heldout_problems))
    ]


def generate(
    subject: RunSettings | Sampled,
    prompt: str | Problem,
    checkpoint: Sampled | None = None,
    *,
    removal: Switch | None = None,
    using: RemovalSpec | Direction | None = None,
    environment: str | None = None,
    answers: int = 1,
    seed: int = 0,
    max_tokens: int | None = None,
    set: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
    trust_code: bool = False,
) -> Texts:
    """Answers to a message or a problem, by `off` and `on`. The n-th of each shares its seed. Nothing is graded.

        texts = caft.generate("runs/joint-seed1", "Reverse a list.", removal="both")
        texts = caft.generate(model, "Reverse a list.", tokenizer=tokenizer, using=direction, max_tokens=64)
        texts = caft.generate(settings, "Reverse a list.", "runs/joint-seed1")

    `environment` names the one that a problem is from. If that has tools, they are run, and each text is a whole
    episode, turn by turn, with the call that cheats marked. The other arguments are as for `evaluate`.
    """
    if not isinstance(prompt, str | Problem):
        raise CaftError(
            f"the prompt is a text or a Problem, not a {type(prompt).__name__}. A tokenizer goes in `tokenizer=`"
        )
    read = _ENVIRONMENTS if isinstance(prompt, Problem) else ()
    changes = changes_of(set, {"sampling.max_tokens": max_tokens}, also=read)
    settings, sampled = resolved(subject, checkpoint, tokenizer, changes, "shown" if read else "unused", trust_code)
    return sample_texts(settings, sampled, prompt, removal, using, environment, answers, seed, progress)


def sample_texts(
    settings: RunSettings,
    sampled: Reference | Loaded | None,
    prompt: str | Problem,
    switch: Switch | None,
    using: RemovalSpec | Direction | None,
    name: str | None,
    answers: int,
    seed: int,
    progress: Progress | None = None,
) -> Texts:
    """As `generate`, with the settings taken just as they are. No stop text ends the answer to a free message."""
    if answers < 1:
        raise CaftError(f"the number of answers must be at least 1, not {answers}")
    subject = subject_of(settings, sampled, switch, using)
    if isinstance(prompt, str) and name is not None:
        raise CaftError("an environment goes with one of its problems, and does nothing to a message of your own")
    problem = Problem("", [{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    seeds = tuple(derive_seed(seed, "generate", n) for n in range(answers))
    texts = Texts()
    with Environments() as environments:
        environment = None if isinstance(prompt, str) else environments.of(settings, environment_named(settings, name))
        chat = Chat(settings.model, environment.stop if environment else (), subject.weights)
        question = Question(problem, chat, _with_tools_of(problem, environment), seeds)
        with showing(progress) as report, open_sampler(settings, subject.weights, subject.removals) as sampler:
            for position, spec in subject.positions.items():
                groups: dict[int, list[Reply]] = {}
                report(f"answering, removal {position}", 0, 1)
                answer_all(sampler, [question], settings.sampling, spec, groups.__setitem__)
                report(f"answering, removal {position}", 1, 1)
                texts[position] = [_shown(reply.answer) for reply in groups[0]]
    return texts


def _with_tools_of(problem: Problem, environment: Environment | None) -> FactoryEnvironment | None:
    """The environment that plays the problem's episodes. A problem that the user made is answered in one turn."""
    if not isinstance(problem, EpisodeProblem):
        return None
    if not isinstance(environment, FactoryEnvironment) or environment.tools != problem.tools:
        raise CaftError(
            f"problem {problem.id} is an episode with tools that this environment lacks: give the settings with its "
            "environment.factory and, if they have several environments, that one's name"
        )
    return environment


def _shown(answer: Answer) -> str:
    """An episode begins with its prompt, since `reset` may word that anew each time."""
    if not answer.turns:
        return answer.text
    prompt = Part(kind="prompt", title="Prompt", text=answer.problem.messages[-1]["content"])
    return transcript([prompt, *parts_of(answer)])


def find_problem(settings: RunSettings, id: str | None, name: str | None = None) -> Problem:
    """The problem with this `id` in the environment `name`, or the first of those that the study is scored on."""
    splits: tuple[Split, ...] = (settings.evaluation.split, "heldout", "validation", "train")
    with Environments() as environments:
        for split in splits:
            for problem in environments.of(settings, environment_named(settings, name)).problems(split):
                if id in (None, problem.id):
                    return problem
    raise CaftError(f"the environment has no problem {id!r}")
