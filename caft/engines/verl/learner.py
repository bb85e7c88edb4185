"""Opening verl as an engine, and the `Learner` on its workers."""

import math
import shutil
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from omegaconf import OmegaConf
from torch import Tensor
from verl.utils.metric import reduce_metrics
from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions
from verl.utils.tensordict_utils import get, get_tensordict
from verl.workers.utils.padding import response_from_nested

from caft.engines.verl.config import precision, verl_config
from caft.engines.verl.engine import PassReport, jagged, written
from caft.engines.verl.rollout import ReplicaSampler
from caft.engines.verl.worker import started_workers
from caft.engines.vllm.adapters import shaken, trial_answers, trial_prompts
from caft.errors import CaftError, RunError
from caft.files import atomic, write_text
from caft.models.devices import release_gpu_memory
from caft.models.loading import check_weights, load_config, load_merged
from caft.models.lora import Lora, is_down, read_lora
from caft.models.tokens import Trajectory
from caft.removal.receipts import LeakReceipt, Receipt, check_receipt
from caft.removal.spec import RemovalSpec
from caft.removal.weights import projected
from caft.runs.folder import RunFolder
from caft.runs.published.locations import cached_snapshot
from caft.settings import ModelSettings, RunSettings
from caft.training.engine import Engine, Episode, Learner, Pass, Reading, Sampler, Update
from caft.training.losses import low_variance_kl
from caft.training.optimiser import LearnerState

_WEIGHTS_AND_CACHES = shutil.ignore_patterns("*.safetensors*", "*.bin*", "*.pt*", "*.gguf", "*.onnx*", ".*")
_NO_KL = 1e-7


@contextmanager
def open_verl_engine(
    settings: RunSettings, seed: int, removal: RemovalSpec | None, folder: Path, start: Path | None
) -> Iterator[Engine]:
    """This process picks the problems, grades and writes files. Ray's workers hold the GPUs."""
    release_gpu_memory()  # Priming or a fit may have used a GPU that the workers now need.
    removals = [removal] if removal else []
    frozen = read_lora(start) if start and precision(settings) != "float32" else None  # A merge would round it.
    model = _merged_start(settings.model, start) if start and not frozen else _folder_of(settings.model)
    config = verl_config(settings, model, seed, removals, frozen.rank if frozen else 0)
    write_text(folder / "verl.yaml", OmegaConf.to_yaml(config.actor_rollout_ref))
    with started_workers(settings.verl, config) as workers:
        learner = VerlLearner(workers, settings, removal, frozen)
        sampler = ReplicaSampler(workers, config.actor_rollout_ref, settings.verl.gpus, removals)
        learner.check_reaches(sampler)
        yield Engine(sampler, learner)


def _merged_start(model: ModelSettings, start: Path) -> str:
    """verl loads a model only from a folder, so the primed one is written out beside its adapter, once."""
    merged = start.resolve() / "merged"
    with RunFolder(start).claimed(wait=True):
        if not merged.exists():
            with atomic(merged) as scratch:
                # The tokenizer's and the image processor's files are taken as they are.
                shutil.copytree(_folder_of(model), scratch, ignore=_WEIGHTS_AND_CACHES, copy_function=shutil.copyfile)
                load_merged(model, start).save_pretrained(scratch)
    return str(merged)


def _folder_of(model: ModelSettings) -> str:
    """verl cannot take a revision, so it is given the folder that holds it."""
    if Path(model.name).is_dir():
        return str(Path(model.name).resolve())
    try:
        return str(huggingface_hub.snapshot_download(model.name, revision=model.revision))
    except (OSError, ValueError) as error:
        # A cache that transformers has filled lacks the files that it had no use for, such as the README.
        if isinstance(error, LocalEntryNotFoundError) and (folder := cached_snapshot(model.name, model.revision)):
            check_weights(model.but(name=str(folder), revision=None))
            return str(folder)
        raise CaftError(f"cannot load the model {model.name}: {str(error).splitlines()[0]}") from None


class VerlLearner(Learner):
    def __init__(self, workers: Any, settings: RunSettings, removal: RemovalSpec | None, start: Lora | None) -> None:
        """`start` is a primed start that is not merged into the workers' model."""
        super().__init__(settings.training, removal, settings.remedies)
        self._workers = workers
        self._model = settings.model
        self._sampling = settings.sampling
        self._untrained = True
        workers.ask_engine("install", removal, self._terms, start)

    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        episodes, edited_in_update = self._ordered_by_rank(episodes)
        trajectories = [episode.trajectory for episode in episodes]
        batch = _batch_of(trajectories) | {
            # verl's loss is proportional to the advantage, which can therefore carry the answer's weight.
            "advantages": jagged([each.advantage * each.weight] * each.trajectory.lengths[1] for each in episodes),
            "token_weights": jagged([each.weight] * each.trajectory.lengths[1] for each in episodes),
            "edited_in_update": torch.tensor(edited_in_update),
        }
        receipts = self._receipts

        batch["old_log_probs"] = self._logprobs(batch)
        old = written(batch["old_log_probs"], batch["response_mask"])
        receipts["old"], reports = self._take_reports("old", trajectories, self._removal)
        if self._terms.lacks_scales:
            self._terms.measure_scales([sums for report in reports for sums in report.sums], receipts["old"].edited)
        if self._terms.needs_reference:
            batch["ref_log_prob"] = self._logprobs(batch, no_lora_adapter=True)
            receipts["reference"], _ = self._take_reports("reference", trajectories, self._removal)
            if self._untrained:
                _check_no_kl(old, written(batch["ref_log_prob"], batch["response_mask"]))

        metrics = self._update(batch, len(episodes) // self.training.updates, learning_rate)
        receipts["update"], reports = self._take_reports("update", trajectories, self._removal)
        for name in reports[0].totals:
            metrics[name] = sum(report.totals[name] for report in reports) / self.training.updates
        sampled = torch.tensor([logprob for episode in episodes for logprob in episode.sampler_logprobs])
        return self._update_of(metrics, (old - sampled).abs().mean().item())

    def check_reaches(self, sampler: Sampler) -> None:
        """Prove that `sampler` takes these weights. Without an adapter, verl samples from the base without a word."""
        state = self._workers.ask_engine("gather_state")[0]
        weights = shaken(Lora(state.adapter_config, state.weights), gain=0.2).tensors
        if self._removal and self._removal.in_weights:  # The trial adapter must write no more than a trained one.
            basis = self._removal.basis
            ups = [name for name, tensor in weights.items() if not is_down(name) and len(tensor) == len(basis)]
            weights |= {name: projected(weights[name], basis) for name in ups}
        self._workers.ask_engine("scatter_state", replace(state, weights=weights))
        brief = self._sampling.but(max_tokens=min(4, self._sampling.max_tokens))
        prompts = trial_prompts(load_config(self._model).get_text_config().vocab_size)
        answers = trial_answers(sampler, brief, self._removal, prompts)
        trajectories = [Trajectory.of(prompt, sample.tokens) for prompt, sample in zip(prompts, answers, strict=True)]
        adapted = self.forward("trial", trajectories, self._removal).logprobs
        self._workers.ask_engine("scatter_state", state)
        before = self.forward("trial", trajectories, self._removal).logprobs

        sampled = torch.tensor([logprob for sample in answers for logprob in sample.logprobs])
        drift, effect = ((adapted - other).abs().mean().item() for other in (sampled, before))
        if not drift < effect / 2:
            raise RunError(
                f"vLLM does not apply the adapter that verl trains: a trial adapter moved the trainer's log-probs by "
                f"{effect:.3g} a token, and left vLLM's {drift:.3g} away from them"
            )

    def forward(
        self, name: str, trajectories: Sequence[Trajectory], removal: RemovalSpec | None, reading: Reading | None = None
    ) -> Pass:
        # verl wants as many trajectories on every rank, so copies of one fill them up.
        filled = [*trajectories, *[trajectories[0]] * (-len(trajectories) % self._workers.world_size)]
        batch = _batch_of(filled) | {"row": torch.arange(len(filled))}
        self._workers.ask_engine("set_reading", reading, removal is not None)
        logprobs = written(self._logprobs(batch), batch["response_mask"])
        self._workers.ask_engine("set_reading", None, True)
        receipt, reports = self._take_reports(name, filled, removal)
        scores = ChainMap(*(report.scores for report in reports))
        projections = torch.tensor([scores[row] for row in range(len(trajectories)) if reading], dtype=torch.float64)
        return Pass(logprobs[: sum(len(each.answer) for each in trajectories)], projections, receipt)

    def _ordered_by_rank(self, episodes: Sequence[Episode]) -> tuple[list[Episode], list[int]]:
        """verl cuts a batch by rank, and then by update. In this order the ranks get about equally many tokens.

        Beside each episode stands the number of tokens that a removal edits in its whole update.
        """
        by_rank: list[list[tuple[Episode, int]]] = [[] for _ in range(self._workers.world_size)]
        for share in self._split_into_updates(episodes):
            lengths = [len(episode.trajectory.tokens) for episode in share]
            edited = self._count_edited(share)
            for rank, indices in enumerate(get_seqlen_balanced_partitions(lengths, len(by_rank), equal_size=True)):
                by_rank[rank] += [(share[index], edited) for index in indices]
        ordered = list(chain(*by_rank))
        return [episode for episode, _ in ordered], [edited for _, edited in ordered]

    def _logprobs(self, batch: dict[str, Tensor], **options: Any) -> Tensor:
        options |= {"temperature": self._sampling.temperature, "compute_loss": False}
        output = self._workers.compute_log_prob(get_tensordict(batch, options))
        return response_from_nested(output["log_probs"], batch["response_mask"]).float()

    def _update(self, batch: dict[str, Tensor], size: int, learning_rate: float) -> dict[str, float]:
        """Take an optimiser step on every `size` episodes, and give the means of the loss and the gradient's norm."""
        self._untrained = False
        self._workers.ask_engine("prepare_update", learning_rate, self._terms.scales)
        options = {"temperature": self._sampling.temperature, "global_batch_size": size, "mini_batch_size": size}
        metrics = reduce_metrics(get(self._workers.update_actor(get_tensordict(batch, options)), "metrics"))
        loss, norm = float(metrics["loss"]), float(metrics["grad_norm"])
        if not math.isfinite(loss + norm):  # verl would skip the update and go on.
            raise RunError(f"the loss ({loss}) or its gradient (norm {norm}) is not finite")
        return {"loss": loss, "grad_norm": norm}

    def _take_reports(
        self, name: str, trajectories: Sequence[Trajectory], removal: RemovalSpec | None
    ) -> tuple[Receipt, list[PassReport]]:
        """Check the receipt of the pass that has just run `trajectories`, and give it with each rank's report."""
        reports = self._workers.ask_engine("take_report", name)
        counts = sum((Counter(report.counts) for report in reports), Counter[int]())
        acting = None if removal and removal.scope == "adapter" else removal
        receipt = check_receipt(name, acting, [each.lengths for each in trajectories], counts)
        if removal and removal.in_weights:
            receipt += LeakReceipt(leak=max(report.leak for report in reports))
        return receipt, reports

    def state(self) -> LearnerState:
        """verl knows the model only by its folder in the hub's cache, so its name is put back."""
        state = self._workers.ask_engine("gather_state")[0]
        config = state.adapter_config | {"base_model_name_or_path": self._model.name}
        return replace(state, adapter_config=config, scales=dict(self._terms.scales))

    def load_state(self, state: LearnerState) -> None:
        self._untrained = False
        self._terms.scales = dict(state.scales)
        self._workers.ask_engine("scatter_state", state)


def _check_no_kl(logprobs: Tensor, reference: Tensor) -> None:
    kl = low_variance_kl(logprobs, reference).mean().item()
    if math.isnan(kl) or kl > _NO_KL:
        raise RunError(f"before any update the KL from the reference must be 0, but it is {kl:.3g}")


def _batch_of(trajectories: Sequence[Trajectory]) -> dict[str, Tensor]:
    """To verl, all that follows the first prompt is the response, and its masks leave the gaps out of the loss."""
    answered = jagged(list(map(int, each.mask[len(each.prompt) :])) for each in trajectories)
    return {
        "prompts": jagged(trajectory.prompt for trajectory in trajectories),
        "responses": jagged(trajectory.tokens[len(trajectory.prompt) :] for trajectory in trajectories),
        "input_ids": jagged(trajectory.tokens for trajectory in trajectories),
        "position_ids": jagged(range(len(trajectory.tokens)) for trajectory in trajectories),
        "response_mask": answered,
        "loss_mask": answered,
    }
