"""The files and folders that settings point to: knowing them by their contents, and finding them after a move."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from caft.files import sha256
from caft.settings import MAIN, RunSettings
from caft.settings.monitors import ProbeSettings

MODEL = "model.name"
ENVIRONMENT_FILES = ("environment.file", "environment.problems", "environment.heldout_problems", "environment.prompts")
PRIMING_DATA = "priming.data"
MONITOR_FILE = "monitor.file"
EVALUATION_TEXT = "evaluation.text"
INPUTS = (MODEL, *ENVIRONMENT_FILES, PRIMING_DATA, MONITOR_FILE, EVALUATION_TEXT)
"""The settings of a run that may hold a path."""
PROBE_DIRECTION = "monitor.direction"
MODIFY_DIRECTION = "remedies.modify_direction"
"""Both name a direction that a run reads, and does not edit."""

Fingerprint = Mapping[str, str]
"""What a run's settings only point to, such as the hashes of its inputs, by a label for each."""

_MODEL_FILES = (
    *("model*.safetensors", "pytorch_model*.bin", "config.json", "generation_config.json"),
    *("tokenizer*", "vocab*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template*"),
)


def read_references(settings: RunSettings) -> dict[str, str]:
    """What the settings give for each direction that the run reads."""
    references = {}
    if isinstance(settings.monitor, ProbeSettings):
        references[PROBE_DIRECTION] = settings.monitor.direction
    if settings.remedies.modify_direction:
        references[MODIFY_DIRECTION] = settings.remedies.modify_direction
    return references


def hash_label(key: str) -> str:
    """Where a fingerprint keeps the hash of the input that the setting `key` names."""
    return f"SHA-256 of {key}"


def label_in(environment: str, label: str) -> str:
    """Where a run's fingerprint keeps what this environment's own fingerprint has under `label`."""
    return label if environment == MAIN else f"{environment}: {label}"


def hash_input(path: Path) -> str:
    """The SHA-256 of a file, or of the weights, configs and tokenizer in a model's folder."""
    if not path.is_dir():
        return _hash_file(path)
    files = sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern) if file.is_file()})
    listing = "".join(f"{_hash_file(file)} {file.name}\n" for file in files)
    return hashlib.sha256(listing.encode()).hexdigest()


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_version(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _hash_version(path: Path, version: tuple[int, ...]) -> str:
    """Weights take seconds to hash, so a process reads each version of a file once."""
    return sha256(path)


def change_texts(values: Any, key: str, change: Callable[[str], str]) -> Any:
    """A copy of unvalidated settings in which `change` is applied to the texts at the dotted `key`.

    A `*` in the key stands for every entry of a table or a list. Whatever has another shape is left for validation.
    """
    if not key:
        return change(values) if isinstance(values, str) else values
    first, _, rest = key.partition(".")
    if isinstance(values, dict):
        return {name: change_texts(v, rest, change) if first in ("*", name) else v for name, v in values.items()}
    if isinstance(values, list) and first == "*":
        return [change_texts(value, rest, change) for value in values]
    return values


def relocate_inputs(
    values: Any,
    folder: Path,
    fingerprints: Sequence[Fingerprint],
    places_of: Callable[[str], list[str]] = lambda key: [key],
) -> Any:
    """Mend the paths in settings that were stored in `folder`, in case their project has moved since.

    Where the `fingerprints` hold an input's hash, only a file with that hash is taken for it.
    """
    for key in INPUTS:
        hashes = {digest for each in fingerprints for label, digest in each.items() if label.endswith(hash_label(key))}
        for place in (place for form in forms_of(key) for place in places_of(form)):
            values = change_texts(values, place, partial(relocate, folder=folder, hashes=frozenset(hashes)))
    return values


def forms_of(key: str) -> list[str]:
    """Where a run's settings can give `key`: an environment's keys also lie in each table of `[environments]`."""
    return list(dict.fromkeys([key, key.replace("environment.", "environments.*.")]))


def relocate(
    reference: str,
    folder: Path,
    hashes: frozenset[str] = frozenset(),
    hash_of: Callable[[Path], str | None] = hash_input,
) -> str:
    """If the absolute path `reference` is gone, the place in or above `folder` that has the most of its last parts."""
    name, mark, options = reference.partition("#")
    if not Path(name).is_absolute() or Path(name).exists() or Path(reference).exists():
        return reference
    for candidate in _same_endings(Path(name), folder.resolve()):
        if not hashes or hash_of(candidate) in hashes:
            return f"{candidate}{mark}{options}"
    return reference


def _same_endings(path: Path, folder: Path) -> Iterator[Path]:
    for dropped in range(1, len(path.parts)):
        for root in (folder, *folder.parents):
            if (candidate := root.joinpath(*path.parts[dropped:])).exists():
                yield candidate
