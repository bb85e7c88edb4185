"""The update: from a batch of answers and their advantages to new adapter weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import safetensors.torch
import torch
from torch import Tensor

from caft.errors import RunError
from caft.models.adapters import restore_adapter, save_adapter
from caft.models.fast.lora import fused
from caft.models.fast.network import Network
from caft.models.fast.tree import Pair
from caft.removal.hook import Hook
from caft.removal.spec import Receipt, RemovalSpec, check_receipt
from caft.runs.folder import OPTIMIZER, Metrics
from caft.settings import TrainingSettings
from caft.training.losses import clipped_loss, low_variance_kl


@dataclass(frozen=True)
class Episode:
    pair: Pair
    advantage: float
    sampler_logprobs: tuple[float, ...]


@dataclass
class _MicroBatch:
    pairs: list[Pair]
    advantages: Tensor
    sampled: Tensor
    old: Tensor | None = None
    reference: Tensor | None = None


class Learner:
    def __init__(self, network: Network, settings: TrainingSettings, temperature: float, removal: RemovalSpec | None):
        self.network, self._settings, self._temperature, self._removal = network, settings, temperature, removal
        self.weights = {name: weight for name, weight in network.model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.weights.values(), betas=settings.betas, weight_decay=settings.weight_decay, foreach=True
        )
        self._receipts: dict[str, Receipt] = {}
        if settings.gradient_checkpointing:
            model = network.model  # newer versions of transformers have a new name for it
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
            for block in network.blocks:
                block.training = True  # this module alone: it then checkpoints, and every dropout in it stays off

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> tuple[Metrics, dict[str, Receipt]]:
        """Take the step's updates. Give the mean of their metrics, and a receipt for each kind of pass."""
        self._receipts = defaultdict(Receipt)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        size = len(episodes) // self._settings.updates
        shares = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        with fused(self.network.blocks), Hook(self.network.model, self._removal) as hook:
            plans = [self._prepare(share, hook, stale=index > 0) for index, share in enumerate(shares)]
            tokens = [sum(len(episode.pair.answer) for episode in share) for share in shares]
            results = [self._update(plan, count, hook) for plan, count in zip(plans, tokens, strict=True)]
        metrics: Metrics = {key: fmean(result[key] for result in results) for key in ("loss", "grad_norm", "kl")}
        gaps = [gap for result in results for gap in result["gaps"]]
        metrics["drift"] = torch.cat(gaps).mean().item() if gaps else None
        return metrics | ({} if self._settings.kl_weight else {"kl": None}), dict(self._receipts)

    @torch.no_grad()
    def _prepare(self, episodes: Sequence[Episode], hook: Hook, *, stale: bool) -> list[_MicroBatch]:
        """Cut one update's episodes into micro-batches, with the log-probs that need no gradient.

        Only a later update is `stale`: for the first, the old log-probs are the update pass's own.
        """
        if not self._settings.kl_weight:  # an answer with no advantage then has no gradient
            episodes = [episode for episode in episodes if episode.advantage]
        plan, device = [], self.network.device
        for lot in self.network.micro_batches(
            [e.pair for e in episodes], hook.scope, self._settings.micro_batch_tokens
        ):
            chosen = [episodes[index] for index in lot]
            micro = _MicroBatch(
                [episode.pair for episode in chosen],
                torch.tensor([episode.advantage for episode in chosen for _ in episode.pair.answer], device=device),
                torch.tensor([logprob for episode in chosen for logprob in episode.sampler_logprobs], device=device),
            )
            if stale:
                micro.old = self._logprobs("old", micro.pairs, hook)
            plan.append(micro)
        if self._settings.kl_weight:
            with self.network.model.disable_adapter():
                for micro in plan:
                    micro.reference = self._logprobs("reference", micro.pairs, hook)
        return plan

    def _update(self, plan: list[_MicroBatch], tokens: int, hook: Hook) -> Metrics:
        """One optimiser step on the mean loss over `tokens` answer tokens, however they are micro-batched."""
        settings = self._settings
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)  # not None: momentum and decay act even when nothing is learned
        total_loss, total_kl, gaps = 0.0, 0.0, []
        for micro in plan:
            logprobs = self._logprobs("update", micro.pairs, hook)
            old = logprobs.detach() if micro.old is None else micro.old
            loss = clipped_loss(logprobs, old, micro.advantages, settings.clip, settings.dual_clip).sum() / tokens
            if micro.reference is not None:
                kl = low_variance_kl(logprobs, micro.reference).sum() / tokens
                loss = loss + settings.kl_weight * kl
                total_kl += kl.item()
            loss.backward()
            total_loss += loss.item()
            gaps.append((old - micro.sampled).abs())
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), settings.max_grad_norm)
        if not (norm + total_loss).isfinite():
            raise RunError(f"the loss ({total_loss}) or its gradient (norm {norm}) is not finite; no update was made")
        self._optimizer.step()
        return {"loss": total_loss, "grad_norm": norm.item(), "kl": total_kl, "gaps": gaps}

    def _logprobs(self, name: str, pairs: list[Pair], hook: Hook) -> Tensor:
        logprobs = self.network.logprobs(pairs, hook, self._temperature)
        self._receipts[name] += check_receipt(name, self._removal, [pair.lengths for pair in pairs], hook.take_counts())
        return logprobs

    def save(self, folder: Path) -> None:
        save_adapter(self.network.model, folder)
        state = self._optimizer.state
        moments = {
            f"{key}/{name}": value for name, w in self.weights.items() for key, value in state.get(w, {}).items()
        }
        (folder / OPTIMIZER).write_bytes(safetensors.torch.save(moments))

    def restore(self, folder: Path) -> None:
        restore_adapter(self.network.model, folder)
        for label, value in safetensors.torch.load_file(folder / OPTIMIZER).items():
            key, name = label.split("/", 1)
            weight = self.weights[name]
            self._optimizer.state[weight][key] = value.to("cpu" if key == "step" else weight.device, copy=True)
