"""Checking, from a study's folder alone, that each run is what the study says and that its evaluations are whole."""

import warnings
from functools import cached_property
from typing import Any

from caft.direction.provenance import DirectionSummary, other_model_warning, summarise_file
from caft.environment.base import EnvironmentInfo
from caft.errors import CaftError, CaftWarning
from caft.runs.diagnostics import DiagnosticsFolder, Finding
from caft.runs.folder import EvalKey
from caft.runs.inputs import MODEL, hash_label, label_in
from caft.runs.matching import MODEL_COMMIT, PRECISION, Mismatch, environment_of
from caft.runs.record import RunRecord
from caft.settings import RunSettings
from caft.settings.run import environment_depends_on
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.matching import check_run, diagnostics_identity, shares_diagnostics
from caft_experiments.study.settings import Study


class Audit:
    """The inputs may have changed since the study was run, so each run's are held against those of the runs before."""

    def __init__(self, study: Study, folder: StudyFolder) -> None:
        self._study = study
        self._folder = folder
        self._hashes: dict[tuple[str, str], str] = {}
        """What the accepted runs have recorded, by each label and the settings that point to its input."""
        self._files: dict[str, DirectionSummary | None] = {}
        for file in sorted(folder.screen_file.parent.glob("*.safetensors")):
            try:
                self._files[file.stem] = summarise_file(file)
            except CaftError:
                self._files[file.stem] = None
        self._vectors = {name: summary._asdict() for name, summary in self._files.items() if summary}

    def check(self, run: RunId) -> None:
        """Raise a CaftError that says why the run cannot count for its arm, if it cannot."""
        folder = self._folder.run(*run)
        if record := folder.begun_record():
            self._check_record(run, record)
            for key in folder.cells():
                self._check_size(run, key, record)

    def check_diagnostics(self) -> None:
        """Refuse diagnostics that were made for another study in this folder. Ask after the runs have been checked."""
        hashes = {key[0]: digest for key, digest in self._hashes.items() if key == _key_of(key[0], self._study)}
        DiagnosticsFolder.within(self._folder.path).require_same(diagnostics_identity(self._study, hashes))

    def findings(self, run: RunId, inputs: str) -> list[Finding]:
        """The run's findings on the inputs with this digest, less any diagnostic that stops short of its last model."""
        if not shares_diagnostics(self._study, run.arm):
            return []
        folder = self._folder.run(*run)
        found = DiagnosticsFolder.within(folder.path).findings(inputs)
        current = {each["name"] for each in found if each["step"] >= max(folder.checkpoint_steps(), default=0)}
        if stale := sorted({each["name"] for each in found} - current):
            message = f"{run} was trained further than it was diagnosed, so the report leaves out: {', '.join(stale)}"
            warnings.warn(f"{message}. Run `caft diagnose` again", CaftWarning, stacklevel=2)
        return [each for each in found if each["name"] in current]

    def provenances(self) -> dict[str, dict[str, Any]]:
        """Each direction's record of how it was made. Ask after the runs have been checked."""
        found = {}
        for name, summary in self._files.items():
            if summary is None:
                found[name] = {"warnings": ["Its file is damaged, or was not written by caft."]}
            else:
                found[name] = summary.provenance | {"warnings": self._warnings(name, summary.provenance)}
        return found

    def _check_record(self, run: RunId, record: RunRecord) -> None:
        settings = self._study.settings_of(run.arm)
        fixed = record.identity(self._folder.run(*run).scored_environments())
        keys = {label: _key_of(label, settings) for label in record.fingerprint if label in fixed}
        inputs = {label: self._hashes[key] for label, key in keys.items() if key in self._hashes}
        try:
            check_run(self._study, self._folder, run, inputs, lambda *removal: self._vectors.get(_name_of(*removal)))
        except Mismatch as mismatch:
            listed = "; ".join(mismatch.changes)
            raise CaftError(f"it was trained with other settings than the study's ({listed})") from None
        self._hashes |= {key: record.fingerprint[label] for label, key in keys.items()}
        if record.removal and (name := self._study.direction_name(*run)):
            self._vectors.setdefault(_name_of(name, record.removal["strength"], record.removal["mode"]), record.removal)

    def _check_size(self, run: RunId, cell: EvalKey, record: RunRecord) -> None:
        evaluation = self._study.settings_of(run.arm).evaluation
        answers = evaluation.answers_in(cell.variant, record.environment_info[cell.environment])
        in_split = record.problem_counts.get(cell.environment, {}).get(cell.variant)
        problems = min(in_split, evaluation.problems or in_split) if in_split else self._most_problems
        size = self._folder.run(*run).evaluation_size(cell)
        if size != problems * answers:
            scored = label_in(cell.environment, cell.variant)
            which = f"its {scored} evaluation at step {cell.step}, removal {cell.removal},"
            raise CaftError(f"{which} holds {size} answers where {problems * answers} are due: run the study again")

    @cached_property
    def _most_problems(self) -> int:
        """Where a record does not say how many problems are held out, the study's largest evaluation shows it."""
        problems = [1]
        for run in self._study.runs():
            if not self._study.changes_of(run.arm):
                folder = self._folder.run(*run)
                sizes = {cell: folder.evaluation_size(cell) for cell in folder.cells()}
                evaluation = self._study.evaluation
                problems += [size // evaluation.answers_in(c.variant, EnvironmentInfo()) for c, size in sizes.items()]
        return max(problems)

    def _warnings(self, name: str, provenance: dict[str, Any]) -> list[str]:
        """The warnings of a fit on another model say nothing of this one, so one that names both takes their place."""
        arms = dict.fromkeys(run.arm for run in self._study.runs() if self._study.direction_name(*run) == name)
        mismatches = []
        for settings in map(self._study.settings_of, arms):
            sha256 = self._hashes.get(_key_of(hash_label(MODEL), settings))
            mismatches.append(other_model_warning(provenance, settings.model.name, settings.model.revision, sha256))
        own = [] if mismatches and all(mismatches) else list(provenance.get("warnings", []))
        return own + [mismatch for mismatch in dict.fromkeys(mismatches) if mismatch]


def _key_of(label: str, settings: RunSettings) -> tuple[str, str]:
    """Two runs must have the same hash under a label if the settings that point to its input are the same."""
    values = settings.results_depend_on()
    if table := settings.named_environments.get(environment_of(label) or ""):
        return label, repr(environment_depends_on(table))
    if label == PRECISION:
        return label, repr([values["engine"], values["model"]])
    if label in (hash_label(MODEL), MODEL_COMMIT):
        return label, repr([settings.model.name, settings.model.revision])
    return label, repr((values["monitor"] or {}).get("file") if "monitor" in label else None)


def _name_of(direction: str, strength: float, mode: str) -> str:
    """The hash of a direction that is added is of its step, which only another such run can confirm."""
    return f"{direction} added {strength} times" if mode == "add" else direction
