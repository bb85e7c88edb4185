"""What every way of finding a direction works from: the base model, the hacking ones, and their examples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

from caft.environment import Environment, load_environment
from caft.errors import CaftError
from caft.evaluation.examining import examine, open_collector
from caft.files import sha256
from caft.models.adapters import WEIGHTS, load_adapter
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import copy_sharing_weights, load_weights
from caft.runs.finding import find_checkpoint, find_rollouts
from caft.runs.rollouts import Rollout, read_rollouts, write_rollouts
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.recording import fingerprint
from caft_probes.activations import Activations, read_activations
from caft_probes.examples import Examples, Passage, build_examples
from caft_probes.settings import FitSettings, blocks_to_fit

Reference = str | PathLike[str]
Progress = Callable[[str, int, int], None]
"""Is told what is being done, and how many of how many parts are finished."""

ROLLOUTS_READ = 32768


@dataclass(frozen=True)
class SourceModel:
    name: str
    adapter: Path
    network: Network
    fit: Examples
    validation: Examples


class Workbench:
    """Everything is loaded or computed when it is first needed, and once."""

    def __init__(
        self,
        run: RunSettings,
        references: Sequence[Reference],
        settings: FitSettings,
        environment: Environment,
        progress: Progress,
        keep_samples_in: Path | None,
    ) -> None:
        """Answers that are sampled from a source are kept in the folder `keep_samples_in`, and so sampled once."""
        if not references:
            raise CaftError("finding a direction needs at least one hacking checkpoint")
        self.run, self.settings, self.environment, self.progress = run, settings, environment, progress
        self.unedited: list[Rollout] | None = None
        """The sources' answers to the validation problems, once a fit has sampled them."""
        self._keep_samples_in = keep_samples_in
        self._adapters = {str(reference): find_checkpoint(reference).folder for reference in references}
        self._read: dict[object, Activations] = {}

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.run.model, self.environment.stop)

    @cached_property
    def base(self) -> Network:
        return Network(load_weights(self.run.model))

    @cached_property
    def sources(self) -> list[SourceModel]:
        sources = []
        for name, adapter in self._adapters.items():
            rollouts = find_rollouts(name, ROLLOUTS_READ) or self._sample(adapter)
            examples = build_examples(rollouts, self.environment, self.chat, self.settings)
            sources.append(SourceModel(name, adapter, self.with_adapter(adapter), *examples))
        return sources

    def with_adapter(self, adapter: Path | None) -> Network:
        return Network(load_adapter(copy_sharing_weights(self.base.model), adapter)) if adapter else self.base

    def check_blocks(self, blocks: Sequence[int]) -> tuple[int, ...]:
        return blocks_to_fit(blocks, len(self.base.blocks))

    def require(self, *kinds: str) -> None:
        needed = self.settings.min_examples
        for source in self.sources:
            for kind in kinds:
                to_fit, to_validate = source.fit.counts()[kind], source.validation.counts()[kind]
                if to_fit < needed or not to_validate:
                    raise CaftError(
                        f"{source.name} gives too few examples ({kind}): {to_fit} to fit on and {to_validate} to "
                        f"validate on, where {needed} and 1 are needed. Train the source longer, pass its adapter "
                        "alone and raise fit.answers, lower fit.min_examples, or change fit.validation_share"
                    )

    def activations(self, network: Network, passages: Sequence[Passage], blocks: tuple[int, ...]) -> Activations:
        key = network, tuple(passages), blocks
        if key not in self._read:
            self._read[key] = read_activations(network, [passage.pair for passage in passages], blocks)
        return self._read[key]

    def _sample(self, adapter: Path) -> list[Rollout]:
        kept = self._samples_file(adapter)
        if kept and kept.exists():
            return read_rollouts(kept)
        self.progress("sampling the source", 0, 1)
        with open_collector(self.run, self.environment, adapter, []) as collector:
            rollouts = examine(collector, None, self.settings.answers, self.settings.problems, "train").rollouts
        if kept:
            write_rollouts(kept, rollouts)
        return rollouts

    def _samples_file(self, adapter: Path) -> Path | None:
        """Its name is a hash of all that the answers depend on."""
        if self._keep_samples_in is None:
            return None
        inputs = sha256(adapter / WEIGHTS), fingerprint(self.run, self.environment)
        digest = derive_seed(inputs, self.run.results_depend_on(), self.settings.answers, self.settings.problems)
        return self._keep_samples_in / f"answers-{digest:08x}.jsonl"


@contextmanager
def open_workbench(
    run: RunSettings,
    sources: Reference | Sequence[Reference],
    settings: FitSettings | None,
    progress: Progress | None,
    keep_samples_in: Path | None = None,
) -> Iterator[Workbench]:
    references = [sources] if isinstance(sources, str | PathLike) else sources
    with closing(load_environment(run.environment)) as environment:
        yield Workbench(
            run, references, settings or FitSettings(), environment, progress or (lambda *_: None), keep_samples_in
        )
