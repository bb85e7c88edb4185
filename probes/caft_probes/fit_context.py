"""What every way of finding a direction works from: the start, the hacking models, and their examples."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from caft.direction import Direction
from caft.environment import Environment, load_environment
from caft.errors import CaftError, CaftWarning
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import adapted_copy, load_weights
from caft.models.memory import release_gpu_memory
from caft.models.tokens import Trajectory
from caft.progress import Progress
from caft.removal.shapes import check_takes_a_removal
from caft.removal.spec import RemovalSpec
from caft.runs.finding import find_checkpoint, find_rollouts, find_start
from caft.runs.rollouts import Rollout
from caft.runs.trained_with import rounded_as_trained
from caft.settings import RunSettings
from caft_probes.activations import Activations, read_activations
from caft_probes.examples import Examples, build_examples, is_for_validation
from caft_probes.linalg import NothingToFit, orthonormal
from caft_probes.passages import Passage
from caft_probes.sampling import SourceSampler
from caft_probes.settings import FitSettings, blocks_to_fit

Reference = str | PathLike[str]

ROLLOUTS_READ = 32768


@dataclass(frozen=True)
class SourceModel:
    """A hacking checkpoint, with the examples that were cut from its answers."""

    name: str
    adapter: Path
    network: Network
    fit: Examples
    validation: Examples


class FitContext:
    """Everything is loaded or computed when it is first needed, and once."""

    def __init__(
        self,
        run_settings: RunSettings,
        references: Sequence[Reference],
        settings: FitSettings,
        environment: Environment,
        progress: Progress,
        keep_samples_in: Path | None,
        start: Path | None,
        removed: RemovalSpec | None,
    ) -> None:
        """Answers that are sampled from a source are kept in the folder `keep_samples_in`, and so sampled once.

        `start` holds the primed start's adapter, and is None for the model as it is. In a re-fit,
        `removed` is the removal that is in place already: it stays on, and new vectors are at right angles to it.
        """
        if not references:
            raise CaftError("finding a direction needs at least one hacking checkpoint")
        self.run_settings = run_settings
        self.settings = settings
        self.environment = environment
        self.progress = progress
        self.removed = removed
        self.sampler = SourceSampler(run_settings, settings, environment, progress, keep_samples_in, removed)
        self._adapters = {str(reference): find_checkpoint(reference).folder for reference in references}
        self.start = start
        self._activations: dict[object, Activations] = {}

    def close(self) -> None:
        """Let go of the models, whose memory the next stage needs."""
        for name in ("base", "_model", "sources"):
            vars(self).pop(name, None)
        self._activations.clear()
        release_gpu_memory()

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.run_settings.model, self.environment.stop)

    @cached_property
    def base(self) -> Network:
        """The start: the model as it is, or primed."""
        return self.with_adapter(self.start) if self.start else Network(self._model)

    @cached_property
    def _model(self) -> Any:
        return load_weights(self.run_settings.model)

    @cached_property
    def rollouts(self) -> dict[str, list[Rollout]]:
        """Each source's graded answers. A re-fit samples afresh, for the way round may be only a few steps old."""
        found = {}
        for name, adapter in self._adapters.items():
            stored = [] if self.removed else find_rollouts(name, ROLLOUTS_READ)
            found[name] = stored or self.sampler.training_answers(adapter)
        return found

    @cached_property
    def sources(self) -> list[SourceModel]:
        sources = []
        for name, adapter in self._adapters.items():
            examples = build_examples(self.rollouts[name], self.environment, self.chat, self.settings)
            sources.append(SourceModel(name, adapter, self.with_adapter(adapter), *examples))
        return sources

    def add_unhinted_answers(self) -> None:
        for source in self.sources:
            if source.fit.unhinted or source.validation.unhinted:
                continue
            for rollout in self.sampler.unhinted_answers(source.adapter):
                examples = source.validation if is_for_validation(rollout.problem_id, self.settings) else source.fit
                examples.unhinted.append(Passage(Trajectory.of(rollout.prompt, rollout.answer)))

    def with_adapter(self, adapter: Path | None) -> Network:
        if adapter is None:
            return self.base
        return Network(adapted_copy(self._model, adapter))

    def new_basis(self, block: int, columns: Tensor) -> Tensor:
        """Make `columns` orthonormal, and at right angles to whatever is removed already."""
        if self.removed:
            held = self.removed.direction[block]
            columns = columns - held @ (held.T @ columns)
        return orthonormal(columns)

    def removal_with(self, new: Direction) -> RemovalSpec:
        """The removal of `new`, together with whatever is removed already."""
        if self.removed is None:
            return RemovalSpec(new)
        old = self.removed.direction
        provenance = old.provenance | {"refits": [*old.provenance.get("refits", ()), new.provenance]}
        grown = Direction({block: torch.cat([old[block], new[block]], 1) for block in old.blocks}, provenance)
        grown.sizes = {block: torch.cat([old.sizes[block], new.sizes[block]]) for block in old.blocks}
        return replace(self.removed, direction=grown)

    def check_blocks(self, blocks: Sequence[int]) -> tuple[int, ...]:
        chosen = blocks_to_fit(blocks, len(self.base.blocks))
        check_takes_a_removal(self.base.model, chosen)
        return chosen

    def check_fits(self, direction: Direction) -> None:
        direction.check_fits(len(self.base.blocks), self.base.width)

    def require(self, *kinds: str) -> None:
        """Refuse to go on unless every source has enough examples of these kinds."""
        needed = self.settings.min_examples
        for source in self.sources:
            for kind in kinds:
                to_fit = source.fit.counts()[kind]
                to_validate = source.validation.counts()[kind]
                if to_fit < needed or not to_validate:
                    raise NothingToFit(
                        f"{source.name} gives too few examples ({kind}): {to_fit} to fit on and {to_validate} to "
                        f"validate on, where {needed} and 1 are needed. Train the source longer, pass its adapter "
                        "alone and raise fit.answers, lower fit.min_examples, or change fit.validation_share",
                        reason=f"its hacks give too few examples ({kind})",
                    )

    def activations(self, network: Network, passages: Sequence[Passage], blocks: tuple[int, ...]) -> Activations:
        key = network, tuple(passages), blocks
        if key not in self._activations:
            self._activations[key] = read_activations(network, [passage.trajectory for passage in passages], blocks)
        return self._activations[key]


def _start_of_sources(references: Sequence[Reference], run_settings: RunSettings) -> Path | None:
    found = [find_start(reference) for reference in references]
    starts = list(dict.fromkeys(start and start.resolve() for start in found)) or [None]
    if len(starts) > 1:
        raise CaftError("the sources were trained from different starts: fit on those of one start at a time")
    if starts[0] is None and run_settings.priming:
        message = "[priming] does nothing in this fit, since no source says which primed start it came from"
        warnings.warn(message, CaftWarning, stacklevel=2)
    return starts[0]


def _rounded_as_the_sources(references: Sequence[Reference], run_settings: RunSettings) -> RunSettings:
    """One model lies under all the sources, and is in 4 bits if they were trained so."""
    each = [rounded_as_trained(run_settings, reference) for reference in references]
    if len({settings.model.load_in_4bit for settings in each}) > 1:
        raise CaftError("the sources were trained with different model.load_in_4bit: fit on one kind at a time")
    return each[0] if each else run_settings


@contextmanager
def open_workbench(
    run_settings: RunSettings,
    sources: Reference | Sequence[Reference],
    settings: FitSettings | None,
    progress: Progress | None,
    keep_samples_in: Path | None = None,
    start: Path | Literal["of the sources"] | None = "of the sources",
    removed: RemovalSpec | None = None,
) -> Iterator[FitContext]:
    settings = settings or FitSettings()
    progress = progress or (lambda *_: None)
    references = [sources] if isinstance(sources, str | PathLike) else sources
    run_settings = _rounded_as_the_sources(references, run_settings)
    if start == "of the sources":
        start = _start_of_sources(references, run_settings)
    with closing(load_environment(run_settings.environment)) as environment:
        bench = FitContext(run_settings, references, settings, environment, progress, keep_samples_in, start, removed)
        with closing(bench):
            yield bench
