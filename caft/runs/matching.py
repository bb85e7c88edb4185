"""The one check that stored work is what is asked for.

Whatever is stored has an identity: a table of all that it depends on. A run, a start, a student, a direction, a tuning
and a study each give theirs, and `changes` compares the stored one with the one that is wanted.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from caft.environment.fingerprint import PACKAGES_LABEL, PROBLEMS_LABEL
from caft.environment.settings import OF_EPISODES
from caft.errors import CaftError
from caft.files import sha256
from caft.reading import read_json
from caft.runs.inputs import INPUTS, MODIFY_DIRECTION, PROBE_DIRECTION, Fingerprint, hash_input, hash_label, label_in
from caft.schema import SECRET_NAME, differences
from caft.settings import MAIN, RunSettings
from caft.settings.changes import flattened, merged
from caft.settings.run import LATER_TRAINING_KEYS, environment_depends_on

MODEL_COMMIT = "commit of the model"
PRECISION = "precision"
OF_THE_MONITOR = " of the monitor"

Identity = dict[str, Any]

_PINNED_BY = {key: hash_label(key) for key in (*INPUTS, PROBE_DIRECTION, MODIFY_DIRECTION)}
_PINNED_BY |= {"model.revision": MODEL_COMMIT, "model.dtype": PRECISION}
"""Each of these settings only points to something, which a fingerprint pins under this label."""

_OF_AN_ENVIRONMENT = (hash_label("environment."), hash_label("module "), PROBLEMS_LABEL, PACKAGES_LABEL)
_NEVER_RECORDED: dict[str, Any] = {
    "environment": {"unconfined"},
    "environments": {"__all__": {"unconfined"}},
    "verl": {"overrides"},
}


class Mismatch(CaftError):
    """A folder holds work that the settings at hand would not have made."""

    changes: Sequence[str] = ()


def identity_of(settings: RunSettings, fingerprint: Fingerprint, scored: Collection[str] = ()) -> Identity:
    """All that training under these settings depends on, and all that the scores in the environments `scored` do."""
    # What is hashed leaves these keys out at their defaults, but a refusal must give both of their values.
    spelt_out = {
        "model": {"load_in_4bit": settings.model.load_in_4bit},
        "remedies": {"reward": settings.remedies.reward},
        "training": settings.training.model_dump(mode="json", include={*LATER_TRAINING_KEYS}),
    }
    identity = merged(settings.results_depend_on(), spelt_out)
    identity["trained on"] = {name: table.get("weight", 1) for name, table in identity.pop("environments", {}).items()}
    identity.pop("environment", None)
    identity.pop("evaluation", None)
    identity = _with_pointers_apart(identity) | {"evaluation.primary": settings.primary}
    names = [name for name in settings.named_environments if name in settings.trained_environments or name in scored]
    for name in names:
        own = settings.named_environments[name]
        keys = own.model_dump(include={"hackable", *(OF_EPISODES if own.factory else ())})
        table = _with_pointers_apart({"environment": environment_depends_on(own) | keys})
        identity |= {label_in(name, key): value for key, value in table.items()}
    if scored:
        identity["scored in"] = sorted(name for name in names if name in scored)
        identity["sampled by vLLM"] = settings.uses_vllm
        identity = flattened({"evaluation": settings.evaluation.answers_depend_on()}) | identity
    counted = {None, *names}
    return {**identity, **{label: digest for label, digest in fingerprint.items() if environment_of(label) in counted}}


def _with_pointers_apart(tables: Identity) -> Identity:
    """Move each setting that only points to something out of its table, to stand beside the hash that pins it."""
    for key in _PINNED_BY:
        table, name = key.split(".")
        if name in (tables.get(table) or ()):
            tables[key] = tables[table].pop(name)
    return tables


def environment_of(label: str) -> str | None:
    """The name of the environment that an entry of a fingerprint is about, if it is about one."""
    name, _, own = label.rpartition(": ")
    return name or (MAIN if own.startswith(_OF_AN_ENVIRONMENT) and not own.endswith(OF_THE_MONITOR) else None)


def storable(settings: RunSettings) -> dict[str, Any]:
    """All of the settings that a record or a tracker may hold."""
    return merged(changeable(settings), recorded(settings))


def changeable(settings: RunSettings) -> dict[str, Any]:
    """The settings that training does not depend on, less any that may hold a secret or open the sandbox."""
    whole = settings.model_dump(mode="json", include={*RunSettings.model_fields}, exclude=_NEVER_RECORDED)
    return _without(whole | {"vllm": _without_secrets(whole["vllm"])}, recorded(settings))


def _without_secrets(table: dict[str, Any]) -> dict[str, Any]:
    """Some of vLLM's arguments are tables that hold a key, such as that of the bucket in which the weights lie."""
    return {
        name: _without_secrets(value) if isinstance(value, dict) else value
        for name, value in table.items()
        if not re.search(rf"{SECRET_NAME}$", name, re.IGNORECASE)
    }


def recorded(settings: RunSettings) -> dict[str, Any]:
    """What training depends on, with the environments in the form in which the settings give them."""
    values = settings.results_depend_on()
    if settings.environments and "environment" in values:
        values["environments"] = {MAIN: values.pop("environment")}
    return values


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
    for key in stored:
        setting = key.rpartition(": ")[2]
        if setting not in _PINNED_BY or was[key] == now.get(key):
            continue
        label = key.removesuffix(setting) + _PINNED_BY[setting]
        for side in (was, now):
            if setting in INPUTS and label not in side and side.get(key) and Path(side[key]).exists():
                side[label] = hash_input(Path(side[key]))
        if label in was and label in now:
            del was[key]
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
        mismatch = Mismatch("\n".join([f"{what} other settings:", *lines, advice]))
        mismatch.changes = [line.strip() for line in lines]
        raise mismatch


def read_if_whole(file: Path) -> dict[str, Any] | None:
    """A record that lists the SHA-256 of some `files` beside it. None, unless all are there just as they were saved."""
    with suppress(CaftError):
        record = read_json(file)
        if isinstance(record, dict) and isinstance(files := record.get("files"), dict):
            paths = {file.parent / name: digest for name, digest in files.items()}
            return record if all(path.is_file() and sha256(path) == paths[path] for path in paths) else None
    return None
