"""Letting a study into a folder: new, the same as before, or an extension of it. Anything else is refused."""

from typing import Any

from caft.errors import CaftError
from caft.schema import differences
from caft.training.fingerprint import fingerprint
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import SourceSettings, Study


def combined(study: Study, folder: StudyFolder) -> Study:
    """`study` together with the seeds and arms that `folder` holds already."""
    if not folder.record_file.exists():
        return study
    old = folder.study()
    begun_arms = {arm for arm, seed in old.runs() if folder.run(arm, seed).has_begun()}
    if changed := _changes(old, study, folder, begun_arms):
        lines = [f"{folder.path} holds a study with other settings:", *changed, "Put them back, or give another --out."]
        raise CaftError("\n".join(lines))
    arms = {name: arm for name, arm in old.arms.items() if name in begun_arms or name in study.arms} | study.arms
    for name, arm in arms.items():
        if arm.seeds and name in old.arms:
            arms[name] = arm.but(seeds=tuple(dict.fromkeys(old.seeds_of(name) + arm.seeds)))
    return study.but(seeds=tuple(dict.fromkeys(old.seeds + study.seeds)), arms=arms)


def _changes(old: Study, new: Study, folder: StudyFolder, begun_arms: set[str]) -> list[str]:
    """A setting is fixed once something that depends on it has been begun."""
    runs = [folder.run(*run) for run in old.runs()] + [folder.source(seed) for seed in old.source.seeds]
    begun = [run for run in runs if run.has_begun()]
    fitted = [path.stem for path in folder.path.glob("directions/*.safetensors") if not path.stem.endswith(".given")]

    def fixed(study: Study) -> dict[str, Any]:
        arms = old.arms | study.arms
        values = study.results_depend_on() if begun or fitted else {}
        values["arms"] = {name: arms[name].model_dump(exclude={"seeds"}) for name in sorted(begun_arms)}
        if any(run.cells() for run in runs):
            values["evaluation"] = study.evaluation.model_dump(exclude={"threshold", "sets"})
            values["sampled by vLLM"] = study.uses_vllm
        if fitted:
            values |= study.model_dump(include={"fit": True, "source": {*SourceSettings.model_fields} - {"screen"}})
        if any(name.startswith("random-seed") for name in fitted):
            values["the direction that random is matched to"] = study.but(arms=arms).control_target
        return values

    contents = differences(begun[0].record()["fingerprint"], fingerprint(new)) if begun else []
    return differences(fixed(old), fixed(new)) + contents
