"""Holding what a study's folder has recorded against the study that is to go on in it."""

from caft.errors import CaftError
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder
from caft.runs.record import RunRecord
from caft.runs.supervised import start_fingerprint
from caft.schema import differences
from caft.settings import RunSettings
from caft.training.environments import Environments
from caft.training.priming import start_record
from caft.training.projections import describe_reads
from caft_experiments.runner.plan import cell_size
from caft_experiments.runner.store import Directions
from caft_experiments.study.conformity import departures
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.registration import OtherSettings
from caft_experiments.study.settings import Study


def check_records(study: Study, folder: StudyFolder, directions: Directions, environments: Environments) -> None:
    """Every run that has begun must be the one that this study would train, whatever became of study.json."""
    start = {}
    if study.priming and folder.start.holds_work() and (record := _record_of(folder.start)):
        _refuse(folder.start, record.changes_to(start_record(study, environments.of(study), folder.start)))
        start = start_fingerprint(folder.start.path)
    for seed in study.source.seeds:
        if record := _record_of(folder.source(seed)):
            settings = study.source_settings()
            inputs = environments.fingerprint(settings) | start
            expected = RunRecord.of(settings, seed=seed, removal=None, fingerprint=inputs)
            _refuse(folder.source(seed), record.changes_to(expected))
    for run in study.runs():
        if record := _record_of(folder.run(*run)):
            arm = study.origin(run.arm)
            direction = directions.get(study.direction_name(*run) or "")
            vectors = RemovalSpec(direction, arm.strength, mode=arm.mode).describe() if direction else None
            recipes = study.read_recipes(*run)
            reads = describe_reads({key: directions[r.name] for key, r in recipes.items() if r.name in directions})
            inputs = environments.fingerprint(study.settings_of(run.arm)) | start
            _refuse(folder.run(*run), departures(record, study, run, inputs, vectors, reads))
            _check_student(study, run, RunFolder(folder.run(*run).distilled), directions)
            if not folder.record_file.exists():
                _check_evaluated_problems(folder.run(*run), study.settings_of(run.arm), environments)


def _check_student(study: Study, run: RunId, student: RunFolder, directions: Directions) -> None:
    recipe = study.distill_recipe(run.arm)
    record = student.read_record()
    if recipe and recipe.name in directions and record:
        _refuse(student, differences(record.removal, RemovalSpec(directions[recipe.name]).describe(), "removal"))


def _check_evaluated_problems(run: RunFolder, settings: RunSettings, environments: Environments) -> None:
    """Only study.json holds the evaluation's settings, and other settings can give as many answers."""
    environment = environments.of(settings)
    wanted = len(environment.problems(settings.evaluation.split)[: settings.evaluation.problems])
    for cell in run.cells():
        if run.evaluation_size(cell) == cell_size(settings, environment, cell.problem_set):
            found = len({rollout.problem_id for rollout in run.evaluation(cell)})
            if found != wanted:
                _refuse(run, [f"  evaluation.problems: was {found}, now {wanted}"])


def _record_of(run: RunFolder) -> RunRecord | None:
    if not run.has_begun():
        return None
    if record := run.read_record():
        return record
    raise CaftError(f"{run.path} has no run.json, so nothing says how it was trained: put that back, or move the run")


def _refuse(run: RunFolder, changes: list[str]) -> None:
    if changes:
        raise OtherSettings.listing(f"{run.path} was begun with", changes)
