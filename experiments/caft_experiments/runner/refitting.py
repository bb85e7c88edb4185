"""Between two segments of a run: re-fit on its checkpoint, and save what to go on with."""

from pathlib import Path

from caft.progress import Display
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder, saving_refit
from caft_experiments.study.settings import Study
from caft_probes.fit_context import open_workbench
from caft_probes.fitting import refit


def refit_run(study: Study, arm: str, run: RunFolder, start: Path | None, display: Display, step: int) -> None:
    removal = RemovalSpec.load(run.checkpoint(step))
    assert removal
    recipe = study.refit_recipe(arm)
    settings = recipe.settings.but(blocks=removal.direction.blocks)
    display.doing(f"re-fitting {run.path.name} after step {step}")
    source = run.checkpoint(step)
    with open_workbench(study.settings_of(arm), source, settings, display.doing, start=start, removed=removal) as bench:
        finding, grown = refit(bench, recipe.method, study.refitting.hack_rate)
    with saving_refit(run, step, finding) as folder:
        (grown or removal).save(folder)
    outcome = "the subspace grows" if grown else f"the removal stays, since {finding['reason']}"
    display.say(
        f"{run.path.name}  after step {step}, strict hacks {finding['strict_hacks']:.0%} with the removal on: {outcome}"
    )
