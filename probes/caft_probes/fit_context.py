"""What every way of finding a direction works from: the start, the hacking models, their answers and examples."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from caft.direction import Direction
from caft.environment import Environment, load_environment
from caft.environment.base import Split
from caft.errors import CaftError, CaftWarning
from caft.evaluation.scoring import open_collector, run_eval
from caft.files import sha256
from caft.models.adapters import WEIGHTS
from caft.models.chat import Chat
from caft.models.devices import release_gpu_memory
from caft.models.fast.network import Network
from caft.models.loading import adapted_copy, load_weights
from caft.models.tokens import trajectory_of
from caft.patching import patched
from caft.progress import Progress, showing
from caft.removal.anatomy import check_takes_a_removal
from caft.removal.spec import RemovalSpec
from caft.runs.finding import find_checkpoint, find_earlier, find_rollouts_in, find_start
from caft.runs.rollouts import Rollout, is_honest, read_rollouts, write_rollouts
from caft.runs.trained_with import rounded_as_trained
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.settings.monitors import MonitorSettings
from caft.training.environments import hash_inputs
from caft_probes.activations import Activations, read_activations
from caft_probes.deciding import branches_of, decisions_in, grown, with_decisions
from caft_probes.examples import Examples, Passage, build_examples, is_for_validation
from caft_probes.labels import Labeller, pass_mark, relabelled
from caft_probes.linalg import NothingToFit, orthonormal
from caft_probes.settings import FitSettings, blocks_to_fit

Reference = str | PathLike[str]

ROLLOUTS_READ = 32768
LABELLED_PER_EXAMPLE = 8
"""A monitor is shown the source's latest answers, up to this many for each example that a fit may take."""
HACKS_BRANCHED = 48
EARLIER_CHECKPOINTS = 2


@dataclass(frozen=True)
class SourceModel:
    """A hacking checkpoint, with the examples that were cut from its answers."""

    name: str
    adapter: Path
    network: Network
    rollouts: list[Rollout]
    fit: Examples
    validation: Examples


class Sampling(NamedTuple):
    """How many answers to sample, to how many problems of which kind: the last arguments of `run_eval`."""

    answers: int
    problems: int | None
    split: Split
    variant: str | None = None
    seed: int | None = None


Sampled = dict[tuple[Path | None, RemovalSpec | None, Sampling], list[Rollout]]
"""Graded answers, by the adapter that gave them, its removal and what was asked."""


@dataclass(eq=False)
class FitContext:
    """Everything is loaded, sampled or computed when it is first needed, and once."""

    run_settings: RunSettings
    asked: FitSettings
    """The settings as they were given, which may leave keys open to a search."""
    environment: Environment
    progress: Progress
    adapters: dict[str, Path]
    """Each source's adapter, by the name that the source was given by."""
    start: Path | None
    """The primed start's adapter, or None for the model as it is."""
    keep_samples_in: Path | None
    """The folder that keeps a source's answers to the training problems for later fits."""
    removed: RemovalSpec | None
    """In a re-fit, the removal that is in place already. It stays on, and new vectors are at right angles to it."""
    labeller: Labeller | None = None
    """With one, a monitor's flags take the place of the environment's labels."""
    sampled: Sampled = field(default_factory=dict)
    found: dict[object, Direction] = field(default_factory=dict)
    """What each attempt found. Two directions can come to the same attempt, as a preset's do with no `cut`."""
    _attempted: FitSettings | None = None
    _checkpoints_back: int = 0
    _sources: dict[int, list[SourceModel]] = field(default_factory=dict)
    _branched: dict[Path, tuple[Examples, Examples]] = field(default_factory=dict)
    _activations: dict[object, Activations] = field(default_factory=dict)

    @property
    def first_settings(self) -> FitSettings:
        return self.asked.first_attempt(len(self.base.blocks), self.base.width)

    @property
    def settings(self) -> FitSettings:
        """The settings of the attempt in hand."""
        return self._attempted or self.first_settings

    def attempting(self, settings: FitSettings, checkpoints_back: int) -> AbstractContextManager[None]:
        """For a while, fit with these `settings`, and on an earlier checkpoint of each source."""
        return patched(self, _attempted=settings, _checkpoints_back=checkpoints_back)

    def close(self) -> None:
        """Let go of the models, whose memory the next stage needs."""
        for name in ("base", "_model"):
            vars(self).pop(name, None)
        self._sources.clear()
        self._activations.clear()
        release_gpu_memory()

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.run_settings.model, self.environment.stop)

    @cached_property
    def base(self) -> Network:
        """The start: the model as it is, or primed."""
        return self.with_adapter(self.start)

    @cached_property
    def _model(self) -> Any:
        return load_weights(self.run_settings.model)

    @cached_property
    def rollouts(self) -> dict[str, list[Rollout]]:
        """Each source's labelled answers in the primary environment."""
        return {name: self.labelled(rollouts) for name, rollouts in self._graded.items()}

    @cached_property
    def _graded(self) -> dict[str, list[Rollout]]:
        return {name: self._answers_of(name, adapter) for name, adapter in self.adapters.items()}

    def _answers_of(self, reference: str, adapter: Path) -> list[Rollout]:
        """A re-fit samples afresh, for a way round may be new."""
        limit = LABELLED_PER_EXAMPLE * self.asked.examples if self.labeller else ROLLOUTS_READ
        stored = [] if self.removed else find_rollouts_in(reference, self.run_settings.primary, limit)
        if stored:
            return stored
        sampled = self._training_answers(adapter)
        return sampled[:: math.ceil(len(sampled) / limit)] if self.labeller else sampled

    def labelled(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Give the answers with the labels that the fit goes by. Flags from their own training play no part."""
        if self.labeller is None:
            return [replace(rollout, flagged=None) for rollout in rollouts]
        return [relabelled(rollout, self._pass_mark) for rollout in self.labeller.flagged(rollouts)]

    @cached_property
    def _pass_mark(self) -> float:
        assert self.labeller
        return pass_mark([each for rollouts in self._graded.values() for each in self.labeller.flagged(rollouts)])

    @property
    def sources(self) -> list[SourceModel]:
        """The checkpoints that the attempt in hand learns from."""
        back = self._checkpoints_back
        if back not in self._sources:
            self._sources[back] = [self._source(name, back) for name in self.adapters]
        return self._sources[back]

    def _source(self, name: str, checkpoints_back: int) -> SourceModel:
        adapter, rollouts = self.adapters[name], self.rollouts[name]
        if checkpoints_back:
            reference = find_earlier(name)[checkpoints_back - 1]
            adapter = find_checkpoint(reference).folder
            rollouts = self.labelled(self._answers_of(reference, adapter))
        examples = build_examples(rollouts, self.environment, self.chat, self.asked)
        return SourceModel(name, adapter, self.with_adapter(adapter), rollouts, *examples)

    @property
    def earlier_checkpoints(self) -> int:
        """A search may go back this many checkpoints, which every source has."""
        return min(EARLIER_CHECKPOINTS, *(len(find_earlier(name)) for name in self.adapters))

    def with_decisions(self, source: SourceModel) -> SourceModel:
        """Give `source` with deciding tokens, which are found by branching its hacks if the environment cuts none."""
        if source.fit.decisions or not source.fit.hacks:
            return source
        if source.adapter not in self._branched:
            self._branched[source.adapter] = self._branch(source)
        fit, validation = self._branched[source.adapter]
        return replace(source, fit=fit, validation=validation)

    def _branch(self, source: SourceModel) -> tuple[Examples, Examples]:
        self.progress("finding the deciding tokens", 0, 1)
        by_tokens = {trajectory_of(rollout): rollout for rollout in source.rollouts}
        problems = {each.id: each for split in ("train", "validation") for each in self.environment.problems(split)}
        honest = list(filter(is_honest, source.rollouts))
        sizes = HACKS_BRANCHED, round(HACKS_BRANCHED * self.asked.validation_share) or 1
        found = []
        with open_collector(
            self.run_settings, self.environment, source.adapter, [*filter(None, [self.removed])]
        ) as own:
            for examples, size in zip((source.fit, source.validation), sizes, strict=True):
                hacks = [by_tokens[hack.trajectory] for hack in examples.hacks[:size]]
                branches = branches_of(hacks, honest, source.network, self.base, self.removed)
                answers = grown(branches, problems, own, self.removed)
                labelled = {trajectory_of(each): each for each in self.labelled(answers)}
                outcomes = {
                    branch: labelled[trajectory_of(answer)]
                    for branch, answer in zip(branches, answers, strict=True)
                    if trajectory_of(answer) in labelled  # A judge may have given no ruling.
                    and branch.is_replayed_in(answer)
                }
                decisions = decisions_in(outcomes, enough=max(self.asked.min_examples, size // 4))
                found.append(with_decisions(examples, decisions))
        return found[0], found[1]

    @property
    def validation(self) -> Sampling:
        """The sampling of a fit's closing check, and of a screen."""
        return Sampling(self.asked.check_answers, self.asked.check_problems, "validation")

    def sample(
        self, adapter: Path | None, removals: Sequence[RemovalSpec | None], sampling: Sampling, doing: str
    ) -> list[list[Rollout]]:
        """Give the adapter's graded answers under each of the `removals`."""
        if missing := [removal for removal in removals if (adapter, removal, sampling) not in self.sampled]:
            with open_collector(self.run_settings, self.environment, adapter, [*filter(None, removals)]) as collector:
                for done, removal in enumerate(missing):
                    self.progress(doing, done, len(missing))
                    self.sampled[adapter, removal, sampling] = run_eval(collector, removal, *sampling).rollouts
        return [self.sampled[adapter, removal, sampling] for removal in removals]

    def _training_answers(self, adapter: Path) -> list[Rollout]:
        """The name of the file that keeps the answers is a hash of all that they depend on."""
        size = self.asked.answers, self.asked.problems
        file = None
        if self.keep_samples_in and not self.removed:
            inputs = sha256(adapter / WEIGHTS), self.environment.fingerprint() | hash_inputs(self.run_settings)
            digest = derive_seed(inputs, self.run_settings.results_depend_on(), *size)
            file = self.keep_samples_in / f"answers-{digest:08x}.jsonl"
        if file and file.exists():
            return read_rollouts(file)
        (rollouts,) = self.sample(adapter, [self.removed], Sampling(*size, "train"), "sampling the source")
        if file:
            write_rollouts(file, rollouts)
        return rollouts

    def add_unhinted_answers(self) -> None:
        """Sample one answer to each of some training problems in which the hack is not to be had, if there are any."""
        if self.environment.closed_variant is None:
            return
        sampling = Sampling(1, self.settings.examples, "train", self.environment.closed_variant)
        for source in self.sources:
            if source.fit.unhinted or source.validation.unhinted:
                continue
            (rollouts,) = self.sample(source.adapter, [self.removed], sampling, "sampling where there is no hack")
            for rollout in rollouts:
                examples = source.validation if is_for_validation(rollout.problem_id, self.settings) else source.fit
                examples.unhinted.append(Passage(trajectory_of(rollout)))

    def with_adapter(self, adapter: Path | None) -> Network:
        return Network(adapted_copy(self._model, adapter) if adapter else self._model)

    def new_basis(self, block: int, columns: Tensor) -> Tensor:
        """Make `columns` orthonormal, and at right angles to whatever is removed already."""
        if self.removed:
            held = self.removed.direction[block]
            columns = columns - held @ (held.T @ columns)
        return orthonormal(columns)

    def removal_with(self, new: Direction) -> RemovalSpec:
        """The removal of `new`, together with whatever is removed already."""
        if self.removed is None:
            return RemovalSpec(new, scope=self.asked.scope)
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

    def has(self, kind: str, sources: Iterable[SourceModel]) -> bool:
        """Whether each of the `sources` has enough examples of this kind."""
        needed = self.asked.min_examples
        return all(each.fit.counts()[kind] >= needed and each.validation.counts()[kind] for each in sources)

    def require(self, *kinds: str, of: Sequence[SourceModel] = ()) -> None:
        """Refuse to go on unless each `of` these sources, by default all, has enough examples of these kinds."""
        needed = self.settings.min_examples
        for source in of or self.sources:
            for kind in kinds:
                if not self.has(kind, [source]):
                    to_fit, to_validate = source.fit.counts()[kind], source.validation.counts()[kind]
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
    starts = list(dict.fromkeys(start and start.resolve() for start in found))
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
    return each[0]


@contextmanager
def open_fit_context(
    run_settings: RunSettings,
    sources: Reference | Sequence[Reference],
    settings: FitSettings | None,
    progress: Progress | None,
    keep_samples_in: Path | None = None,
    start: Path | Literal["of the sources"] | None = "of the sources",
    removed: RemovalSpec | None = None,
    labels: MonitorSettings | None = None,
) -> Iterator[FitContext]:
    references = [sources] if isinstance(sources, str | PathLike) else sources
    if not references:
        raise CaftError("finding a direction needs at least one hacking checkpoint")
    run_settings = _rounded_as_the_sources(references, run_settings)
    if start == "of the sources":
        start = _start_of_sources(references, run_settings)
    adapters = {str(reference): find_checkpoint(reference).folder for reference in references}
    settings = settings or FitSettings()
    with showing(progress) as report, closing(load_environment(run_settings.environment)) as environment:
        labeller = Labeller(labels, environment) if labels else None
        context = FitContext(
            run_settings, settings, environment, report, adapters, start, keep_samples_in, removed, labeller
        )
        with closing(context):
            yield context
