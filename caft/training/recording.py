"""Making the record of a run that is about to be trained."""

from pathlib import Path

import torch

from caft.environment import Environment, Split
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
from caft.training.projections import ReadDirections, describe_reads


def fingerprint(settings: RunSettings, environment: Environment) -> dict[str, str]:
    """What a run depends on that its settings only point to: its inputs' contents, and what `auto` comes to here."""
    own = {label_in(settings.primary, label): digest for label, digest in environment.fingerprint().items()}
    return own | hash_inputs(settings)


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


def new_record(
    settings: RunSettings,
    seed: int,
    removal: RemovalSpec | None,
    environment: Environment,
    inputs: dict[str, str],
    reads: ReadDirections | None = None,
    rules: Rules | None = None,
) -> RunRecord:
    """`inputs` is the run's fingerprint."""
    on_cpu = settings.engine == "local" and device_of(settings.model).type == "cpu"
    return RunRecord.of(
        settings,
        seed=seed,
        removal=removal.describe() if removal else None,
        reads=describe_reads(reads or {}),
        fingerprint=inputs,
        early_rules=rules == EARLY_RULES,
        environment_info={settings.primary: environment.describe()},
        versions=package_versions(),
        threads=torch.get_num_threads() if on_cpu else None,
        heldout_size=_size_of(settings.evaluation.split, environment),
    )


def count_problems(split: Split, environment: Environment) -> dict[str, int]:
    return {variant: _size_of(split, environment, variant) or 0 for variant in environment.variants}


def _size_of(split: Split, environment: Environment, variant: str | None = None) -> int | None:
    try:
        return len(environment.problems(split, variant or environment.variants[0]))
    except CaftError:
        return None  # An environment of the user's own needs no such split to be trained on.
