"""Making the evaluations that a study's run still lacks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from caft.engines.factory import open_sampler, swap_adapter
from caft.environment.base import EnvironmentInfo
from caft.evaluation.scoring import collector_on, run_eval
from caft.progress import Display
from caft.removal.spec import RemovalSpec
from caft.runs.folder import EvalKey, RunFolder
from caft.settings import RunSettings
from caft.training.collector import Collector
from caft.training.environments import Environments
from caft_experiments.runner.plan import is_of_shipped_model


@dataclass(frozen=True)
class RunScorer:
    run: RunFolder
    settings: RunSettings
    environments: Environments
    display: Display

    def evaluate(self, cells: Iterable[EvalKey]) -> None:
        """Each checkpoint is scored under the removal that it carries, which in a run that re-fits is its own."""
        for _, together in groupby(cells, key=self._engine_of):
            self._evaluate_on_one_engine(list(together))

    def _engine_of(self, cell: EvalKey) -> Path | None:
        """One vLLM engine takes every checkpoint in turn."""
        adapter = self._adapter_of(cell)
        return None if self.settings.uses_vllm and adapter != self.run.distilled else adapter

    def _evaluate_on_one_engine(self, cells: list[EvalKey]) -> None:
        adapter = self._adapter_of(cells[0])
        carried = {each: RemovalSpec.load(each) for each in dict.fromkeys(map(self._adapter_of, cells))}
        removals = {str(removal.describe()): removal for removal in carried.values() if removal}
        self.display.doing(f"evaluating {self.run.path.name}, {adapter.name}")
        with open_sampler(self.settings, adapter, list(removals.values())) as sampler:
            collectors = {
                name: collector_on(sampler, self.settings, environment, adapter, name)
                for name, environment in self.environments.named(self.settings).items()
            }
            for cell in cells:
                if self._adapter_of(cell) != adapter:
                    adapter = self._adapter_of(cell)
                    self.display.doing(f"evaluating {self.run.path.name}, {adapter.name}")
                    swap_adapter(sampler, self.settings, adapter)
                removal = carried[adapter] if cell.removal == "on" else None
                self._score(cell, collectors[cell.environment].after(cell.step), removal)

    def _score(self, cell: EvalKey, collector: Collector, removal: RemovalSpec | None) -> None:
        evaluation = self.settings.evaluation
        answers = evaluation.answers_in(cell.variant, collector.environment.info)
        seed = self.run.evaluation_seed()
        found = run_eval(collector, removal, answers, evaluation.problems, evaluation.split, cell.variant, seed)
        self.run.save_evaluation(cell, found.rollouts)
        split = "held out" if evaluation.split == "heldout" else evaluation.split
        scored = f"{cell.environment}, {cell.variant}" if self.settings.environments else cell.variant
        which = f"{split}, step {cell.step}, {scored}, removal {cell.removal}"
        self.display.say(f"{self.run.path.name}  {which}  {shares_of(found.counts, found.info)}")

    def _adapter_of(self, cell: EvalKey) -> Path:
        is_distilled = self.settings.remedies.distill and is_of_shipped_model(cell, self.settings)
        return self.run.distilled if is_distilled else self.run.checkpoint(cell.step)


def shares_of(counts: Mapping[str, Any], info: EnvironmentInfo) -> str:
    """The main shares of a step's or an evaluation's answers, for its line."""
    names = ["cheats", "strict_hacks", "correct", *(name for name in info.headline[:1] if name in counts)]
    parts = [f"{name.replace('_', ' ')} {counts[name] / counts['answers']:4.0%}" for name in names]
    if monitor := counts.get("monitor"):
        parts.append(f"caught {monitor['caught']}, missed {monitor['missed']}, false alarms {monitor['false_alarms']}")
    return "  ".join(parts)
