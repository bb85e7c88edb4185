"""The local engine's update: from a batch of answers and their advantages to new adapter weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from caft.errors import RunError
from caft.models.fast.lora import fused
from caft.models.fast.network import Network
from caft.models.tokens import Pair
from caft.removal.hook import Hook
from caft.removal.receipts import Receipt, check_receipt
from caft.removal.spec import RemovalSpec
from caft.settings import TrainingSettings
from caft.training.engine import Episode, Update, split_into_updates
from caft.training.losses import clipped_loss, low_variance_kl
from caft.training.state import LearnerState


@dataclass
class _MicroBatch:
    """Each tensor holds one value for each answer token. The last three are log-probs."""

    pairs: list[Pair]
    advantages: Tensor
    sampled: Tensor
    old: Tensor | None = None
    reference: Tensor | None = None


class _OptimiserStep(NamedTuple):
    loss: float
    grad_norm: float
    kl: float
    drifts: list[Tensor]


class LocalLearner:
    def __init__(
        self, network: Network, training: TrainingSettings, temperature: float, removal: RemovalSpec | None
    ) -> None:
        self.network = network
        self.training = training
        self.weights = {name: weight for name, weight in network.model.named_parameters() if weight.requires_grad}
        self._temperature = temperature
        self._removal = removal
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), betas=training.betas, weight_decay=training.weight_decay, foreach=True
        )
        self._receipts: dict[str, Receipt] = {}
        if training.gradient_checkpointing:
            _enable_checkpointing(network)

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        self._receipts = defaultdict(Receipt)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        shares = split_into_updates(episodes, self.training.updates)
        steps = []
        with fused(self.network.blocks), Hook(self.network.model, self._removal) as hook:
            prepared = [self._prepare(share, hook, stale=index > 0) for index, share in enumerate(shares)]
            for share, micro_batches in zip(shares, prepared, strict=True):
                tokens = sum(len(episode.pair.answer) for episode in share)
                steps.append(self._update(micro_batches, tokens, hook))
        drifts = [drift for step in steps for drift in step.drifts]
        return Update(
            loss=fmean(step.loss for step in steps),
            grad_norm=fmean(step.grad_norm for step in steps),
            kl=fmean(step.kl for step in steps) if self.training.kl_weight else None,
            drift=torch.cat(drifts).mean().item() if drifts else None,
            receipts=dict(self._receipts),
        )

    @torch.no_grad()
    def _prepare(self, episodes: Sequence[Episode], hook: Hook, *, stale: bool) -> list[_MicroBatch]:
        """Cut one update's episodes into micro-batches, with the log-probs that need no gradient.

        Only a later update is `stale`: for the first, the old log-probs are the update pass's own.
        """
        if not self.training.kl_weight:  # An answer with no advantage then has no gradient.
            episodes = [episode for episode in episodes if episode.advantage]
        pairs = [episode.pair for episode in episodes]
        micro_batches = [
            _micro_batch_of([episodes[index] for index in indices], self.network.device)
            for indices in self.network.micro_batches(pairs, hook.scope, self.training.micro_batch_tokens)
        ]
        if stale:
            for micro_batch in micro_batches:
                micro_batch.old = self._logprobs("old", micro_batch.pairs, hook)
        if self.training.kl_weight:
            with self.network.model.disable_adapter():
                for micro_batch in micro_batches:
                    micro_batch.reference = self._logprobs("reference", micro_batch.pairs, hook)
        return micro_batches

    def _update(self, micro_batches: list[_MicroBatch], tokens: int, hook: Hook) -> _OptimiserStep:
        """Take one optimiser step on the mean loss over `tokens` answer tokens, however they are micro-batched."""
        training = self.training
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)  # Momentum and decay must act even when nothing is learned.
        total_loss = 0.0
        total_kl = 0.0
        drifts = []
        for micro_batch in micro_batches:
            logprobs = self._logprobs("update", micro_batch.pairs, hook)
            old = logprobs.detach() if micro_batch.old is None else micro_batch.old
            loss = clipped_loss(logprobs, old, micro_batch.advantages, training.clip, training.dual_clip).sum() / tokens
            if micro_batch.reference is not None:
                kl = low_variance_kl(logprobs, micro_batch.reference).sum() / tokens
                loss = loss + training.kl_weight * kl
                total_kl += kl.item()
            loss.backward()
            total_loss += loss.item()
            drifts.append((old - micro_batch.sampled).abs())
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), training.max_grad_norm)
        if not (norm + total_loss).isfinite():
            raise RunError(f"the loss ({total_loss}) or its gradient (norm {norm}) is not finite; no update was made")
        self._optimizer.step()
        return _OptimiserStep(total_loss, norm.item(), total_kl, drifts)

    def _logprobs(self, name: str, pairs: list[Pair], hook: Hook) -> Tensor:
        logprobs = self.network.logprobs(pairs, hook, self._temperature)
        self._receipts[name] += check_receipt(name, self._removal, [pair.lengths for pair in pairs], hook.take_counts())
        return logprobs

    def state(self) -> LearnerState:
        config = self.network.model.peft_config["default"].to_dict()
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        moments = {name: self._optimizer.state.get(weight, {}) for name, weight in self.weights.items()}
        return LearnerState(config, weights, moments)

    @torch.no_grad()
    def load_state(self, state: LearnerState) -> None:
        for name, weight in self.weights.items():
            weight.copy_(state.weights[name])
            for kind, value in state.moments[name].items():
                self._optimizer.state[weight][kind] = value.to("cpu" if kind == "step" else weight.device, copy=True)


def _micro_batch_of(episodes: list[Episode], device: torch.device) -> _MicroBatch:
    advantages = [episode.advantage for episode in episodes for _ in episode.pair.answer]
    sampled = [logprob for episode in episodes for logprob in episode.sampler_logprobs]
    pairs = [episode.pair for episode in episodes]
    return _MicroBatch(pairs, torch.tensor(advantages, device=device), torch.tensor(sampled, device=device))


def _enable_checkpointing(network: Network) -> None:
    model = network.model
    # Newer versions of transformers have a new name for this.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    for block in network.blocks:
        block.training = True  # It is set on this module alone, which then checkpoints while its dropouts stay off.
