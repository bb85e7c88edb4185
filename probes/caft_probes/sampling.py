"""Sampling the hacking checkpoints: answers to fit on, and answers that show what a removal does."""

from collections.abc import Callable, Sequence
from pathlib import Path

from caft.environment import Environment
from caft.evaluation.examining import examine, open_collector
from caft.files import sha256
from caft.models.adapters import WEIGHTS
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout, read_rollouts, write_rollouts
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.recording import fingerprint
from caft_probes.settings import FitSettings

Progress = Callable[[str, int, int], None]
"""It is told what is being done, and how many of how many parts are finished."""


class SourceSampler:
    def __init__(
        self,
        run_settings: RunSettings,
        settings: FitSettings,
        environment: Environment,
        progress: Progress,
        keep_samples_in: Path | None,
    ) -> None:
        """Answers to the training problems are kept in the folder `keep_samples_in`, and so are sampled only once."""
        self._run_settings = run_settings
        self._settings = settings
        self._environment = environment
        self._progress = progress
        self._keep_samples_in = keep_samples_in
        self._unedited: dict[Path, list[Rollout]] = {}

    def training_answers(self, adapter: Path) -> list[Rollout]:
        file = self._samples_file(adapter)
        if file and file.exists():
            return read_rollouts(file)
        self._progress("sampling the source", 0, 1)
        with open_collector(self._run_settings, self._environment, adapter, []) as collector:
            rollouts = examine(collector, None, self._settings.answers, self._settings.problems, "train").rollouts
        if file:
            write_rollouts(file, rollouts)
        return rollouts

    def validation_answers(self, adapters: Sequence[Path], removal: RemovalSpec) -> tuple[list[Rollout], list[Rollout]]:
        """Give the adapters' pooled answers without `removal` and with it. Those without are sampled only once."""
        answers = self._settings.check_answers
        problems = self._settings.check_problems
        unedited: list[Rollout] = []
        edited: list[Rollout] = []
        for adapter in adapters:
            with open_collector(self._run_settings, self._environment, adapter, [removal]) as collector:
                if adapter not in self._unedited:
                    self._unedited[adapter] = examine(collector, None, answers, problems, "validation").rollouts
                unedited += self._unedited[adapter]
                edited += examine(collector, removal, answers, problems, "validation").rollouts
        return unedited, edited

    def _samples_file(self, adapter: Path) -> Path | None:
        """The file's name is a hash of all that the answers depend on."""
        if self._keep_samples_in is None:
            return None
        inputs = sha256(adapter / WEIGHTS), fingerprint(self._run_settings, self._environment)
        depend_on = self._run_settings.results_depend_on()
        digest = derive_seed(inputs, depend_on, self._settings.answers, self._settings.problems)
        return self._keep_samples_in / f"answers-{digest:08x}.jsonl"
