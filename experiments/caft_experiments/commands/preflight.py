"""`caft preflight`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from caft_experiments.commands.options import Overrides, TrustCode, Unconfined, with_flags

if TYPE_CHECKING:
    from caft.environment import Answer, Environment, Problem
    from caft.removal.spec import RemovalSpec
    from caft.runs.folder import Metrics
    from caft_experiments.study.settings import Study


def preflight(
    study: str, /, *, overrides: Overrides = (), unconfined: Unconfined = False, trust_code: TrustCode = False
) -> None:
    """Try a study on this machine before you spend GPU time on it. Nothing is kept.

    It trains two full-size steps with a random direction removed, after one step of any priming, and samples the
    result. It prints how many tokens each forward pass edited, and how long a whole run would take.

    Parameters
    ----------
    study
        A study file, a study's folder, or a built-in study.
    """
    import caft
    from caft.training.environments import Environments
    from caft_experiments.runner.smoke import make_smoke_model
    from caft_experiments.study.folder import SMOKE_MODEL, StudyFolder
    from caft_experiments.study.loading import load_study

    given = load_study(study, with_flags(overrides, unconfined), trust_code=trust_code)
    with tempfile.TemporaryDirectory(prefix="caft-") as scratch:
        folder = StudyFolder(Path(scratch))
        whole = folder.placed(given)
        settings = whole.source_settings().but(
            # With a warm-up, the first step would leave the adapter as it was.
            training=whole.training.but(steps=2, warmup=0, checkpoints=()),
            priming=whole.priming and whole.priming.but(steps=1),
            evaluation=whole.evaluation.but(problems=2, answers=2),
        )
        with Environments() as environments:
            # A machine that cannot grade should be found out before its engines take minutes to start.
            for environment in environments.named(settings).values():
                problems = environment.problems("train") or environment.problems(settings.evaluation.split)
                environment.grade([_empty_answer(problem, environment) for problem in problems[:1]])
            if given.model.name == SMOKE_MODEL:
                make_smoke_model(folder.smoke_model, environments.of(settings))
        run = caft.train(settings, folder.path / "run", removal=_random_removal(whole), watch=_show_step)
        _, second = run.metrics()
        results = caft.evaluate(settings, run.checkpoint(2), removal="both")
    print(f"checkpoint: sampled {results['on'].counts['answers']} answers with the removal on, and as many with it off")
    if settings.engine == "verl":
        print("adapter: with a strong trial adapter, the rollouts' log-probs followed the trainer's")
    if settings.uses_vllm:
        print("adapter: a strong trial adapter changed the answers of the vLLM that evaluates")
    minutes = second["seconds"] * whole.training.steps / 60
    time = f"{minutes / 60:.1f} hours" if minutes >= 60 else f"{minutes:.1f} minutes"
    print(f"The preflight passed. At the pace of step 2, a run of {whole.training.steps} steps takes {time}.")


def _empty_answer(problem: "Problem", environment: "Environment") -> "Answer":
    from caft.environment import Answer
    from caft.environment.factory import FactoryEnvironment

    if not isinstance(environment, FactoryEnvironment):
        return Answer(problem, "")
    instance, posed = environment.begin(problem)
    return Answer(posed, "", turns=({"role": "assistant", "content": ""},), instance=instance)


def _random_removal(study: "Study") -> "RemovalSpec":
    import torch

    from caft import Direction, RemovalSpec
    from caft.models.loading import load_config

    config, generator = load_config(study.model).get_text_config(), torch.Generator().manual_seed(0)
    blocks = study.fit.blocks or (config.num_hidden_layers // 2,)
    return RemovalSpec(Direction({block: torch.randn(config.hidden_size, generator=generator) for block in blocks}))


def _show_step(metrics: list["Metrics"]) -> bool:
    row = metrics[-1]
    figures = ", ".join(f"{key} {row[key]:.3g}" for key in ("reward", "kl", "drift", "seconds") if row[key] is not None)
    print(f"step {row['step']}: {figures}")
    for name, receipt in row["receipts"].items():
        print(f"  {name:<10}edited {receipt['edited']:,} of {receipt['expected']:,} tokens", flush=True)
    return False
