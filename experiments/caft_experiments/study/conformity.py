"""Holding a run's own record against the study that it lies in. The runner and the report both do, so no torch here."""

from collections.abc import Mapping
from typing import Any

from caft.runs.inputs import Fingerprint
from caft.runs.record import RunRecord
from caft_experiments.study.design import RunId
from caft_experiments.study.settings import Study


def departures(
    record: RunRecord,
    study: Study,
    run: RunId,
    fingerprint: Fingerprint,
    direction: Mapping[str, Any] | None,
    reads: Mapping[str, str],
) -> list[str]:
    """A line for each way in which the recorded run is not the study's `run`.

    `fingerprint` is what its inputs should be. `direction` has the `blocks` and `sha256` of its removal, if known.
    `reads` has the hashes of the directions that it reads, as far as those are known.
    """
    removal: dict[str, Any] | None = None
    if (arm := study.origin(run.arm)).has_hook:
        vectors = direction or record.removal or {}
        removal = {"strength": arm.strength, "scope": arm.scope, "mode": arm.mode}
        removal |= {key: vectors.get(key) for key in ("blocks", "sha256")}
    own = {"removal": removal, "reads": record.reads | dict(reads), "fingerprint": fingerprint}
    return record.changes_to(RunRecord.of(study.settings_of(run.arm), seed=run.seed, **own))


def shares_diagnostics(study: Study, arm: str) -> bool:
    """Whether the arm has the model, the problems and the sampling with which a study's diagnostics are made."""
    own, common = study.settings_of(arm).results_depend_on(), study.results_depend_on()
    return all(own[table] == common[table] for table in ("model", "environment", "sampling"))
