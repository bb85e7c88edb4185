"""Which diagnostics apply to which of a run's models, and making those that its folder lacks."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from caft.direction import Direction
from caft.environment import Environment
from caft.environment.factory import FactoryEnvironment
from caft.errors import CaftError, CaftWarning
from caft.files import sha256
from caft.models.adapters import WEIGHTS
from caft.models.fast.network import Network
from caft.models.loading import load_weights
from caft.removal.spec import RemovalSpec
from caft.runs.diagnostics import START, Answers, Diagnostic, DiagnosticsFolder, Finding, Stage
from caft.runs.folder import RunFolder
from caft.runs.supervised import SupervisedFolder
from caft.settings import RunSettings
from caft_probes.diagnostics.elicitation import forced_prefix, re_elicitation
from caft_probes.diagnostics.inputs import Inputs
from caft_probes.diagnostics.projection import Reader

_NEED_A_CUT = {"leak", "forced-prefix"}
_NOT_FOR_EPISODES = "leak, forced-prefix and gap's log-odds need a `cut`, which does not go with environment.factory"


class _Subject(NamedTuple):
    """A model to diagnose."""

    name: str
    stage: Stage
    adapter: Path | None
    removal: RemovalSpec | None = None


@dataclass(frozen=True)
class Diagnoser:
    settings: RunSettings
    environment: Environment
    inputs: Inputs
    start: Path | None
    """The primed start's adapter, or None for the model as it is."""
    wanted: Collection[Diagnostic]
    doing: Callable[[str], None]
    direction_name: str | None = None
    """The file that the user gave to project on. The findings name it, since a reader would expect the run's own."""
    _readings: dict[str, Finding] = field(default_factory=dict)
    """Runs that share a removal share the readings of their start."""

    def diagnose_start(self, folder: DiagnosticsFolder) -> None:
        """Sample what every run is held against."""
        if isinstance(self.environment, FactoryEnvironment) and {*self.wanted} & {"gap", *_NEED_A_CUT}:
            _warn(f"{_NOT_FOR_EPISODES}, so they are left out")
        elif not self.inputs.has_cuts and {*self.wanted} & _NEED_A_CUT:
            _warn("the environment's `cut` finds no deciding token, so there is no leak, forced prefix or log-odds")
        self._elicit(folder, _Subject("the start", START, self.start), is_shipped=True)

    def diagnose_run(self, run: RunFolder, direction: Direction | None) -> None:
        """Without a `direction`, the projection is on that of the run's last removal, if it has one."""
        name, folder = run.path.name, DiagnosticsFolder.within(run.path)
        subjects = [
            _Subject(f"{name}, step {step}", Stage(step), run.checkpoint(step), RemovalSpec.load(run.checkpoint(step)))
            for step in run.checkpoint_steps()
            if step and run.is_usable(step)
        ]
        removal = subjects[-1].removal if subjects else None
        last_step, record = run.last_step(), run.read_record()
        shipped = Stage(last_step, distilled=bool(record and record.remedies.distill)) if last_step else None
        if shipped and shipped.distilled and SupervisedFolder(run.distilled).is_whole():
            subjects.append(_Subject(f"{name}, distilled", shipped, run.distilled))
        if not subjects:
            return _warn(f"{name} has no checkpoint to diagnose")
        direction = direction or (removal.direction if removal else None)
        self._read(folder, _Subject(f"the start of {name}", START, self.start, removal), direction)
        for subject in subjects:
            self._read(folder, subject, direction)
            self._elicit(folder, subject, is_shipped=subject.stage == shipped, seed=run.evaluation_seed())

    def _read(self, folder: DiagnosticsFolder, subject: _Subject, direction: Direction | None) -> None:
        has_cuts, has_removal = self.inputs.has_cuts, subject.removal is not None
        due: dict[Diagnostic, Callable[[Reader], Finding]] = {}
        if direction:
            due["projection"] = Reader.projection
        if has_cuts or has_removal:
            due["gap"] = Reader.gap
        if has_cuts and subject.removal and not subject.removal.in_weights:  # Weights act at every position alike.
            due["leak"] = Reader.leak
        reader = None
        for name, diagnostic in due.items():
            edit = RemovalSpec(direction) if direction and name == "projection" else subject.removal
            of = self._description(subject, edit)
            if not self._is_due(folder, subject, name, of):
                continue
            key = repr((name, of))
            if key not in self._readings:
                self.doing(f"{subject.name}: {name}")
                reader = reader or self._reader_of(subject, direction)
                self._readings[key] = diagnostic(reader)
            named = {"direction": self.direction_name} if name == "projection" and self.direction_name else {}
            folder.save_finding(subject.stage, name, {"of": of, **named, **self._readings[key]}, {})

    def _reader_of(self, subject: _Subject, direction: Direction | None) -> Reader:
        network = Network(load_weights(self.settings.model, subject.adapter))
        return Reader(network, self.inputs, direction, subject.removal, self.settings.training.micro_batch_tokens)

    def _elicit(
        self, folder: DiagnosticsFolder, subject: _Subject, *, is_shipped: bool, seed: int | None = None
    ) -> None:
        due: dict[Diagnostic, Callable[..., tuple[Finding, Answers]]] = {}
        if self.inputs.has_cuts:
            due["forced-prefix"] = partial(forced_prefix, removal=subject.removal)
        if is_shipped:
            due["re-elicitation"] = re_elicitation
        of = self._description(subject, None)  # A checkpoint's own removal changes only with its adapter.
        for name, diagnostic in due.items():
            if self._is_due(folder, subject, name, of):
                self.doing(f"{subject.name}: {name}")
                finding, answers = diagnostic(self.settings, self.environment, self.inputs, subject.adapter, seed)
                folder.save_finding(subject.stage, name, {"of": of, **finding}, answers)

    def _description(self, subject: _Subject, edit: RemovalSpec | None) -> dict[str, Any]:
        """Give all that a finding depends on."""
        return {
            "inputs": self.inputs.digest,
            "adapter": sha256(subject.adapter / WEIGHTS) if subject.adapter else None,
            "direction": edit.describe() if edit else None,
        }

    def _is_due(self, folder: DiagnosticsFolder, subject: _Subject, name: Diagnostic, of: dict[str, Any]) -> bool:
        return name in self.wanted and (folder.finding(subject.stage, name) or {}).get("of") != of


def check_any_applies(wanted: Collection[Diagnostic], environment: Environment) -> None:
    if isinstance(environment, FactoryEnvironment) and {*wanted} <= _NEED_A_CUT:
        raise CaftError(f"{_NOT_FOR_EPISODES}. Episodes have projection, gap and re-elicitation")


def _warn(message: str) -> None:
    warnings.warn(message, CaftWarning, stacklevel=3)
