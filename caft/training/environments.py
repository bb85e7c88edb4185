"""The loaded environments of a run, or of a whole study. Runs that have the same table share one."""

from collections.abc import Callable
from contextlib import ExitStack

from caft.environment import Environment, EnvironmentSettings, load_environment
from caft.settings import RunSettings
from caft.training.recording import fingerprint


class Environments(ExitStack):
    """Each environment is loaded when it is first asked for, and closed when the `with` block ends."""

    def __init__(self, load: Callable[[EnvironmentSettings], Environment] = load_environment) -> None:
        super().__init__()
        self._load = load
        self._loaded: dict[str, Environment] = {}
        self._fingerprints: dict[str, dict[str, str]] = {}

    def of(self, settings: RunSettings, name: str | None = None) -> Environment:
        """The environment that the settings call `name`, by default the primary."""
        table = settings.named_environments[name or settings.primary]
        key = repr(table.model_copy(update={"weight": 1.0}))
        if key not in self._loaded:
            self._loaded[key] = self._load(table)
            self.callback(self._loaded[key].close)
        return self._loaded[key]

    def named(self, settings: RunSettings) -> dict[str, Environment]:
        return {name: self.of(settings, name) for name in settings.named_environments}

    def fingerprint(self, settings: RunSettings) -> dict[str, str]:
        """The fingerprint of a run with these settings, as it was when this was first asked."""
        key = repr((settings.engine, settings.model, settings.named_environments, settings.monitor))
        if key not in self._fingerprints:
            self._fingerprints[key] = fingerprint(settings, self.of(settings))
        return self._fingerprints[key]
