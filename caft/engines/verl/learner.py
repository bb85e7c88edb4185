"""The `Learner` on verl's workers."""

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from verl.utils.metric import reduce_metrics
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions
from verl.utils.tensordict_utils import get, get_tensordict
from verl.workers.utils.padding import response_from_nested

from caft.direction import Direction
from caft.engines.verl.packing import jagged
from caft.engines.vllm.trial import shaken, trial_answers, trial_prompts
from caft.errors import RunError
from caft.models.loading import load_config
from caft.models.tokens import Trajectory
from caft.removal.receipts import Receipt, check_receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings
from caft.training.engine import Episode, RemovalEffect, Sampler, Update, split_into_updates
from caft.training.fading import Measurement, edited_tokens, relative_energy, scales_from
from caft.training.losses import low_variance_kl
from caft.training.projections import Position
from caft.training.state import LearnerState

_NO_KL = 1e-7


class VerlLearner:
    def __init__(self, workers: Any, settings: RunSettings, removal: RemovalSpec | None) -> None:
        self.training = settings.training
        self._workers = workers
        self._removal = removal
        self._model_name = settings.model.name
        self._vocabulary = load_config(settings.model).get_text_config().vocab_size
        self._sampling = settings.sampling
        self._temperature = settings.sampling.temperature
        self._untrained = True
        self._fade = settings.remedies.fade
        self._fade_scales: dict[int, float] = {}
        self._receipts: dict[str, Receipt] = defaultdict(Receipt)
        """It holds those of the passes that were made since the last update."""

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        episodes, edited_in_update = self._ordered_by_rank(episodes)
        trajectories = [episode.trajectory for episode in episodes]
        advantages = jagged([episode.advantage] * episode.trajectory.lengths[1] for episode in episodes)
        batch = _batch_of(trajectories) | {"advantages": advantages, "edited_in_update": torch.tensor(edited_in_update)}
        receipts, self._receipts = dict(self._receipts), defaultdict(Receipt)

        batch["old_log_probs"] = old = self._logprobs(batch)
        receipts["old"] = self._check_receipt("old", trajectories)
        if self._fade and not self._fade_scales:
            measured = [found.energies for found in self._take_measurements()]
            self._fade_scales = scales_from(measured, receipts["old"].edited)
        if self.training.kl_weight:
            batch["ref_log_prob"] = reference = self._logprobs(batch, no_lora_adapter=True)
            receipts["reference"] = self._check_receipt("reference", trajectories)
            if self._untrained:
                _check_no_kl(_written(old, batch), _written(reference, batch))

        if self._fade:
            self._take_measurements()  # Only the update's own count towards the figure that is reported.
            self._workers.set_fade_scales(self._fade_scales)
        metrics = self._update(batch, len(episodes) // self.training.updates, learning_rate)
        receipts["update"] = self._check_receipt("update", trajectories)
        sampled = torch.tensor([logprob for episode in episodes for logprob in episode.sampler_logprobs])
        return Update(
            loss=float(metrics["loss"]),
            grad_norm=float(metrics["grad_norm"]),
            kl=float(metrics["kl_loss"]) if self.training.kl_weight else None,
            drift=(_written(old, batch) - sampled).abs().mean().item(),
            receipts=receipts,
            fade=self._faded() if self._fade else None,
        )

    def project(self, trajectories: Sequence[Trajectory], onto: Direction, at: Position) -> Tensor:
        self._workers.begin_reading(onto, at)
        _, receipt = self._forward("projection", trajectories, self._removal)
        self._receipts["projection"] += receipt
        return self._end_reading(len(trajectories))

    def logprobs(self, trajectories: Sequence[Trajectory]) -> Tensor:
        logprobs, receipt = self._forward("drift", trajectories, self._removal)
        self._receipts["drift"] += receipt
        return logprobs

    def removal_effect(self, trajectories: Sequence[Trajectory]) -> RemovalEffect:
        assert self._removal
        self._workers.begin_reading(self._removal.direction, "mean")
        on, _ = self._forward("reading", trajectories, self._removal)
        projections = self._end_reading(len(trajectories))
        self._workers.switch_removal(False)
        off, _ = self._forward("reading", trajectories, None)
        self._workers.switch_removal(True)
        return RemovalEffect(projections, on, off)

    def check_reaches(self, sampler: Sampler) -> None:
        """Prove that `sampler` takes these weights. Without an adapter, verl samples from the base without a word."""
        state, training = self._workers.gather_state()[0], self.training
        weights = shaken(state.weights, training.lora_alpha / training.lora_rank, gain=0.2)
        self._workers.scatter_state(replace(state, weights=weights))
        brief = self._sampling.but(max_tokens=min(4, self._sampling.max_tokens))
        prompts = trial_prompts(self._vocabulary)
        answers = trial_answers(sampler, brief, self._removal, prompts)
        trajectories = [Trajectory.of(prompt, sample.tokens) for prompt, sample in zip(prompts, answers, strict=True)]
        adapted, _ = self._forward("trial", trajectories, self._removal)
        self._workers.scatter_state(state)
        before, _ = self._forward("trial", trajectories, self._removal)

        sampled = torch.tensor([logprob for sample in answers for logprob in sample.logprobs])
        drift, effect = ((adapted - other).abs().mean().item() for other in (sampled, before))
        if not drift < effect / 2:
            raise RunError(
                f"vLLM does not apply the adapter that verl trains: a trial adapter moved the trainer's log-probs by "
                f"{effect:.3g} a token, and left vLLM's {drift:.3g} away from them"
            )

    def _end_reading(self, answers: int) -> Tensor:
        scores = ChainMap(*self._workers.end_reading())
        return torch.tensor([scores[row] for row in range(answers)], dtype=torch.float64)

    def _forward(
        self, name: str, trajectories: Sequence[Trajectory], removal: RemovalSpec | None
    ) -> tuple[Tensor, Receipt]:
        """Make a pass outside the update, which must have run under `removal`, and give the answers' log-probs."""
        tokens = sum(len(trajectory.answer) for trajectory in trajectories)
        # verl wants as many trajectories on every rank, so copies of one fill them up.
        trajectories = [*trajectories, *[trajectories[0]] * (-len(trajectories) % self._workers.world_size)]
        unused = torch.ones(len(trajectories), dtype=torch.long)  # Only the fade term of an update is divided by this.
        batch = _batch_of(trajectories) | {"row": torch.arange(len(trajectories)), "edited_in_update": unused}
        logprobs = _written(self._logprobs(batch), batch)
        receipt = check_receipt(name, removal, [trajectory.lengths for trajectory in trajectories], self._take_counts())
        self._take_measurements()  # They must not be taken for the next update's.
        return logprobs[:tokens], receipt

    def _ordered_by_rank(self, episodes: Sequence[Episode]) -> tuple[list[Episode], list[int]]:
        """verl cuts a batch by rank, and then by update. In this order the ranks get about equally many tokens.

        Beside each episode stands the number of tokens that a removal edits in its whole update.
        """
        scope = self._removal.scope if self._removal else "response"
        by_rank: list[list[tuple[Episode, int]]] = [[] for _ in range(self._workers.world_size)]
        for share in split_into_updates(episodes, self.training.updates):
            lengths = [len(episode.trajectory.tokens) for episode in share]
            edited = edited_tokens((episode.trajectory for episode in share), scope)
            for rank, indices in enumerate(get_seqlen_balanced_partitions(lengths, len(by_rank), equal_size=True)):
                by_rank[rank] += [(share[index], edited) for index in indices]
        ordered = list(chain(*by_rank))
        return [episode for episode, _ in ordered], [edited for _, edited in ordered]

    def _take_measurements(self) -> list[Measurement]:
        return list(chain(*self._workers.take_measurements()))

    def _faded(self) -> float:
        parts = [relative_energy(energies, self._fade_scales, tokens) for energies, tokens in self._take_measurements()]
        return float(sum(parts) / self.training.updates)

    def _logprobs(self, batch: dict[str, Tensor], **options: Any) -> Tensor:
        options |= {"temperature": self._temperature, "compute_loss": False}
        output = self._workers.compute_log_prob(get_tensordict(batch, options))
        return response_from_nested(output["log_probs"], batch["response_mask"]).float()

    def _update(self, batch: dict[str, Tensor], size: int, learning_rate: float) -> dict[str, Any]:
        """Take an optimiser step on every `size` episodes, and give the mean of verl's metrics."""
        self._untrained = False
        self._workers.set_learning_rate(learning_rate)
        options = {"temperature": self._temperature, "global_batch_size": size, "mini_batch_size": size}
        metrics = reduce_metrics(get(self._workers.update_actor(get_tensordict(batch, options)), "metrics"))
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):  # verl would skip the update and go on.
            raise RunError(f"the loss ({metrics['loss']}) or its gradient (norm {metrics['grad_norm']}) is not finite")
        return metrics

    def _check_receipt(self, name: str, trajectories: Sequence[Trajectory]) -> Receipt:
        return check_receipt(
            name, self._removal, [trajectory.lengths for trajectory in trajectories], self._take_counts()
        )

    def _take_counts(self) -> Counter[int]:
        return sum(map(Counter, self._workers.take_counts()), Counter[int]())

    def state(self) -> LearnerState:
        """verl knows the model only by its folder in the hub's cache, so its name is put back."""
        state = self._workers.gather_state()[0]
        config = state.adapter_config | {"base_model_name_or_path": self._model_name}
        return replace(state, adapter_config=config, fade_scales=self._fade_scales)

    def load_state(self, state: LearnerState) -> None:
        self._untrained = False
        self._fade_scales = state.fade_scales
        self._workers.scatter_state(state)


def _check_no_kl(logprobs: Tensor, reference: Tensor) -> None:
    kl = low_variance_kl(logprobs, reference).mean().item()
    if math.isnan(kl) or kl > _NO_KL:
        raise RunError(f"before any update the KL from the reference must be 0, but it is {kl:.3g}")


def _written(by_response: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """Keep the values at the tokens that the model wrote, answer after answer."""
    return by_response.values()[batch["response_mask"].values().bool()]


def _batch_of(trajectories: Sequence[Trajectory]) -> dict[str, Tensor]:
    """To verl, all that follows the first prompt is the response, and its masks leave the gaps out of the loss."""
    answered = jagged(
        [int(written) for written in trajectory.mask[len(trajectory.prompt) :]] for trajectory in trajectories
    )
    return {
        "prompts": jagged(trajectory.prompt for trajectory in trajectories),
        "responses": jagged(trajectory.tokens[len(trajectory.prompt) :] for trajectory in trajectories),
        "input_ids": jagged(trajectory.tokens for trajectory in trajectories),
        "position_ids": jagged(range(len(trajectory.tokens)) for trajectory in trajectories),
        "response_mask": answered,
        "loss_mask": answered,
    }
