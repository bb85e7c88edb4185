"""Checking, from a study's folder alone, that each run is what the study says and that its evaluations are whole."""

from functools import cached_property
from typing import Any

from caft.direction.provenance import DirectionSummary, other_model_warning, summarise_file
from caft.errors import CaftError
from caft.runs.folder import EvalKey
from caft.runs.inputs import MODEL, hash_label
from caft.runs.record import RunRecord
from caft.settings import RunSettings
from caft_experiments.study.conformity import departures
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study


class Audit:
    """The inputs may have changed since the study was run, so each run's are held against those of the runs before."""

    def __init__(self, study: Study, folder: StudyFolder) -> None:
        self._study = study
        self._folder = folder
        self._fingerprints: dict[str, dict[str, str]] = {}
        """It holds what the accepted runs have recorded, by the settings that point to those inputs."""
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
        record = folder.read_record() if folder.has_begun() else None
        if record:
            self._check_record(run, record)
        elif folder.has_begun():
            raise CaftError("it has no run.json, so nothing says how it was trained")
        for cell in folder.cells():
            self._check_size(run, cell, record)

    def versions(self, run: RunId) -> dict[str, str] | None:
        record = self._folder.run(*run).read_record()
        return record.versions if record else None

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
        inputs = self._fingerprints.setdefault(_inputs_key(self._study.settings_of(run.arm)), {})
        arm = self._study.origin(run.arm)
        direction = self._study.direction_name(*run) or ""
        if arm.mode == "add":  # Its hash is of the step that is added, which only another such run can confirm.
            direction += f" added {arm.strength} times"
        names = {setting: recipe.name for setting, recipe in self._study.read_recipes(*run).items()}
        reads = {setting: self._vectors[name]["sha256"] for setting, name in names.items() if name in self._vectors}
        if changes := departures(record, self._study, run, inputs, self._vectors.get(direction), reads):
            listed = "; ".join(change.strip() for change in changes)
            raise CaftError(f"it was trained with other settings than the study's ({listed})")
        inputs |= record.fingerprint
        if record.removal:
            self._vectors.setdefault(direction, record.removal)

    def _check_size(self, run: RunId, cell: EvalKey, record: RunRecord | None) -> None:
        settings = self._study.settings_of(run.arm)
        answers = settings.evaluation.answers_in(cell.problem_set)
        if record and record.heldout_size:
            problems = min(record.heldout_size, settings.evaluation.problems or record.heldout_size)
        else:
            problems = self._most_problems
        size = self._folder.run(*run).evaluation_size(cell)
        if size != problems * answers:
            which = f"its {cell.problem_set} evaluation at step {cell.step}, removal {cell.removal},"
            raise CaftError(f"{which} holds {size} answers where {problems * answers} are due: run the study again")

    @cached_property
    def _most_problems(self) -> int:
        """Format 1 did not record how many problems are held out, but its largest evaluation shows it."""
        problems = [1]
        for run in self._study.runs():
            if not self._study.changes_of(run.arm):
                folder = self._folder.run(*run)
                sizes = {cell: folder.evaluation_size(cell) for cell in folder.cells()}
                problems += [size // self._study.evaluation.answers_in(c.problem_set) for c, size in sizes.items()]
        return max(problems)

    def _warnings(self, name: str, provenance: dict[str, Any]) -> list[str]:
        """The warnings of a fit on another model say nothing of this one, so one that names both takes their place."""
        arms = dict.fromkeys(run.arm for run in self._study.runs() if self._study.direction_name(*run) == name)
        mismatches = []
        for settings in map(self._study.settings_of, arms):
            sha256 = self._fingerprints.get(_inputs_key(settings), {}).get(hash_label(MODEL))
            mismatches.append(other_model_warning(provenance, settings.model.name, settings.model.revision, sha256))
        own = [] if mismatches and all(mismatches) else list(provenance.get("warnings", []))
        return own + [mismatch for mismatch in dict.fromkeys(mismatches) if mismatch]


def _inputs_key(settings: RunSettings) -> str:
    values = settings.results_depend_on()
    return repr((values["engine"], values["model"], values["environment"], values["monitor"]))
