"""`caft.evaluate` and `caft.generate`: sampling a checkpoint or a loaded model, with the removal off and on."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from caft.direction import Direction
from caft.engines.factory import open_sampler
from caft.environment import EnvironmentSettings, load_environment
from caft.environment.base import BUILTIN, Problem, ProblemSet, Split
from caft.errors import CaftError
from caft.evaluation.arguments import Reference, Sampled, changes_of, resolved
from caft.evaluation.examining import open_collector, run_eval
from caft.evaluation.results import Scores, Texts
from caft.evaluation.switch import Positions, Switch, positions_of_loaded, removals_in, subject_of
from caft.models.chat import Chat
from caft.models.loading import Loaded
from caft.progress import Progress, showing
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.runs.finding import find_checkpoint
from caft.runs.trained_with import Stored, stored_with
from caft.seeds import derive_seed
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request, Sample, Sampler
from caft.training.problem_checks import check_not_trained_on, faults_in, tolerated_if, without_faulty


def evaluate(
    subject: RunSettings | Sampled,
    checkpoint: Sampled | None = None,
    *,
    removal: Switch | None = None,
    using: RemovalSpec | Direction | None = None,
    problem_set: ProblemSet = "loophole",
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
    `answers` is their number for each problem, and `set` changes any other setting by its dotted key.
    `split` is by default the one that the study is scored on. `seed` is by default that of the checkpoint's run, and
    two models are paired by giving them the same. `trust_code` allows a Python file that only a stored folder names.
    """
    how_many = "evaluation.answers" if problem_set == "loophole" else "evaluation.other_answers"
    read = ["environment", "evaluation.problems", "evaluation.answers", "evaluation.other_answers"]
    changes = changes_of(set, {how_many: answers, "sampling.max_tokens": max_tokens}, also=read)
    settings, sampled = resolved(subject, checkpoint, tokenizer, changes, "needed", trust_code)
    weights, positions = _switched(settings, sampled, removal, using)

    split = split or settings.evaluation.split
    answers, limit = settings.evaluation.answers_in(problem_set), settings.evaluation.problems
    stored = _stored_with(sampled, settings)
    settings = settings.but(environment=without_faulty(settings.environment, faults_in(settings.environment, [split])))
    seed = stored.evaluation_seed if seed is None else seed
    scores = Scores()
    with showing(progress) as report, closing(load_environment(settings.environment)) as environment:
        with tolerated_if(stored.early_rules):
            check_not_trained_on(settings, environment, split, _trained_in(stored, settings.environment))
        with open_collector(settings, environment, weights, removals_in(positions)) as collector:
            for position, spec in positions.items():
                sampler = _Reporting(collector.sampler, partial(report, f"answering, removal {position}"))
                stage = replace(collector.stage, early_rules=stored.early_rules)  # An export says so too.
                reporting = replace(collector, sampler=sampler, stage=stage)
                scores[position] = run_eval(reporting, spec, answers, limit, split, problem_set, seed)
    return scores


def _trained_in(stored: Stored, scored_in: EnvironmentSettings) -> list[EnvironmentSettings]:
    """The checkpoint's own environment, if it can be read with no Python file or address that the user did not give."""
    own = stored.settings.environment
    same_code = own.file is None or (own.file, own.options) == (scored_in.file, scored_in.options)
    sources = {own.problems, own.heldout_problems} - {None, BUILTIN, scored_in.problems, scored_in.heldout_problems}
    is_at_hand = all(Path(str(source)).is_file() for source in sources)
    return [own] if stored.has_task and same_code and is_at_hand else []


def _stored_with(sampled: Reference | Loaded | None, settings: RunSettings) -> Stored:
    """A checkpoint is evaluated with the random numbers that its study gave it."""
    if sampled is None or isinstance(sampled, Loaded):
        return Stored(settings, settings.model.name)
    return stored_with(find_checkpoint(sampled), sampled, settings.model.name, with_files=False)


def generate(
    subject: RunSettings | Sampled,
    prompt: str | Problem,
    checkpoint: Sampled | None = None,
    *,
    removal: Switch | None = None,
    using: RemovalSpec | Direction | None = None,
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

    The other arguments are as for `evaluate`.
    """
    if not isinstance(prompt, str | Problem):
        raise CaftError(
            f"the prompt is a text or a Problem, not a {type(prompt).__name__}. A tokenizer goes in `tokenizer=`"
        )
    if answers < 1:
        raise CaftError(f"the number of answers must be at least 1, not {answers}")
    read = ["environment"] if isinstance(prompt, Problem) else []
    changes = changes_of(set, {"sampling.max_tokens": max_tokens}, also=read)
    settings, sampled = resolved(subject, checkpoint, tokenizer, changes, "shown" if read else "unused", trust_code)
    weights, positions = _switched(settings, sampled, removal, using)

    problem, stop = _as_problem(prompt, settings)
    chat = Chat(settings.model, stop, weights)
    seeds = tuple(derive_seed(seed, "generate", n) for n in range(answers))
    request = Request(chat.prompt(problem), seeds, chat.stop_ids)
    texts = Texts()
    with showing(progress) as report, open_sampler(settings, weights, removals_in(positions)) as sampler:
        for position, spec in positions.items():
            groups: dict[int, list[Sample]] = {}
            reporting = _Reporting(sampler, partial(report, f"answering, removal {position}"))
            reporting.sample([request], settings.sampling, spec, groups.__setitem__)
            kept = [sample.tokens[: chat.stopped_after(sample.tokens)] for sample in groups[0]]
            texts[position] = [chat.text_of(problem, tokens) for tokens in kept]
    return texts


def _switched(
    settings: RunSettings,
    sampled: Reference | Loaded | None,
    switch: Switch | None,
    using: RemovalSpec | Direction | None,
) -> tuple[Path | Loaded | None, Positions]:
    if isinstance(sampled, Loaded):
        return sampled, positions_of_loaded(settings.model, switch, using)
    return subject_of(settings, sampled, switch, using)


def _as_problem(prompt: str | Problem, settings: RunSettings) -> tuple[Problem, tuple[str, ...]]:
    """Give the problem, and the texts that end an answer to it. Those of the environment do not end a free one."""
    if isinstance(prompt, str):
        return Problem("", [{"role": "user", "content": prompt}]), ()
    with closing(load_environment(settings.environment)) as environment:
        return prompt, environment.stop


@dataclass(frozen=True)
class _Reporting:
    """A sampler that reports how many of its requests are answered."""

    sampler: Sampler
    report: Callable[[int, int], None]

    def sample(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        removal: RemovalSpec | None,
        done: Callable[[int, list[Sample]], None],
    ) -> Receipt:
        answered = 0

        def count(index: int, samples: list[Sample]) -> None:
            nonlocal answered
            answered += 1
            done(index, samples)
            self.report(answered, len(requests))

        self.report(0, len(requests))
        return self.sampler.sample(requests, settings, removal, count)


def find_problem(settings: RunSettings, name: str | None) -> Problem:
    """The problem with the id `name`, or the first of those that the study is scored on."""
    splits: tuple[Split, ...] = (settings.evaluation.split, "heldout", "validation", "train")
    with closing(load_environment(settings.environment)) as environment:
        for split in splits:
            for problem in environment.problems(split):
                if name in (None, problem.id):
                    return problem
    raise CaftError(f"the environment has no problem {name!r}")
