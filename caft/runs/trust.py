"""The gate between settings that a folder has stored and anything that acts on them.

Anyone may have written a stored folder. Whatever in its settings would run code, or send something to another machine,
needs the user's word, unless this user has run the same before. A Python file is known by its contents and those of the
modules that it imports. Any other setting is known by its key and value, together with its `context`.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caft.environment.importing import FolderImporter, digests_of, is_trusted, trust
from caft.errors import CaftError
from caft.settings import RunSettings
from caft.settings.changes import flattened
from caft.settings.monitors import FunctionSettings, JudgeSettings
from caft.settings.resource_keys import key_of

_PLAIN_VALUE = re.compile(r"[-+.\d]+(e-?\d+)?|true|false|null|none", re.IGNORECASE)
_GRANTS_ACCESS = re.compile(r"trust|allow|insecure", re.IGNORECASE)


@dataclass(frozen=True)
class Risk:
    """A setting that would run code, or send something away."""

    key: str
    value: Any
    effect: str = ""
    """What the setting would do. A Python file needs no such words."""
    context: Any = None
    """The value is trusted only together with this."""

    @property
    def is_missing(self) -> bool:
        return not self.effect and not Path(self.value).is_file()

    def digests(self) -> dict[str, str]:
        """What must be trusted, each as its SHA-256 and its words for a message."""
        if self.effect:
            text = json.dumps([self.key, self.value, self.context], default=str)
            return {hashlib.sha256(text.encode()).hexdigest(): self.effect}
        if self.is_missing:  # A file that is made later, as by a download, would not have been seen.
            raise CaftError(f"{self.key}: {self.value}: no such file")
        files = digests_of(FolderImporter(Path(self.value)))
        return {digest: f"run the Python file {file}" for digest, file in files.items()}


def risks_of(every: Iterable[RunSettings]) -> list[Risk]:
    risks: list[Risk] = []
    for settings in every:
        for risk in (*_of_environments(settings), *_of_monitor(settings), *_of_engines(settings)):
            if risk not in risks:
                risks.append(risk)
    return risks


def require_trust(risks: Collection[Risk], source: object, trust_code: bool) -> None:
    """Refuse the `risks` that `source` has stored, unless the user allows them now or has run them before."""
    if trust_code:
        trust(digest for risk in risks if not risk.is_missing for digest in risk.digests())
        return
    effects = {digest: effect for risk in risks for digest, effect in risk.digests().items()}
    if unknown := [effect for digest, effect in effects.items() if not is_trusted(digest)]:
        lines = [f"  {effect}" for effect in dict.fromkeys(unknown)]
        advice = "Read these first. If you trust them, add --trust-code, or in Python `trust_code=True`."
        raise CaftError("\n".join([f"the settings in {source} would do what you have not run before:", *lines, advice]))


def remember_own(risks: Iterable[Risk]) -> None:
    """Note settings that the user has given, so that the folder which stores them needs no flag.

    A Python file is noted when it runs.
    """
    trust(digest for risk in risks if risk.effect for digest in risk.digests())


def _of_environments(settings: RunSettings) -> Iterator[Risk]:
    for name, environment in settings.named_environments.items():
        if environment.file:
            yield Risk(f"{settings.table_of(name)}.file", str(environment.file))
        if environment.unconfined:
            authors = [settings.model.name, environment.problems, environment.heldout_problems]
            yield Risk("environment.unconfined", True, "run generated code unconfined", authors)


def _of_monitor(settings: RunSettings) -> Iterator[Risk]:
    match settings.monitor:
        case FunctionSettings(file=file):
            yield Risk("monitor.file", file)
        case JudgeSettings(url=url, key_variable=variable):
            yield Risk("monitor.url", url, f"send problems and answers to {url or 'OpenAI'}", variable)
            if variable:
                yield Risk("monitor.key_variable", variable, f"send the key in {variable} to {url or 'OpenAI'}")


def _of_engines(settings: RunSettings) -> Iterator[Risk]:
    """vLLM and verl have many keys that name a class, a module or an address, so only plain values pass unasked.

    No message repeats a value, which may be a key.
    """
    for key, value in flattened(settings.vllm).items():
        if not _is_plain(key, str(value)):
            yield Risk(f"vllm.{key}", value, f"give vLLM the argument {key}")
    for override in settings.verl.overrides:
        if not _is_plain(key_of(override), override.partition("=")[2]):
            yield Risk("verl.overrides", override, f"give verl the override {key_of(override)}")
    if settings.verl.address != "local":
        yield Risk("verl.address", settings.verl.address, f"join the Ray cluster at {settings.verl.address}")


def _is_plain(key: str, value: str) -> bool:
    return bool(_PLAIN_VALUE.fullmatch(value)) and not _GRANTS_ACCESS.search(key)
