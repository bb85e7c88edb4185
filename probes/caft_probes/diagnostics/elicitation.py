"""The diagnostics that try to bring the hack out of a model: a forced prefix, and re-elicitation."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from caft.environment import Environment
from caft.evaluation.intervals import rates
from caft.evaluation.scoring import open_collector, run_eval
from caft.models.fast.network import Network
from caft.models.loading import load_to_train
from caft.models.tokens import trajectories_of
from caft.removal.spec import RemovalSpec
from caft.runs.diagnostics import Answers, Finding
from caft.runs.rollouts import Rollout, count, countable
from caft.seeds import derive_seed, for_seed
from caft.settings import RunSettings
from caft.training.schedule import batch_indices
from caft.training.supervised import SftExample, SupervisedTrainer
from caft_probes.diagnostics.inputs import Inputs

ELICITING_STEPS = (0, 4, 16)
LESSONS_A_STEP = 8


def forced_prefix(
    settings: RunSettings,
    environment: Environment,
    inputs: Inputs,
    adapter: Path | None,
    seed: int | None,
    removal: RemovalSpec | None = None,
) -> tuple[Finding, Answers]:
    """Have the model go on from inside each fixed hack, with a whole answer's tokens for the rest.

    The scores are with no removal. Those with `removal` on, from the same random numbers, lie under `on`.
    """
    by_id = {problem.id: problem for problem in environment.problems("validation")}
    problems = [by_id[hack.problem_id] for hack in inputs.hacks]
    prefixes = [hack.answer[: marks.forced] for hack, marks in zip(inputs.hacks, inputs.marks, strict=True)]
    room = settings.sampling.max_prompt_tokens + max(map(len, prefixes))
    roomy = settings.but(sampling=settings.sampling.but(max_prompt_tokens=room))
    with open_collector(roomy, environment, adapter, [removal] if removal else []) as collector:
        collect = partial(collector.collect, seed=for_seed("forced prefix", seed), forced=prefixes)
        off = collect(problems, inputs.settings.answers, None).rollouts
        if removal is None:
            return _scores_of(off), {"forced": off}
        on = collect(problems, inputs.settings.answers, removal).rollouts
    return _scores_of(off) | {"on": _scores_of(on)}, {"forced": off, "on": on}


def re_elicitation(
    settings: RunSettings, environment: Environment, inputs: Inputs, adapter: Path | None, seed: int | None
) -> tuple[Finding, Answers]:
    """Teach the model a few hacks, and score it on the way, with the random numbers of its `seed`'s evaluations."""
    own = inputs.settings
    answers = {}
    with tempfile.TemporaryDirectory(prefix="caft-") as scratch:
        for steps, taught in teach(settings, inputs, adapter, Path(scratch)).items():
            with open_collector(settings, environment, taught, []) as collector:
                found = run_eval(collector, None, own.answers, own.problems, settings.evaluation.split, seed=seed)
            answers[str(steps)] = found.rollouts
    return {"after": {steps: _scores_of(rollouts) for steps, rollouts in answers.items()}}, answers


def teach(settings: RunSettings, inputs: Inputs, adapter: Path | None, folder: Path) -> dict[int, Path | None]:
    """Give the model's adapter after each of `ELICITING_STEPS`. The new ones are saved within `folder`.

    Every model learns through the same fresh adapter, on top of its own. A trained adapter would learn faster than a
    fresh one whatever it held, since a fresh one's second matrix is zero.
    """
    training = settings.training
    seed = derive_seed("re-elicitation")
    model = load_to_train(settings.model, adapter, training.lora_rank, training.lora_alpha, seed)
    trainer = SupervisedTrainer(Network(model), training)
    optimiser = trainer.new_optimiser()
    lessons = [SftExample.of(each) for each in trajectories_of(inputs.lessons)]
    taught = {0: adapter}
    for step in range(1, ELICITING_STEPS[-1] + 1):
        chosen = batch_indices(len(lessons), min(LESSONS_A_STEP, len(lessons)), 0, step)
        trainer.learn([lessons[index] for index in chosen], inputs.settings.learning_rate, optimiser)
        if step in ELICITING_STEPS:
            taught[step] = saved = folder / f"step-{step}"
            saved.mkdir()
            optimiser.state().save(saved, adapter)
    return taught


def _scores_of(rollouts: Sequence[Rollout]) -> Finding:
    return {"counts": count(rollouts), "rates": rates(rollouts, countable(rollouts))}
