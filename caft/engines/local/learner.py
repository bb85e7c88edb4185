"""The local engine's update: from a batch of answers and their advantages to new adapter weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from caft.models.fast.network import Network, Packed
from caft.models.lora import as_at_the_start
from caft.models.tokens import Trajectory
from caft.removal.applying import hook_for, keep_removed
from caft.removal.hook import Hook
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RemedySettings, TrainingSettings
from caft.training.engine import Episode, Learner, Pass, Reading, Update
from caft.training.losses import clipped_loss
from caft.training.optimiser import AdapterOptimiser, LearnerState, RoutingOptimiser
from caft.training.projections import at_position, projecting


@dataclass
class _MicroBatch:
    """`old` and `reference` hold a log-prob for each answer token."""

    episodes: list[Episode]
    needs_logprobs: bool
    """Answers whose only loss is a stream term need not run past the direction's last block."""
    old: Tensor | None = None
    reference: Tensor | None = None


class LocalLearner(Learner):
    """A step's first update needs no pass for the old log-probs, which are the update pass's own."""

    def __init__(
        self,
        network: Network,
        training: TrainingSettings,
        temperature: float,
        removal: RemovalSpec | None,
        remedies: RemedySettings | None = None,
    ) -> None:
        remedies = remedies or RemedySettings()
        super().__init__(training, removal, remedies)
        self.network = network
        self._temperature = temperature
        optimiser = RoutingOptimiser if remedies.route_flagged else AdapterOptimiser
        self._optimiser = optimiser(network.model, training.betas, training.weight_decay, training.max_grad_norm)
        self.weights = self._optimiser.weights
        self._drifts: list[Tensor] = []
        if training.gradient_checkpointing:
            network.enable_checkpointing()

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        shares = self._split_into_updates(episodes)
        with hook_for(self.network.model, self._removal) as hook, self.network.fused():
            prepared = [self._prepare(share, hook, stale=index > 0) for index, share in enumerate(shares)]
            with self._terms.observing(self.network.model, self._removal):
                if self._terms.lacks_scales:
                    self._measure_scales(episodes, chain(*prepared), hook)
                steps = [self._update(*each, hook, learning_rate) for each in zip(shares, prepared, strict=True)]
        drifts, self._drifts = self._drifts, []
        metrics = {name: fmean(step[name] for step in steps) for name in steps[0]}
        return self._update_of(metrics, torch.cat(drifts).mean().item() if drifts else None)

    @torch.no_grad()
    def forward(
        self, name: str, trajectories: Sequence[Trajectory], removal: RemovalSpec | None, reading: Reading | None = None
    ) -> Pass:
        network, (onto, at) = self.network, reading or (None, "mean")
        blocks = [*(onto.blocks if onto else ()), *(removal.direction.blocks if removal else ())]
        logprobs = [torch.empty(0)] * len(trajectories)
        projections = torch.empty(len(trajectories) if onto else 0, dtype=torch.float64)
        receipt = Receipt()
        with hook_for(network.model, removal) as hook, network.fused(), projecting(network.model, onto) as take:
            for indices, packed in network.passes(trajectories, hook.scope, self.training.micro_batch_tokens):
                if name == "projection":
                    network.run_through(max(blocks), packed, hook)
                else:
                    found = network.logprobs(packed, hook, self._temperature).cpu()
                    lengths = [len(each.answer) for each in packed.trajectories]
                    for index, own in zip(indices, found.split(lengths), strict=True):
                        logprobs[index] = own
                receipt += packed.check_receipt(name, hook)
                if onto:
                    along = take()
                    for index, positions in zip(indices, packed.predictors, strict=True):
                        projections[index] = at_position(along[positions], at)
        return Pass(torch.cat(logprobs), projections, receipt)

    def state(self) -> LearnerState:
        return replace(self._optimiser.state(), scales=dict(self._terms.scales))

    def load_state(self, state: LearnerState) -> None:
        self._optimiser.load_state(state)
        self._terms.scales = dict(state.scales)

    @torch.no_grad()
    def _prepare(self, episodes: Sequence[Episode], hook: Hook, *, stale: bool) -> list[_MicroBatch]:
        """Cut one update's episodes into micro-batches, routed ones first, with the log-probs that need no gradient."""

        def cut(own: list[Episode], needs_logprobs: bool) -> list[_MicroBatch]:
            trajectories = [episode.trajectory for episode in own]
            groups = self.network.micro_batches(trajectories, hook.scope, self.training.micro_batch_tokens)
            return [_MicroBatch([own[index] for index in indices], needs_logprobs) for indices in groups]

        # With no token term, the log-probs of an answer with no advantage have no gradient.
        active = [episode for episode in episodes if self._terms.of_tokens or episode.advantage * episode.weight]
        idle = [episode for episode in episodes if not (self._terms.of_tokens or episode.advantage * episode.weight)]
        micro_batches = cut([episode for episode in active if episode.routed], True)
        micro_batches += cut([episode for episode in active if not episode.routed], True)
        for micro_batch in micro_batches if stale else ():
            micro_batch.old = self._logprobs("old", self._pack(micro_batch, hook), hook)
        if self._terms.needs_reference:
            with as_at_the_start(self.network.model):
                for micro_batch in micro_batches:
                    micro_batch.reference = self._logprobs("reference", self._pack(micro_batch, hook), hook)
        return micro_batches + cut(idle, False) if self._terms.of_streams else micro_batches

    @torch.no_grad()
    def _measure_scales(self, episodes: Sequence[Episode], micro_batches: Iterable[_MicroBatch], hook: Hook) -> None:
        """The scales must be known before the first backward pass, so the first batch alone takes a pass of its own."""
        sums = []
        for micro_batch in micro_batches:
            packed = self._pack(micro_batch, hook)
            self._run_to_last_block("fade scale", packed, hook)
            sums.append(self._terms.take_sums(packed.mask.to(self.network.device)))
        self._terms.measure_scales(sums, self._count_edited(episodes))

    def _update(
        self, episodes: Sequence[Episode], micro_batches: list[_MicroBatch], hook: Hook, learning_rate: float
    ) -> dict[str, float]:
        """Take one optimiser step on the mean loss over the tokens of `episodes`, however they are micro-batched."""
        written = sum(len(episode.trajectory.answer) for episode in episodes)
        add_gradient = partial(self._add_gradient, hook, written, self._count_edited(episodes))
        self._optimiser.zero_grad()
        losses = []
        if isinstance(self._optimiser, RoutingOptimiser):
            losses += [add_gradient(each) for each in micro_batches if each.episodes[0].routed]
            self._optimiser.set_aside_flagged()
        losses += [add_gradient(each) for each in micro_batches if not each.episodes[0].routed]
        loss = sum(losses, 0.0)
        norm = self._optimiser.step(loss, learning_rate)
        keep_removed(self.network.model, self._removal)
        return {"loss": loss, **self._terms.take_totals(), "grad_norm": norm}

    def _add_gradient(self, hook: Hook, written: int, edited: int, micro_batch: _MicroBatch) -> float:
        """Add to the gradient a micro-batch's share of an update with so many tokens, and give that share's loss."""
        terms, device, episodes = self._terms, self.network.device, micro_batch.episodes
        packed = self._pack(micro_batch, hook)
        if micro_batch.needs_logprobs:
            logprobs = self._logprobs("update", packed, hook)
            old = logprobs.detach() if micro_batch.old is None else micro_batch.old
            by_token = [(each.advantage, each.weight) for each in episodes for _ in each.trajectory.answer]
            advantages, weights = torch.tensor(by_token, device=device).T
            loss = (clipped_loss(logprobs, old, advantages, self.training) * weights).sum() / written
            loss = terms.add_token_terms(loss, logprobs, micro_batch.reference, weights, written)
            sampled = torch.tensor([logprob for each in episodes for logprob in each.sampler_logprobs], device=device)
            self._drifts.append((old - sampled).abs())
        else:
            self._run_to_last_block("update", packed, hook)
            loss = torch.zeros((), device=device)
        loss = terms.add(loss, terms.stream_shares(terms.take_sums(packed.mask.to(device)), edited))
        loss.backward()
        return loss.item()

    def _pack(self, micro_batch: _MicroBatch, hook: Hook) -> Packed:
        return self.network.pack([episode.trajectory for episode in micro_batch.episodes], hook.scope)

    def _logprobs(self, name: str, packed: Packed, hook: Hook) -> Tensor:
        logprobs = self.network.logprobs(packed, hook, self._temperature)
        self._receipts[name] += packed.check_receipt(name, hook)
        return logprobs

    def _run_to_last_block(self, name: str, packed: Packed, hook: Hook) -> None:
        assert self._removal
        self.network.run_through(self._removal.direction.blocks[-1], packed, hook)
        self._receipts[name] += packed.check_receipt(name, hook)
