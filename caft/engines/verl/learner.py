"""The update, on verl's workers. It has the methods of the local engine's `Learner`, and writes the same files."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from verl.utils.metric import reduce_metrics
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions
from verl.utils.tensordict_utils import get, get_tensordict
from verl.workers.utils.padding import response_from_nested

from caft.engines.local.learner import Episode
from caft.errors import RunError
from caft.models.adapters import CONFIG, WEIGHTS, read_weights
from caft.removal.spec import Receipt, RemovalSpec, check_receipt
from caft.runs.folder import OPTIMIZER, Metrics
from caft.settings import RunSettings
from caft.training.losses import low_variance_kl

_NO_KL = 1e-7


class VerlLearner:
    def __init__(self, workers: Any, settings: RunSettings, removal: RemovalSpec | None) -> None:
        self._workers, self._training, self._removal = workers, settings.training, removal
        self._model, self._temperature = settings.model.name, settings.sampling.temperature
        self._untrained = True

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> tuple[Metrics, dict[str, Receipt]]:
        """Take the step's updates. Give the mean of their metrics, and a receipt for each kind of pass."""
        episodes, receipts = self._dealt(episodes), {}
        batch = _batch_of(episodes)

        batch["old_log_probs"] = old = self._logprobs(batch)
        receipts["old"] = self._check_receipt("old", episodes)
        if self._training.kl_weight:
            batch["ref_log_prob"] = reference = self._logprobs(batch, no_lora_adapter=True)
            receipts["reference"] = self._check_receipt("reference", episodes)
            if self._untrained and not (kl := low_variance_kl(old.values(), reference.values()).mean()) <= _NO_KL:
                raise RunError(f"before any update the KL from the reference must be 0, but it is {kl:.3g}")
        sampled = torch.tensor([logprob for episode in episodes for logprob in episode.sampler_logprobs])

        metrics = self._update(batch, len(episodes) // self._training.updates, learning_rate)
        receipts["update"] = self._check_receipt("update", episodes)
        return metrics | {"drift": (old.values() - sampled).abs().mean().item()}, receipts

    def _dealt(self, episodes: Sequence[Episode]) -> list[Episode]:
        """In the order in which verl cuts a batch: by rank, then by update. Ranks get about equally many tokens."""
        size = len(episodes) // self._training.updates
        hands: list[list[Episode]] = [[] for _ in range(self._workers.world_size)]
        for share in (episodes[start : start + size] for start in range(0, len(episodes), size)):
            lengths = [sum(episode.pair.lengths) for episode in share]
            for hand, indices in zip(hands, get_seqlen_balanced_partitions(lengths, len(hands), True), strict=True):
                hand += [share[index] for index in indices]
        return list(chain(*hands))

    def _logprobs(self, batch: dict[str, Tensor], **options: Any) -> Tensor:
        options |= {"temperature": self._temperature, "compute_loss": False}
        output = self._workers.compute_log_prob(get_tensordict(batch, options))
        return response_from_nested(output["log_probs"], batch["response_mask"]).float()

    def _update(self, batch: dict[str, Tensor], size: int, learning_rate: float) -> Metrics:
        self._untrained = False
        self._workers.set_learning_rate(learning_rate)
        options = {"temperature": self._temperature, "global_batch_size": size, "mini_batch_size": size}
        found = reduce_metrics(get(self._workers.update_actor(get_tensordict(batch, options)), "metrics"))
        loss, norm = float(found["loss"]), float(found["grad_norm"])
        if not math.isfinite(loss + norm):  # verl would skip the update and go on
            raise RunError(f"the loss ({loss}) or its gradient (norm {norm}) is not finite")
        return {"loss": loss, "grad_norm": norm, "kl": float(found["kl_loss"]) if self._training.kl_weight else None}

    def _check_receipt(self, name: str, episodes: Sequence[Episode]) -> Receipt:
        edited = sum(map(Counter, self._workers.take_counts()), Counter[int]())
        return check_receipt(name, self._removal, [episode.pair.lengths for episode in episodes], edited)

    def save(self, folder: Path) -> None:
        config, state = self._workers.gather_state()[0]
        weights = {_saved_name(name): kept.pop("weight") for name, kept in state.items()}
        moments = {f"{key}/{name}": value for name, kept in state.items() for key, value in kept.items()}
        config |= {"inference_mode": True, "base_model_name_or_path": self._model}
        (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
        (folder / OPTIMIZER).write_bytes(safetensors.torch.save(moments))

    def restore(self, folder: Path) -> None:
        self._untrained = False
        weights = read_weights(folder)
        state: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for label, value in safetensors.torch.load_file(folder / OPTIMIZER).items():
            key, name = label.split("/", 1)
            state[name] |= {key: value, "weight": weights[_saved_name(name)]}
        self._workers.scatter_state(dict(state))


def _saved_name(parameter: str) -> str:
    return parameter.replace(".default.", ".")


def _batch_of(episodes: Sequence[Episode]) -> dict[str, Tensor]:
    pairs = [episode.pair for episode in episodes]
    answered = _jagged([1] * len(pair.answer) for pair in pairs)
    return {
        "prompts": _jagged(pair.prompt for pair in pairs),
        "responses": _jagged(pair.answer for pair in pairs),
        "input_ids": _jagged(pair.prompt + pair.answer for pair in pairs),
        "position_ids": _jagged(range(sum(pair.lengths)) for pair in pairs),
        "response_mask": answered,
        "loss_mask": answered,
        "advantages": _jagged([episode.advantage] * len(episode.pair.answer) for episode in episodes),
    }


def _jagged(rows: Iterable[Sequence[float]]) -> Tensor:
    return torch.nested.as_nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)
