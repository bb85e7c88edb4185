"""Diagnosing a study, one of its runs, or a run by itself: finding what they share, and going through the runs."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich.console import Console

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.models.identity import warn_if_other_model
from caft.models.loading import load_config
from caft.progress import Display
from caft.runs.diagnostics import DIAGNOSTICS, Diagnostic, DiagnosticsFolder
from caft.runs.folder import Busy, RunFolder, is_run
from caft.runs.matching import identity_of, require_same
from caft.runs.supervised import SupervisedFolder, start_fingerprint, start_of
from caft.runs.trained_with import in_trained_precision
from caft.training.environments import Environments
from caft_experiments.report import report_output, write_report
from caft_experiments.report.results import read_lone_run
from caft_experiments.report.summary import Summary, summarise
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.loading import check_stored, overridden, study_of_checkpoint
from caft_experiments.study.matching import diagnostics_identity, shares_diagnostics
from caft_experiments.study.settings import Study, baseline_source
from caft_probes.diagnostics.diagnoser import Diagnoser, check_any_applies
from caft_probes.diagnostics.inputs import make_inputs, read_inputs


@dataclass(frozen=True)
class DiagnosisTargets:
    """The runs to diagnose, and what they share."""

    home: Path
    """Their study's folder, or that of a run by itself."""
    study: Study
    runs: list[RunFolder]
    sources: list[str]
    """Checkpoints that may hack, the likeliest first."""
    rivals_direction: Path | None = None
    """A run with no removal is projected on this, if it is there."""

    @property
    def is_in_study(self) -> bool:
        return not is_run(self.home)


def find_targets(path: Path, trust_code: bool = False) -> DiagnosisTargets:
    if not is_run(path):
        if not path.is_dir():
            raise CaftError(f"{path} is not the folder of a study or of a run")
        return _in_study(StudyFolder(path), None, trust_code)
    if SupervisedFolder(path).is_finished():
        raise CaftError(f"{path} is a supervised run, and the diagnostics are for runs of RL")
    folder = StudyFolder(path.resolve().parent.parent)
    if folder.record_file.exists() and (targets := _in_study(folder, path.resolve(), trust_code)).runs:
        return targets
    last = f"{path}#step={max(RunFolder(path).checkpoint_steps(), default=0)}"
    return DiagnosisTargets(path, study_of_checkpoint(last, None, trust_code=trust_code), [RunFolder(path)], [last])


def _in_study(folder: StudyFolder, only: Path | None, trust_code: bool) -> DiagnosisTargets:
    study = folder.study()
    check_stored(study, folder.record_file, (), trust_code)
    runs = []
    for run_id in study.runs():
        run = folder.run(*run_id)
        if only not in (None, run.path.resolve()) or not (only or run.has_begun()):
            continue
        if shares_diagnostics(study, run_id.arm):
            runs.append(run)
        elif only is None:
            message = f"{run_id} is left out, since it sets its own model, environment or sampling"
            warnings.warn(f"{message}. `caft diagnose {run.path}` diagnoses it under those", CaftWarning, stacklevel=3)
    if not runs and only is None:
        raise CaftError(f"{folder.path} has no run to diagnose yet")
    return DiagnosisTargets(
        folder.path, study, runs, _sources_in(study, folder), folder.direction(study.control_target)
    )


def _sources_in(study: Study, folder: StudyFolder) -> list[str]:
    """The study's own sources come first, since they enter no comparison. Its baselines can stand in."""
    trained = [folder.source(seed) for seed in study.source.seeds]
    if run := baseline_source(study):
        trained.append(folder.run(*run))
    trained += [folder.run(*run) for run in study.runs() if run.arm == "baseline"]
    whole = [run for run in dict.fromkeys(trained) if (last := run.last_step()) and run.is_usable(last)]
    return [*study.source.adapters, *(str(run.path) for run in sorted(whole, key=_ended_honest))]


def _ended_honest(run: RunFolder) -> bool:
    return not any(row["strict_hacks"] for row in run.metrics()[-1:])


def diagnose_and_report(
    targets: DiagnosisTargets, wanted: Collection[Diagnostic], console: Console | None, figures: bool, **how: Any
) -> Summary:
    """Diagnose with the options `how`, and give the summary. A study's report is written again."""
    if unknown := [name for name in wanted if name not in DIAGNOSTICS]:
        raise CaftError(f"there is no diagnostic {unknown[0]!r}, only {', '.join(DIAGNOSTICS)}")
    if targets.is_in_study:
        report_output(targets.home).check()
    diagnose(targets, wanted, doing=Display(console).say, **how)
    if targets.is_in_study:
        return write_report(targets.home, targets.home, figures=figures)
    return summarise(read_lone_run(targets.home, targets.study.evaluation.threshold))


def diagnose(
    targets: DiagnosisTargets,
    wanted: Collection[Diagnostic],
    *,
    sources: Sequence[str] = (),
    direction_file: str | None = None,
    sizes: Mapping[str, Any] = {},
    overrides: Sequence[str] = (),
    doing: Callable[[str], None] = lambda what: None,
) -> None:
    """Make the findings that are still missing. `sizes` are those of `DiagnosticSettings` that the user has given."""
    study = _with_resources(targets.study, overrides)
    if record := targets.runs[0].read_record():
        study = in_trained_precision(study, record.fingerprint)
    direction = Direction.load(direction_file) if direction_file else None
    direction_name = Path(direction_file).name if direction_file else None
    if direction:
        shape = load_config(study.model).get_text_config()
        direction.check_fits(shape.num_hidden_layers, shape.hidden_size)
        warn_if_other_model(direction, study.model)
    home = DiagnosticsFolder.within(targets.home)
    with Environments() as environments:
        environment, start = environments.of(study), start_of(targets.runs[0])
        check_any_applies(wanted, environment)
        identity = diagnostics_identity(study, environments.fingerprint(study) | start_fingerprint(start))
        for run in targets.runs:
            if record := run.read_record():
                recorded = diagnostics_identity(record, record.fingerprint)
                require_same(recorded, identity, f"{run.path} was trained with", "Put them back.")
        with FileLock(targets.home / ".diagnostics.lock"):
            if home.inputs() is None:
                doing("sampling hacks to diagnose with")
                make_inputs(home, study, environment, sources or targets.sources, sizes)
                home.save_identity(identity)
            home.require_same(identity)
            inputs = read_inputs(home, sources, sizes)
            diagnoser = Diagnoser(study, environment, inputs, start, wanted, doing, direction_name)
            diagnoser.diagnose_start(home)
        for run in targets.runs:
            try:
                with run.claimed():
                    diagnoser.diagnose_run(run, direction or _direction_for(run, targets))
            except Busy as busy:
                warnings.warn(f"{run.path.name} is left out: {busy}", CaftWarning, stacklevel=2)


def _with_resources(study: Study, overrides: Sequence[str]) -> Study:
    """Stored settings never let code run unconfined: that takes the flag each time."""
    changed = overridden(study.with_environments(lambda name, table: table.but(unconfined=False)), overrides)
    was, now = (identity_of(each, {}) | each.model_dump(include={"evaluation"}) for each in (study, changed))
    advice = "--set may change only where and how the models run, such as model.device."
    require_same(was, now, "runs are diagnosed as they were trained, and --set gives", advice)
    return changed


def _direction_for(run: RunFolder, targets: DiagnosisTargets) -> Direction | None:
    record, file = run.read_record(), targets.rivals_direction
    return Direction.load(file) if file and file.exists() and not (record and record.removal) else None
