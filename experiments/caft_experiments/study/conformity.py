"""Holding a run's own record against the study that it lies in. The runner and the report both do, so no torch here."""

from collections.abc import Mapping
from typing import Any

from caft.runs.inputs import Fingerprint
from caft.runs.record import RunRecord
from caft_experiments.study.settings import RunId, Study


def departures(
    record: RunRecord, study: Study, run: RunId, fingerprint: Fingerprint, direction: Mapping[str, Any] | None
) -> list[str]:
    """A line for each way in which the recorded run is not the study's `run`.

    `fingerprint` is what its inputs should be. `direction` has the `blocks` and `sha256` of its direction, if known.
    """
    removal: dict[str, Any] | None = None
    if (arm := study.origin(run.arm)).direction:
        vectors = direction or record.removal or {}
        removal = {"strength": arm.strength, "scope": arm.scope, "mode": "remove"}
        removal |= {key: vectors.get(key) for key in ("blocks", "sha256")}
    expected = RunRecord.of(study.settings_of(run.arm), seed=run.seed, removal=removal, fingerprint=fingerprint)
    return record.changes_to(expected)
