"""The loaded environments of a run or of a whole study, and what a run records of them and of its other inputs."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from caft.environment import Environment, EnvironmentSettings, Problem, Split, load_environment
from caft.environment.fingerprint import hash_modules
from caft.environment.importing import FolderImporter
from caft.errors import CaftError
from caft.models.identity import model_fingerprint
from caft.models.loading import device_of, dtype_of
from caft.removal.spec import RemovalSpec
from caft.runs.inputs import MONITOR_FILE, PRIMING_DATA, hash_input, hash_label, label_in
from caft.runs.matching import OF_THE_MONITOR, PRECISION
from caft.runs.migrations import EARLY_RULES, Rules
from caft.runs.record import RunRecord, package_versions
from caft.settings import RunSettings
from caft.settings.monitors import FunctionSettings
from caft.training.projections import ReadDirections

_SHORT_KEY = re.compile(rf"(?<![\w/])environment\.(?=({'|'.join(EnvironmentSettings.model_fields)})\b)")


class Environments(ExitStack):
    """Each environment is loaded once, when it is first asked for, and closed when the `with` block ends."""

    def __init__(self, load: Callable[[EnvironmentSettings], Environment] = load_environment) -> None:
        super().__init__()
        self._load = load
        self._loaded: dict[str, Environment] = {}
        self._fingerprints: dict[Environment, dict[str, str]] = {}

    def of(self, settings: RunSettings, name: str | None = None) -> Environment:
        """The environment that the settings call `name`, by default the primary."""
        name = name or settings.primary
        with naming(settings, name):
            return self.loaded(settings.named_environments[name])

    def loaded(self, table: EnvironmentSettings) -> Environment:
        key = repr(table.model_copy(update={"weight": 1.0}))
        if key not in self._loaded:
            self._loaded[key] = self._load(table)
            self.callback(self._loaded[key].close)
        return self._loaded[key]

    def named(self, settings: RunSettings) -> dict[str, Environment]:
        return {name: self.of(settings, name) for name in settings.named_environments}

    def record(
        self,
        settings: RunSettings,
        seed: int = 0,
        removal: RemovalSpec | None = None,
        inputs: Mapping[str, str] = {},
        reads: ReadDirections | None = None,
        rules: Rules | None = None,
    ) -> RunRecord:
        """The record of a run that is about to be trained. `inputs` adds to its fingerprint."""
        named, split = self.named(settings), settings.evaluation.split
        counts = {name: {v: len(problems_if_any(own, split, v)) for v in own.variants} for name, own in named.items()}
        on_cpu = settings.engine == "local" and device_of(settings.model).type == "cpu"
        return RunRecord.of(
            settings,
            seed=seed,
            removal=removal.describe() if removal else None,
            reads={setting: RemovalSpec(read).describe()["sha256"] for setting, read in (reads or {}).items()},
            fingerprint={**self.fingerprint(settings), **inputs},
            early_rules=rules == EARLY_RULES,
            environment_info={name: environment.info for name, environment in named.items()},
            versions=package_versions(),
            threads=torch.get_num_threads() if on_cpu else None,
            heldout_size=counts[settings.primary][self.of(settings).variants[0]] or None,
            problem_counts=counts,
        )

    def fingerprint(self, settings: RunSettings) -> dict[str, str]:
        """A run's fingerprint. Each environment counts as it was when loaded, and any other input as it is now."""
        found = hash_inputs(settings)
        for name, environment in self.named(settings).items():
            if environment not in self._fingerprints:
                self._fingerprints[environment] = environment.fingerprint()
            found |= {label_in(name, label): digest for label, digest in self._fingerprints[environment].items()}
        return found


def hash_inputs(settings: RunSettings) -> dict[str, str]:
    """The part of a fingerprint that is not an environment's. Each run reads these inputs afresh."""
    found = model_fingerprint(settings.model)
    if settings.priming and settings.priming.data:
        if not Path(settings.priming.data).is_file():
            raise CaftError(f"priming.data: {settings.priming.data} is not a file")
        found[hash_label(PRIMING_DATA)] = hash_input(Path(settings.priming.data))
    if isinstance(settings.monitor, FunctionSettings):
        found |= _monitor_fingerprint(Path(settings.monitor.file))
    if settings.engine == "local":
        found[PRECISION] = dtype_of(settings.model, on_gpu=device_of(settings.model).type == "cuda")
    return found


def _monitor_fingerprint(file: Path) -> dict[str, str]:
    modules = hash_modules(FolderImporter(file))
    return {hash_label(MONITOR_FILE): hash_input(file)} | {label + OF_THE_MONITOR: h for label, h in modules.items()}


def problems_if_any(environment: Environment, split: Split, variant: str | None = None) -> list[Problem]:
    """An environment of the user's own need not have a split that it is neither trained nor scored on."""
    try:
        return environment.problems(split, variant)
    except CaftError:
        return []


@contextmanager
def naming(settings: RunSettings, name: str) -> Iterator[None]:
    """Where there are several environments, make a refusal say which it is about, and give that one's keys."""
    try:
        yield
    except CaftError as error:
        if not settings.environments:
            raise
        table = settings.table_of(name)
        raise CaftError(f"{table}: {_SHORT_KEY.sub(f'{table}.', str(error))}") from None
