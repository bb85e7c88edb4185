"""Leaving a study's faulty problems out. They are found once, as it begins, so that all its runs have the same."""

from caft.errors import CaftError
from caft.settings import RunSettings
from caft.training.problem_checks import faults_in, listed, without_faulty
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study


def without_faulty_problems(study: Study, folder: StudyFolder) -> Study:
    """`study` with the ids of its faulty problems in `environment.exclude`, which holds for every arm."""
    earlier: list[RunSettings] = [*folder.records()]
    if not earlier and folder.record_file.exists() and any(folder.home.glob("directions/*.safetensors")):
        earlier = [folder.study()]
    study = study.but(environment=without_faulty(study.environment, {}, earlier))
    if folder.has_early_rules():
        return study.but(environment=study.environment.under(early_rules=True))
    checked = {_files_of(settings) for settings in earlier}
    faults: dict[str, str] = {}
    for settings in [study, *map(study.settings_of, study.arms)]:
        if _files_of(settings) not in checked:
            checked.add(_files_of(settings))
            faults |= faults_in(settings.environment)
    if faults and earlier:
        raise CaftError(
            f"a new arm brings faulty problems into {folder.path}, which has begun, and so can leave no more out. "
            f"Mend them, or give another --out. {listed(faults)}"
        )
    return study.but(environment=without_faulty(study.environment, faults))


def _files_of(settings: RunSettings) -> tuple[str, str | None]:
    return settings.environment.problems, settings.environment.heldout_problems
