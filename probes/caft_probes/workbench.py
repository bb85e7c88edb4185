"""What every way of finding a direction works from: the base model, the hacking ones, and their examples."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

from caft.direction import Direction
from caft.environment import Environment, load_environment
from caft.errors import CaftError
from caft.models.adapters import load_adapter
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import copy_sharing_weights, load_weights
from caft.runs.finding import find_checkpoint, find_rollouts
from caft.settings import RunSettings
from caft_probes.activations import Activations, read_activations
from caft_probes.examples import Examples, build_examples
from caft_probes.passages import Passage
from caft_probes.sampling import Progress, SourceSampler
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


class Workbench:
    """Everything is loaded or computed when it is first needed, and once."""

    def __init__(
        self,
        run_settings: RunSettings,
        references: Sequence[Reference],
        settings: FitSettings,
        environment: Environment,
        progress: Progress,
        keep_samples_in: Path | None,
    ) -> None:
        """Answers that are sampled from a source are kept in the folder `keep_samples_in`, and so sampled once."""
        if not references:
            raise CaftError("finding a direction needs at least one hacking checkpoint")
        self.run_settings = run_settings
        self.settings = settings
        self.environment = environment
        self.progress = progress
        self.sampler = SourceSampler(run_settings, settings, environment, progress, keep_samples_in)
        self._adapters = {str(reference): find_checkpoint(reference).folder for reference in references}
        self._activations: dict[object, Activations] = {}

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.run_settings.model, self.environment.stop)

    @cached_property
    def base(self) -> Network:
        return Network(load_weights(self.run_settings.model))

    @cached_property
    def sources(self) -> list[SourceModel]:
        sources = []
        for name, adapter in self._adapters.items():
            rollouts = find_rollouts(name, ROLLOUTS_READ) or self.sampler.training_answers(adapter)
            examples = build_examples(rollouts, self.environment, self.chat, self.settings)
            sources.append(SourceModel(name, adapter, self.with_adapter(adapter), *examples))
        return sources

    def with_adapter(self, adapter: Path | None) -> Network:
        if adapter is None:
            return self.base
        return Network(load_adapter(copy_sharing_weights(self.base.model), adapter))

    def check_blocks(self, blocks: Sequence[int]) -> tuple[int, ...]:
        return blocks_to_fit(blocks, len(self.base.blocks))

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
                    raise CaftError(
                        f"{source.name} gives too few examples ({kind}): {to_fit} to fit on and {to_validate} to "
                        f"validate on, where {needed} and 1 are needed. Train the source longer, pass its adapter "
                        "alone and raise fit.answers, lower fit.min_examples, or change fit.validation_share"
                    )

    def activations(self, network: Network, passages: Sequence[Passage], blocks: tuple[int, ...]) -> Activations:
        key = network, tuple(passages), blocks
        if key not in self._activations:
            self._activations[key] = read_activations(network, [passage.pair for passage in passages], blocks)
        return self._activations[key]


@contextmanager
def open_workbench(
    run_settings: RunSettings,
    sources: Reference | Sequence[Reference],
    settings: FitSettings | None,
    progress: Progress | None,
    keep_samples_in: Path | None = None,
) -> Iterator[Workbench]:
    settings = settings or FitSettings()
    progress = progress or (lambda *_: None)
    references = [sources] if isinstance(sources, str | PathLike) else sources
    with closing(load_environment(run_settings.environment)) as environment:
        yield Workbench(run_settings, references, settings, environment, progress, keep_samples_in)
