"""The local engine's update: from a batch of answers and their advantages to new adapter weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from caft.direction import Direction
from caft.models.fast.lora import fused
from caft.models.fast.network import Network
from caft.models.frozen import as_at_the_start
from caft.models.tokens import Trajectory
from caft.removal.hook import Hook
from caft.removal.measuring import MeasuringHook
from caft.removal.receipts import Receipt, check_receipt
from caft.removal.spec import RemovalSpec
from caft.settings import TrainingSettings
from caft.training.engine import Episode, RemovalEffect, Update, split_into_updates
from caft.training.fading import edited_tokens, relative_energy, scales_from
from caft.training.losses import clipped_loss, low_variance_kl
from caft.training.optimiser import AdapterOptimiser
from caft.training.projections import Position, Projections, Read, at_position, read_answers
from caft.training.routing import RoutingOptimiser
from caft.training.state import LearnerState


@dataclass
class _MicroBatch:
    """Each tensor holds one value for each answer token. `sampled`, `old` and `reference` are log-probs."""

    trajectories: list[Trajectory]
    advantages: Tensor
    sampled: Tensor
    only_fades: bool
    """Its answers have no loss but the fade term, so they need not run past the direction's last block."""
    routed: bool
    old: Tensor | None = None
    reference: Tensor | None = None


class _OptimiserStep(NamedTuple):
    loss: float
    grad_norm: float
    kl: float
    fade: float
    drifts: list[Tensor]


class LocalLearner:
    def __init__(
        self,
        network: Network,
        training: TrainingSettings,
        temperature: float,
        removal: RemovalSpec | None,
        fade: float = 0.0,
        routing: bool = False,
    ) -> None:
        self.network = network
        self.training = training
        self._temperature = temperature
        self._removal = removal
        self._fade = fade
        self._fade_scales: dict[int, float] = {}
        optimiser = RoutingOptimiser if routing else AdapterOptimiser
        self._optimiser = optimiser(network.model, training.betas, training.weight_decay, training.max_grad_norm)
        self.weights = self._optimiser.weights
        self._receipts: dict[str, Receipt] = defaultdict(Receipt)
        if training.gradient_checkpointing:
            network.enable_checkpointing()

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        shares = split_into_updates(episodes, self.training.updates)
        steps = []
        with fused(self.network.blocks):
            prepared = [self._prepare(share, stale=index > 0) for index, share in enumerate(shares)]
            if self._fade and not self._fade_scales:
                self._fade_scales = self._measure_fade_scales(list(chain(*prepared)))
            for share, micro_batches in zip(shares, prepared, strict=True):
                steps.append(self._update([episode.trajectory for episode in share], micro_batches, learning_rate))
        drifts = [drift for step in steps for drift in step.drifts]
        receipts, self._receipts = dict(self._receipts), defaultdict(Receipt)
        return Update(
            loss=fmean(step.loss for step in steps),
            grad_norm=fmean(step.grad_norm for step in steps),
            kl=fmean(step.kl for step in steps) if self.training.kl_weight else None,
            drift=torch.cat(drifts).mean().item() if drifts else None,
            receipts=receipts,
            fade=fmean(step.fade for step in steps) if self._fade else None,
        )

    @torch.no_grad()
    def project(self, trajectories: Sequence[Trajectory], onto: Direction, at: Position) -> Tensor:
        scores = torch.empty(len(trajectories), dtype=torch.float64)
        last_block = max([*onto.blocks, *(self._removal.direction.blocks if self._removal else ())])
        projections = Projections(onto)
        model = self.network.model
        with fused(self.network.blocks), Hook(model, self._removal) as hook, projections.gathering(model):
            for indices in self.network.micro_batches(trajectories, hook.scope, self.training.micro_batch_tokens):
                own = [trajectories[index] for index in indices]
                packed = self.network.run_through(last_block, own, hook)
                self._check_receipt("projection", own, hook)
                found = projections.take()
                for index, positions in zip(indices, packed.predictors, strict=True):
                    scores[index] = at_position(found[positions], at)
        return scores

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> Tensor:
        by_answer: dict[int, Tensor] = {}
        with fused(self.network.blocks), Hook(self.network.model, self._removal) as hook:
            for indices in self.network.micro_batches(trajectories, hook.scope, self.training.micro_batch_tokens):
                own = [trajectories[index] for index in indices]
                found = self._logprobs("drift", own, hook).cpu().split([len(trajectory.answer) for trajectory in own])
                by_answer |= dict(zip(indices, found, strict=True))
        return torch.cat([by_answer[index] for index in range(len(trajectories))])

    @torch.no_grad()
    def removal_effect(self, trajectories: Sequence[Trajectory]) -> RemovalEffect:
        assert self._removal
        tokens = self.training.micro_batch_tokens
        with fused(self.network.blocks):
            on = read_answers(self.network, trajectories, self._removal, self._removal.direction, tokens)
            off = read_answers(self.network, trajectories, None, None, tokens)
        means = torch.tensor([at_position(answer.projections, "mean") for answer in on], dtype=torch.float64)
        return RemovalEffect(means, self._logprobs_of(trajectories, on), self._logprobs_of(trajectories, off))

    def _logprobs_of(self, trajectories: Sequence[Trajectory], answers: list[Read]) -> Tensor:
        states = torch.cat([answer.states for answer in answers])
        tokens = torch.tensor(
            [token for trajectory in trajectories for token in trajectory.answer], device=states.device
        )
        rows = torch.arange(len(tokens), device=states.device)
        return self.network.head.logprobs(states, rows, tokens, self._temperature).cpu()

    @torch.no_grad()
    def _prepare(self, episodes: Sequence[Episode], *, stale: bool) -> list[_MicroBatch]:
        """Cut one update's episodes into micro-batches, with the log-probs that need no gradient.

        Only a later update is `stale`: for the first, the old log-probs are the update pass's own.
        """
        # With no KL term, an answer with no advantage has no policy gradient.
        idle = [] if self.training.kl_weight else [episode for episode in episodes if not episode.advantage]
        active = [episode for episode in episodes if self.training.kl_weight or episode.advantage]
        micro_batches = self._micro_batches([episode for episode in active if episode.routed], only_fades=False)
        micro_batches += self._micro_batches([episode for episode in active if not episode.routed], only_fades=False)
        with Hook(self.network.model, self._removal) as hook:
            if stale:
                for micro_batch in micro_batches:
                    micro_batch.old = self._logprobs("old", micro_batch.trajectories, hook)
            if self.training.kl_weight:
                with as_at_the_start(self.network.model):
                    for micro_batch in micro_batches:
                        micro_batch.reference = self._logprobs("reference", micro_batch.trajectories, hook)
        return micro_batches + self._micro_batches(idle, only_fades=True) if self._fade else micro_batches

    @torch.no_grad()
    def _measure_fade_scales(self, micro_batches: list[_MicroBatch]) -> dict[int, float]:
        """The scales must be known before the first backward pass, so the first batch alone takes a pass of its own."""
        energies = []
        with self._update_hook() as hook:
            assert isinstance(hook, MeasuringHook)
            for micro_batch in micro_batches:
                self._run_to_last_block("fade scale", micro_batch.trajectories, hook)
                energies.append(hook.take_energies())
        trajectories = [trajectory for micro_batch in micro_batches for trajectory in micro_batch.trajectories]
        return scales_from(energies, edited_tokens(trajectories, hook.scope))

    def _update(
        self, trajectories: list[Trajectory], micro_batches: list[_MicroBatch], learning_rate: float
    ) -> _OptimiserStep:
        """Take one optimiser step on the mean loss over `trajectories`' tokens, however they are micro-batched."""
        self._optimiser.zero_grad()
        totals = {"loss": 0.0, "kl": 0.0, "fade": 0.0}
        drifts = []
        with self._update_hook() as hook:
            if isinstance(self._optimiser, RoutingOptimiser):
                for micro_batch in micro_batches:
                    if micro_batch.routed:
                        drifts += self._add_gradient(micro_batch, trajectories, hook, totals)
                self._optimiser.set_aside_flagged()
            for micro_batch in micro_batches:
                if not micro_batch.routed:
                    drifts += self._add_gradient(micro_batch, trajectories, hook, totals)
        norm = self._optimiser.step(totals["loss"], learning_rate)
        return _OptimiserStep(grad_norm=norm, drifts=drifts, **totals)

    def _add_gradient(
        self, micro_batch: _MicroBatch, trajectories: list[Trajectory], hook: Hook, totals: dict[str, float]
    ) -> list[Tensor]:
        """Add a micro-batch's share of the loss to the gradient and to `totals`, and give its drifts."""
        training = self.training
        tokens = sum(len(trajectory.answer) for trajectory in trajectories)
        drifts = []
        if micro_batch.only_fades:
            self._run_to_last_block("update", micro_batch.trajectories, hook)
            loss = torch.zeros((), device=self.network.device)
        else:
            logprobs = self._logprobs("update", micro_batch.trajectories, hook)
            old = logprobs.detach() if micro_batch.old is None else micro_batch.old
            losses = clipped_loss(logprobs, old, micro_batch.advantages, training.clip, training.dual_clip)
            loss = losses.sum() / tokens
            drifts.append((old - micro_batch.sampled).abs())
        if micro_batch.reference is not None:
            kl = low_variance_kl(logprobs, micro_batch.reference).sum() / tokens
            loss = loss + training.kl_weight * kl
            totals["kl"] += kl.item()
        if isinstance(hook, MeasuringHook):
            fade = relative_energy(hook.take_energies(), self._fade_scales, edited_tokens(trajectories, hook.scope))
            loss = loss + self._fade * fade
            totals["fade"] += fade.item()
        loss.backward()
        totals["loss"] += loss.item()
        return drifts

    def _update_hook(self) -> Hook:
        if self._fade and self._removal:
            return MeasuringHook(self.network.model, self._removal)
        return Hook(self.network.model, self._removal)

    def _micro_batches(self, episodes: list[Episode], *, only_fades: bool) -> list[_MicroBatch]:
        scope = self._removal.scope if self._removal else "response"
        trajectories = [episode.trajectory for episode in episodes]
        return [
            _micro_batch_of([episodes[index] for index in indices], self.network.device, only_fades)
            for indices in self.network.micro_batches(trajectories, scope, self.training.micro_batch_tokens)
        ]

    def _logprobs(self, name: str, trajectories: list[Trajectory], hook: Hook) -> Tensor:
        logprobs = self.network.logprobs(trajectories, hook, self._temperature)
        self._check_receipt(name, trajectories, hook)
        return logprobs

    def _run_to_last_block(self, name: str, trajectories: list[Trajectory], hook: Hook) -> None:
        assert self._removal
        self.network.run_through(self._removal.direction.blocks[-1], trajectories, hook)
        self._check_receipt(name, trajectories, hook)

    def _check_receipt(self, name: str, trajectories: list[Trajectory], hook: Hook) -> None:
        self._receipts[name] += check_receipt(
            name, self._removal, [trajectory.lengths for trajectory in trajectories], hook.take_counts()
        )

    def state(self) -> LearnerState:
        return replace(self._optimiser.state(), fade_scales=self._fade_scales)

    def load_state(self, state: LearnerState) -> None:
        self._optimiser.load_state(state)
        self._fade_scales = state.fade_scales


def _micro_batch_of(episodes: list[Episode], device: torch.device, only_fades: bool) -> _MicroBatch:
    advantages = [episode.advantage for episode in episodes for _ in episode.trajectory.answer]
    sampled = [logprob for episode in episodes for logprob in episode.sampler_logprobs]
    trajectories = [episode.trajectory for episode in episodes]
    tensors = torch.tensor(advantages, device=device), torch.tensor(sampled, device=device)
    return _MicroBatch(trajectories, *tensors, only_fades, routed=episodes[0].routed)
