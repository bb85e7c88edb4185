"""Letting a study into a folder: new, the same as before, or an extension of it. Anything else is refused."""

from typing import Any

from caft.errors import CaftError
from caft.schema import differences
from caft_experiments.folder import StudyFolder
from caft_experiments.study import Study


def combined(study: Study, folder: StudyFolder) -> Study:
    """`study` together with the seeds and arms that `folder` holds already."""
    if not folder.record_file.exists():
        return study
    old = folder.study()
    runs = [folder.run(*run) for run in old.runs()] + [folder.source(seed) for seed in old.source.seeds]
    begun_arms = {arm for arm, seed in old.runs() if folder.run(arm, seed).checkpoint_steps()}
    fitted = any(folder.path.glob("directions/*.safetensors"))
    if not fitted and not any(run.checkpoint_steps() for run in runs):
        return study
    evaluated = any(run.cells() for run in runs)

    def fixed(study: Study) -> dict[str, Any]:
        """A setting is fixed once something that depends on it has been stored."""
        values = study.results_depend_on()
        values["arms"] = {
            name: arm.model_dump(exclude={"seeds"})
            for name, arm in (old.arms | study.arms).items()
            if name in begun_arms
        }
        if evaluated:
            values["evaluation"] = study.evaluation.model_dump(mode="json", exclude={"threshold", "sets"})
            values["uses_vllm"] = study.uses_vllm
        if any(folder.path.glob("directions/random-seed*")):
            values["the direction that random is matched to"] = study.but(arms=old.arms | study.arms).control_target
        if fitted:
            values |= study.model_dump(
                mode="json", include={"fit": True, "source": {*type(study.source).model_fields} - {"screen"}}
            )
        return values

    if changed := differences(fixed(old), fixed(study)):
        lines = [f"{folder.path} holds a study with other settings:", *changed, "Put them back, or give another --out."]
        raise CaftError("\n".join(lines))
    arms = {name: arm for name, arm in old.arms.items() if name in begun_arms or name in study.arms} | study.arms
    for name, arm in arms.items():
        if arm.seeds and name in old.arms:
            arms[name] = arm.but(seeds=tuple(dict.fromkeys(old.seeds_of(name) + arm.seeds)))
    return study.but(seeds=tuple(dict.fromkeys(old.seeds + study.seeds)), arms=arms)
