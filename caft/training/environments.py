"""The loaded environments of a run, or of a whole study. Runs that have the same table share one."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from caft.environment import Environment, EnvironmentSettings, load_environment
from caft.errors import CaftError
from caft.runs.inputs import label_in
from caft.settings import RunSettings
from caft.training.recording import hash_inputs

_SHORT_KEY = re.compile(rf"(?<![\w/])environment\.(?=({'|'.join(EnvironmentSettings.model_fields)})\b)")


class Environments(ExitStack):
    """Each environment is loaded when it is first asked for, and closed when the `with` block ends."""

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

    def fingerprint(self, settings: RunSettings) -> dict[str, str]:
        """A run's fingerprint. Each environment counts as it was when loaded, and any other input as it is now."""
        found = hash_inputs(settings)
        for name, environment in self.named(settings).items():
            if environment not in self._fingerprints:
                self._fingerprints[environment] = environment.fingerprint()
            found |= {label_in(name, label): digest for label, digest in self._fingerprints[environment].items()}
        return found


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
