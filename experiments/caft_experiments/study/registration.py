"""Letting a study into a folder: new, the same as before, or an extension of it. Anything else is refused.

This compares two studies. Each run and each direction is also held against its own record: see `conformity.py`.
"""

from typing import Any

from caft.environment.fingerprint import PROBLEMS_LABEL
from caft.errors import CaftError
from caft.outputs import check_unused
from caft.runs.inputs import MODIFY_DIRECTION, read_references
from caft.runs.trust import remember_own, require_trust
from caft.schema import differences
from caft_experiments.study.design import recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.recipes import Control, Given, Recipe, needs_source
from caft_experiments.study.settings import Study, risks_in

_NAMES = (
    *("counts.csv", "summary.json", "report.html", "figures", "tables", "answers"),
    *("start", "sources", "directions", "runs", "tuning", "diagnostics", "logs/*-seed*.log"),
)


class OtherSettings(CaftError):
    """The folder holds work that the study at hand would not have made."""

    @classmethod
    def listing(cls, what: str, changes: list[str]) -> "OtherSettings":
        lines = [f"{what} other settings:", *changes, "Put them back, or give another --out."]
        if any(PROBLEMS_LABEL in change for change in changes):
            lines.append("If nothing was edited, see whether `problems(split)` walks a set or shuffles with no seed.")
        return cls("\n".join(lines))


def check_destination(folder: StudyFolder) -> None:
    """Refuse a folder that is no study's, and where the names that a study writes to are taken."""
    try:
        check_unused(folder.path, _NAMES)
    except CaftError:
        # The records are looked for last, since another process may be beginning the study just now.
        has_record = folder.record_file.exists() or folder.tuning_file.exists()
        if not has_record and not any(run.is_ours() for run in folder.all_runs()):
            raise


def combined(study: Study, folder: StudyFolder) -> Study:
    """`study` together with the seeds, arms and directions that `folder` holds already.

    `study` is the user's word. The arms that only the folder has go through the gate.
    """
    own = risks_in(study)
    remember_own(own)
    old = folder.stored_study()
    if old is None:
        return study
    begun = {run.arm for run in old.runs() if folder.run(*run).has_begun()}
    arms = {name: arm for name, arm in old.arms.items() if name in begun or name in study.arms} | study.arms
    for name, arm in arms.items():
        if arm.seeds and name in old.arms:
            arms[name] = arm.but(seeds=tuple(dict.fromkeys(old.seeds_of(name) + arm.seeds)))
    kept = [name for name in arms if name not in study.arms]
    watching = {arms[name].monitor for name in kept}
    in_use = {arms[name].direction for name in kept}
    in_use |= {direction for name in kept for direction in read_references(old.settings_of(name)).values()}
    in_use |= {old.refitting.direction, *(arm.distill_direction for arm in arms.values())}
    in_use |= {fit.target for name, fit in old.directions.items() if name in in_use}
    values = {
        "seeds": tuple(dict.fromkeys(old.seeds + study.seeds)),
        "arms": arms,
        "directions": {name: fit for name, fit in old.directions.items() if name in in_use} | study.directions,
        "monitors": {name: monitor for name, monitor in old.monitors.items() if name in watching} | study.monitors,
    }
    whole = Study.parse(dict(study) | values, f"this study, together with the arms that {folder.path} holds")
    if changes := _changes(old, whole, folder, sorted(begun)):
        raise OtherSettings.listing(f"{folder.path} holds a study with", changes)
    require_trust([risk for risk in risks_in(whole) if risk not in own], folder.record_file, trust_code=False)
    return whole


def trust_folder(folder: StudyFolder) -> None:
    """Allow whatever a study would take over from `folder`, or from its trials."""
    for each in (folder, folder.trials):
        if stored := each.stored_study():
            require_trust(risks_in(stored), each.record_file, trust_code=True)


def with_arm(stored: Study, own: Study, arm: str) -> Study:
    """`stored` with an arm of `own` put back, which another process has left out because it had not begun yet."""
    values = {"arms": stored.arms | {arm: own.arms[arm]}, "directions": own.directions | stored.directions}
    values["monitors"] = own.monitors | stored.monitors
    try:
        return Study.parse(dict(stored) | values, f"arms.{arm} no longer fits what another process has stored")
    except CaftError as error:
        raise OtherSettings(str(error)) from None


def _changes(old: Study, new: Study, folder: StudyFolder, begun: list[str]) -> list[str]:
    """A setting is fixed once something that depends on it has been begun."""
    evaluated = sorted({run.arm for run in old.runs() if folder.run(*run).cells()})
    used_source = _has_used_its_source(old, folder)
    has_records = any(run.has_begun() for run in folder.all_runs())

    def fixed(study: Study) -> list[dict[str, Any]]:
        parts = [{"arms": {arm: _definition(study, arm) for arm in begun}}]
        parts += [_evaluation(study, arm) for arm in evaluated]
        if used_source:
            parts.append({"source": study.source.model_dump(exclude={"screen", "adapters"})})
        if used_source and not has_records:
            parts.append(study.results_depend_on())
        return parts

    changes = [line for was, now in zip(fixed(old), fixed(new), strict=True) for line in differences(was, now)]
    was, now = old.source.adapters, new.source.adapters
    if used_source and not (len(was) == len(now) and all(map(folder.is_same_source, was, now))):
        changes += differences(was, now, "source.adapters") or ["  source.adapters: their weights have changed"]
    return list(dict.fromkeys(changes))


def _has_used_its_source(study: Study, folder: StudyFolder) -> bool:
    """A direction was made from the source if its file is there, or if a run has begun with it."""
    for run in study.runs():
        for recipe in recipes_of(study, [run]):
            is_made = folder.direction(recipe.name).exists() or folder.run(*run).has_begun()
            if is_made and needs_source(recipe):
                return True
    return False


def _definition(study: Study, arm: str) -> dict[str, Any]:
    """What `set` changes is in each run's record, and a direction's file is compared by its contents."""
    values = study.arms[arm].model_dump(exclude={"seeds", "set"}) | {"evaluation.split": study.evaluation.split}
    reads = study.read_recipes(arm, 0)
    if study.origin(arm).only_reads:
        recipes: dict[str, Recipe | None] = {"direction": reads[MODIFY_DIRECTION]}
    else:
        recipes = {"direction": study.recipe_of(arm, 0), "modify_direction": reads.get(MODIFY_DIRECTION)}
    for key, recipe in recipes.items():
        if isinstance(recipe, Given):
            values[key] = "a file"
        if isinstance(recipe, Control):
            values["matched to"] = recipe.target.name
    return values | refitting_of(study, arm)


def refitting_of(study: Study, arm: str) -> dict[str, Any]:
    """All that decides how the arm re-fits, if it does."""
    if not study.origin(arm).refit_every:
        return {}
    recipe = study.refit_recipe(arm)
    how = {"hack_rate": study.refitting.hack_rate, "method": recipe.method}
    return {"refitting": how | recipe.settings.model_dump(exclude={"blocks"})}


def _evaluation(study: Study, arm: str) -> dict[str, Any]:
    settings = study.settings_of(arm)
    return {
        "evaluation": settings.evaluation.answers_depend_on(),
        "sampled by vLLM": settings.uses_vllm,
    }
