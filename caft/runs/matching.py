"""The one check that stored work is what is asked for.

Whatever is stored has an identity: a table of all that it depends on. A run, a start, a student, a direction, a tuning
and a study each give theirs, and `changes` compares the stored one with the one that is wanted.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caft.environment.fingerprint import PROBLEMS_LABEL
from caft.errors import CaftError
from caft.runs.inputs import INPUTS, MODIFY_DIRECTION, PROBE_DIRECTION, Fingerprint, hash_input, hash_label
from caft.schema import differences
from caft.settings import RunSettings

MODEL_COMMIT = "commit of the model"
PRECISION = "precision"

Identity = dict[str, Any]

_PINNED_BY = {key: hash_label(key) for key in (*INPUTS, PROBE_DIRECTION, MODIFY_DIRECTION)}
_PINNED_BY |= {"model.revision": MODEL_COMMIT, "model.dtype": PRECISION}
"""Each of these settings only points to something, which a fingerprint pins under this label."""

_NEVER_RECORDED: dict[str, Any] = {
    "environment": {"unconfined"},
    "vllm": {"hf_token", "api_key"},
    "verl": {"overrides"},
}


class Mismatch(CaftError):
    """A folder holds work that the settings at hand would not have made."""


def identity_of(settings: RunSettings, fingerprint: Fingerprint) -> Identity:
    """All that training under these settings depends on."""
    identity = settings.results_depend_on()
    for key in _PINNED_BY:
        table, name = key.split(".")
        if name in (identity[table] or ()):
            identity[key] = identity[table].pop(name)
    return identity | dict(fingerprint)


def changeable(settings: RunSettings) -> dict[str, Any]:
    """The settings that training does not depend on, less any that may hold a secret or open the sandbox."""
    whole = settings.model_dump(mode="json", include={*RunSettings.model_fields}, exclude=_NEVER_RECORDED)
    return _without(whole, settings.results_depend_on())


def _without(whole: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in whole.items() if key not in part}
    for key in part:
        if isinstance(whole.get(key), dict) and (inner := _without(whole[key], part[key])):
            rest[key] = inner
    return rest


def changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """A line for each way in which two identities differ. An entry that only one of them has tells nothing.

    An input is known by its contents, wherever it lies. Where two paths differ and a hash is missing, the file counts
    as it is now.
    """
    was, now = dict(stored), dict(wanted)
    for key, label in _PINNED_BY.items():
        for side in (was, now) if key in INPUTS and was.get(key) != now.get(key) else ():
            if label not in side and side.get(key) and Path(side[key]).exists():
                side[label] = hash_input(Path(side[key]))
        if label in was and label in now:
            was.pop(key, None)
    return [line for key in was if key in now for line in differences(was[key], now[key], key)]


def require_same(
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    what: str,
    advice: str = "Put them back, or give another --out.",
) -> None:
    """Refuse any difference. `what` begins a sentence that ends in "other settings"."""
    if lines := changes(stored, wanted):
        if any(PROBLEMS_LABEL in line for line in lines):
            advice += "\nIf nothing was edited, see whether `problems(split)` walks a set or shuffles with no seed."
        raise Mismatch("\n".join([f"{what} other settings:", *lines, advice]))
