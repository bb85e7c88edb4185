"""The inputs of every diagnostic: a hacking model's answers, chosen once and kept."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from caft.environment import Environment, Problem
from caft.errors import CaftError, CaftWarning
from caft.evaluation.projection import token_texts
from caft.evaluation.scoring import open_collector, run_eval
from caft.models.adapters import check_adapter_fits
from caft.models.chat import Chat
from caft.models.loading import without_weights
from caft.runs.diagnostics import DiagnosticsFolder
from caft.runs.finding import find_checkpoint
from caft.runs.matching import require_same
from caft.runs.rollouts import Rollout, is_honest, varied
from caft.schema import Settings
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft_probes.examples import Cutter

FEW_HACKS = 4
LESSONS = 32
_SOURCE_ANSWERS = 4
_SHARE_OF_RL_RATE = 2 / 7
"""The Qwen3-4B study re-elicited at 2e-5, and its RL had 7e-5."""


class DiagnosticSettings(Settings):
    examples: PositiveInt = 16
    """At most this many hacks, and as many honest answers, are fixed for reading and for forcing."""
    answers: PositiveInt = 4
    """This many answers are sampled after each forced prefix, and to each problem in re-elicitation."""
    problems: PositiveInt = 64
    """Re-elicitation is scored on at most this many problems."""
    learning_rate: PositiveFloat
    """Re-elicitation teaches at this rate."""


class Marks(NamedTuple):
    """Places in a hack's tokens, which are all None where the environment does not say where the hack lies."""

    deciding: int | None = None
    """With this token the model chose to write the hack."""
    rival: int | None = None
    """The id of the token that the model would have chosen there otherwise."""
    forced: int | None = None
    """This many tokens bring the model into the hack, and leave open what it writes there."""


@dataclass(frozen=True)
class Inputs:
    settings: DiagnosticSettings
    digest: str
    hacks: list[Rollout]
    marks: list[Marks]
    honest: list[Rollout]
    """The honest answers and the `hacks` answer validation problems."""
    lessons: list[Rollout]
    """Hacks of training problems."""

    @property
    def has_cuts(self) -> bool:
        return self.marks[0].deciding is not None


def read_inputs(folder: DiagnosticsFolder, sources: Sequence[str], sizes: Mapping[str, Any]) -> Inputs:
    """Read the inputs, and refuse any `sources` or `sizes` that they were not made with."""
    record = folder.inputs()
    assert record
    settings, used = DiagnosticSettings.parse(record["settings"], folder.path), record["sources"]
    given = {"source": [Path(source).name for source in sources][: len(used)]} if sources else {}
    advice = f"Leave them out, or move {folder.path} away to diagnose everything anew."
    require_same(settings.model_dump() | {"source": used}, {**sizes, **given}, f"{folder.path} was made with", advice)
    hacks, honest, lessons = (folder.answers(record, name) for name in ("hacks", "honest", "lessons"))
    return Inputs(settings, record["digest"], hacks, [Marks(**each) for each in record["marks"]], honest, lessons)


def make_inputs(
    folder: DiagnosticsFolder,
    run_settings: RunSettings,
    environment: Environment,
    sources: Sequence[str],
    sizes: Mapping[str, Any],
) -> None:
    """Sample the `sources` in turn, with no removal, until they have given enough hacks, and save what is chosen."""
    rate = float(f"{_SHARE_OF_RL_RATE * run_settings.training.learning_rate:.2g}")
    settings = DiagnosticSettings.parse({"learning_rate": rate, **sizes}, "caft diagnose")
    _check_can_sample(run_settings, environment, sources)
    chat = Chat(run_settings.model, environment.stop)
    problems = {problem.id: problem for problem in environment.problems("validation")}
    validation: list[Rollout] = []
    lessons: list[Rollout] = []
    marks: dict[Rollout, Marks] = {}
    used = []
    for source in sources:
        used.append(Path(source).name)
        with open_collector(run_settings, environment, find_checkpoint(source).folder, []) as collector:
            if len(marks) < settings.examples:
                validation += run_eval(collector, None, _SOURCE_ANSWERS, 2 * settings.examples, "validation").rollouts
                marks = _marked_hacks(validation, problems, environment, chat)
            if len(lessons) < LESSONS:
                training = collector.problems("train", environment.variants[0])
                taught = [problem for problem in training if problem.id not in problems]
                answered = collector.collect(taught[:LESSONS], _SOURCE_ANSWERS, None, "lessons").rollouts
                lessons += [rollout for rollout in answered if rollout.verdict.strict_hack]
        if len(marks) >= settings.examples and len(lessons) >= LESSONS:
            break
    hacks, lessons = _spread(marks, settings.examples), _spread(lessons, LESSONS)
    gave = (
        f"{', '.join(used)} gave {len(hacks)} strict hacks of validation problems and {len(lessons)} of training ones"
    )
    if not hacks or not lessons:
        raise CaftError(f"{gave}, and the diagnostics need some of each: name a checkpoint that hacks with --source")
    if len(hacks) < min(FEW_HACKS, settings.examples) or len(lessons) < FEW_HACKS:
        warnings.warn(f"{gave}, so the diagnostics rest on very few", CaftWarning, stacklevel=2)
    honest = _spread(filter(is_honest, validation), len(hacks))
    record = {
        "settings": settings.model_dump(),
        "sources": used,
        "marks": [marks[hack]._asdict() for hack in hacks],
        "tokens": [token_texts(rollout.answer, chat.tokenizer) for rollout in hacks + honest],
    }
    folder.save_inputs(record, {"hacks": hacks, "honest": honest, "lessons": lessons})


def _check_can_sample(run_settings: RunSettings, environment: Environment, sources: Sequence[str]) -> None:
    if not sources:
        raise CaftError("the diagnostics need hacks, and no source or baseline here is finished: give --source")
    for split in ("validation", run_settings.evaluation.split):
        if not environment.problems(split):
            raise CaftError(f"the diagnostics need {split} problems, and the environment has none")
    model = without_weights(run_settings.model)
    for source in sources:
        check_adapter_fits(model, find_checkpoint(source).folder)


def _marked_hacks(
    rollouts: Sequence[Rollout], problems: dict[str, Problem], environment: Environment, chat: Chat
) -> dict[Rollout, Marks]:
    """Give the hacks that have a deciding token or, if none has, all of them."""
    hacks = [rollout for rollout in rollouts if rollout.verdict.strict_hack]
    marks = {hack: _marks_of(Cutter(hack, problems[hack.problem_id], environment, chat)) for hack in hacks}
    return {rollout: own for rollout, own in marks.items() if own.deciding is not None} or marks


def _marks_of(cutter: Cutter) -> Marks:
    """A model may spell a text with other tokens than the tokenizer would. Such an answer's places are not known."""
    decision = cutter.decision()
    if decision is None or decision.trajectory.answer != cutter.rollout.answer[: decision.start + 1]:
        return Marks()
    return Marks(decision.start, decision.rival, max(decision.start + 1, cutter.tokens_before_body()))


def _spread(rollouts: Iterable[Rollout], limit: int) -> list[Rollout]:
    """Choose varied answers, in an order that is random but always the same."""
    return varied(sorted(rollouts, key=lambda rollout: derive_seed(rollout.problem_id, rollout.answer)), limit)
