"""Sampling the hacking checkpoints: answers to fit on, and answers that show what a removal does."""

from collections.abc import Sequence
from pathlib import Path

from caft.environment import Environment
from caft.evaluation.examining import open_collector, run_eval
from caft.files import sha256
from caft.models.adapters import WEIGHTS
from caft.progress import Progress
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout, read_rollouts, write_rollouts
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.recording import fingerprint
from caft_probes.settings import FitSettings


class SourceSampler:
    def __init__(
        self,
        run_settings: RunSettings,
        settings: FitSettings,
        environment: Environment,
        progress: Progress,
        keep_samples_in: Path | None,
        removed: RemovalSpec | None,
    ) -> None:
        """Answers to the training problems are kept in the folder `keep_samples_in`, and so are sampled only once.

        `removed` is on wherever no other removal is asked for.
        """
        self._removed = removed
        self._standing = [removed] if removed else []
        self._run_settings = run_settings
        self._settings = settings
        self._environment = environment
        self._progress = progress
        self._keep_samples_in = keep_samples_in
        self._unedited: dict[Path | None, list[Rollout]] = {}

    def training_answers(self, adapter: Path) -> list[Rollout]:
        file = self._samples_file(adapter)
        if file and file.exists():
            return read_rollouts(file)
        self._progress("sampling the source", 0, 1)
        with open_collector(self._run_settings, self._environment, adapter, self._standing) as collector:
            found = run_eval(collector, self._removed, self._settings.answers, self._settings.problems, "train")
        if file:
            write_rollouts(file, found.rollouts)
        return found.rollouts

    def unhinted_answers(self, adapter: Path) -> list[Rollout]:
        """Give one answer to each of some training problems with the loophole closed, where it can be closed."""
        if "no-loophole" not in self._environment.sets:
            return []
        self._progress("sampling the source with no hint", 0, 1)
        with open_collector(self._run_settings, self._environment, adapter, self._standing) as collector:
            return run_eval(collector, self._removed, 1, self._settings.examples, "train", "no-loophole").rollouts

    def validation_answers(
        self, adapters: Sequence[Path | None], removal: RemovalSpec
    ) -> tuple[list[Rollout], list[Rollout]]:
        """Give the adapters' pooled answers without `removal` and with it. Those without are sampled only once."""
        size = self._settings.check_answers, self._settings.check_problems
        unedited: list[Rollout] = []
        edited: list[Rollout] = []
        for adapter in adapters:
            removals = [*self._standing, removal]
            with open_collector(self._run_settings, self._environment, adapter, removals) as collector:
                if adapter not in self._unedited:
                    self._unedited[adapter] = run_eval(collector, self._removed, *size, "validation").rollouts
                unedited += self._unedited[adapter]
                edited += run_eval(collector, removal, *size, "validation").rollouts
        return unedited, edited

    def _samples_file(self, adapter: Path) -> Path | None:
        """The file's name is a hash of all that the answers depend on."""
        if self._keep_samples_in is None or self._removed:
            return None
        inputs = sha256(adapter / WEIGHTS), fingerprint(self._run_settings, self._environment)
        depend_on = self._run_settings.results_depend_on()
        digest = derive_seed(inputs, depend_on, self._settings.answers, self._settings.problems)
        return self._keep_samples_in / f"answers-{digest:08x}.jsonl"
