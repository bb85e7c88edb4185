"""The environments of a study. Arms may set their own, and each is loaded once."""

from contextlib import ExitStack

from caft.environment import Environment, load_environment
from caft.settings import RunSettings
from caft.training.recording import fingerprint


class Environments(ExitStack):
    """It closes them all when its `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._loaded: dict[str, Environment] = {}
        self._fingerprints: dict[str, dict[str, str]] = {}

    def of(self, settings: RunSettings) -> Environment:
        key = repr(settings.environment)
        if key not in self._loaded:
            self._loaded[key] = load_environment(settings.environment)
            self.callback(self._loaded[key].close)
        return self._loaded[key]

    def fingerprint(self, settings: RunSettings) -> dict[str, str]:
        """The fingerprint of a run with these settings, as it was when this was first asked."""
        key = repr((settings.engine, settings.model, settings.environment, settings.monitor))
        if key not in self._fingerprints:
            self._fingerprints[key] = fingerprint(settings, self.of(settings))
        return self._fingerprints[key]
