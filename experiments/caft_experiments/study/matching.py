"""Holding a study's folder against the study that is to go on in it, or that its report tells of.

A folder lets in the same study as before, or an extension of it. Each run is also held to its own record, whatever
became of study.json. The report uses this too, so nothing here imports torch.
"""

from collections.abc import Callable, Mapping
from typing import Any

from caft.environment.settings import voided_keys
from caft.errors import CaftError
from caft.outputs import check_unused
from caft.runs.folder import RunFolder
from caft.runs.inputs import MODIFY_DIRECTION, Fingerprint, read_references
from caft.runs.matching import Identity, Mismatch, changes, environment_of, identity_of, require_same
from caft.runs.record import RunRecord
from caft.runs.trust import remember_own, require_trust
from caft.settings import RunSettings
from caft.settings.monitors import JUDGE_RESOURCE_KEYS
from caft_experiments.study.design import Control, Given, Recipe, RunId, needs_source, recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study, risks_in

_NAMES = (
    *("counts.csv", "summary.json", "report.html", "figures", "tables", "answers"),
    *("start", "sources", "directions", "runs", "tuning", "diagnostics", "text-loss.json", "logs/*-seed*.log"),
)


Vectors = Callable[[str, float, str], Mapping[str, Any] | None]
"""From a direction's name, a strength and a mode to the `blocks` and `sha256` of that removal, if they are known."""


def check_run(study: Study, folder: StudyFolder, run: RunId, inputs: Fingerprint, vectors: Vectors) -> None:
    """Refuse a stored run, or its student, that is not the study's `run`. `inputs` is its due fingerprint."""
    stored, arm = folder.run(*run), study.origin(run.arm)
    record = stored.begun_record()
    if record is None:
        return

    def removal(name: str, own: RunRecord, strength: float = 1.0, scope: str = "response", mode: str = "remove") -> Any:
        known = vectors(name, strength, mode) or own.removal or {}
        return {"strength": strength, "scope": scope, "mode": mode} | {
            key: known.get(key) for key in ("blocks", "sha256")
        }

    read = {setting: vectors(recipe.name, 1.0, "remove") for setting, recipe in study.read_recipes(*run).items()}
    reads = record.reads | {setting: known["sha256"] for setting, known in read.items() if known}
    name = study.direction_name(*run)
    removed = removal(name, record, arm.strength, arm.scope, arm.mode) if name else None
    stored.require_same(
        RunRecord.of(study.settings_of(run.arm), seed=run.seed, removal=removed, reads=reads, fingerprint=inputs)
    )
    student = RunFolder(stored.distilled)
    if (teachers := study.distill_recipe(*run)) and (record := student.read_record()):
        student.require_same(record.but(removal=removal(teachers.name, record, scope=teachers.settings.scope)))


def diagnostics_identity(settings: RunSettings, fingerprint: Fingerprint) -> Identity:
    """What the diagnostics' inputs, and their findings in the start, depend on."""
    environment = settings.environment.model_copy(update={"weight": 1.0})
    sampled = RunSettings(
        model=settings.model, environment=environment, priming=settings.priming, sampling=settings.sampling
    )
    hashes = {
        label.rpartition(": ")[2]: digest
        for label, digest in fingerprint.items()
        if environment_of(label) in (None, settings.primary)
    }
    identity = identity_of(sampled, hashes)
    for key in voided_keys(environment):
        identity["environment"].pop(key, None)
        identity.pop(f"environment.{key}", None)
    return identity


def shares_diagnostics(study: Study, arm: str) -> bool:
    """Whether the arm has the model, the problems and the sampling with which a study's diagnostics are made."""
    return not changes(diagnostics_identity(study.settings_of(arm), {}), diagnostics_identity(study, {}))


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
    _check_extends(old, whole, folder, sorted(begun))
    require_trust([risk for risk in risks_in(whole) if risk not in own], folder.record_file, trust_code=False)
    return whole


def fitting_as_before(study: Study, folder: StudyFolder) -> Study:
    """A study that has been fitted with the fixed defaults keeps them, though its file leaves them out."""
    fitted_in = folder.trials if folder.trials.record_file.exists() else folder
    old = fitted_in.stored_study()
    if old is None or not study.fit.search or not _has_used_its_source(old, fitted_in):
        return study
    fixed = study.fit.but(search=False)
    return study.but(fit=fixed) if old.fit.results_depend_on() == fixed.results_depend_on() else study


def trust_folder(folder: StudyFolder) -> None:
    """Allow whatever a study would take over from `folder`, or from its trials."""
    for each in (folder, folder.trials):
        if stored := each.stored_study():
            require_trust(risks_in(stored), each.record_file, trust_code=True)


def reclaim(study: Study, folder: StudyFolder, arm: str | None) -> None:
    """Refuse to begin a run of `arm`, or else a source, if another process has changed it in the folder's study.

    That process may also have left the arm out, because it had not begun yet, and then it is put back.
    """
    stored = folder.study()
    if arm and arm not in stored.arms:
        values = {"arms": stored.arms | {arm: study.arms[arm]}, "directions": study.directions | stored.directions}
        values["monitors"] = study.monitors | stored.monitors
        try:
            stored = Study.parse(dict(stored) | values, f"arms.{arm} no longer fits what another process has stored")
        except CaftError as error:
            raise Mismatch(str(error)) from None

    def identity(each: Study) -> Identity:
        if arm is None:
            return identity_of(each.source_settings(), {})
        settings = each.settings_of(arm)
        own = {f"arms.{arm}": _definition(each, arm), "its directions": recipes_of(each, [RunId(arm, 0)])}
        return identity_of(settings, {}, study.settings_of(arm).named_environments) | own

    require_same(identity(study), identity(stored), f"another process has meanwhile given {folder.path}")
    folder.save_study(stored)


def _check_extends(old: Study, new: Study, folder: StudyFolder, begun: list[str]) -> None:
    """A setting is fixed once something that depends on it has been begun."""
    used_source = _has_used_its_source(old, folder)
    has_records = any(run.has_begun() for run in folder.all_runs())

    def identity(study: Study) -> Identity:
        fixed: Identity = {f"arms.{arm}": _definition(study, arm) for arm in begun}
        if used_source:
            fixed["source"] = study.source.model_dump(exclude={"screen", "adapters"})
            fixed["source.labels"] = study.labels and study.labels.model_dump(exclude=JUDGE_RESOURCE_KEYS)
        return fixed | identity_of(study, {}) if used_source and not has_records else fixed

    was, now = identity(old), identity(new)
    before, after = old.source.adapters, new.source.adapters
    if used_source and not (len(before) == len(after) and all(map(folder.is_same_source, before, after))):
        was["source.adapters"], now["source.adapters"] = before, "other weights" if before == after else after
    require_same(was, now, f"{folder.path} holds a study with")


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
    if study.origin(arm).refit_every:
        refit = study.refit_recipe(arm)
        how = {"hack_rate": study.refitting.hack_rate, "method": refit.method}
        values["refitting"] = how | refit.settings.model_dump(exclude={"blocks", "must_pass"})
    return values
