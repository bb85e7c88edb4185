"""A run's second GRPO step, by us and by TRL. The first also pays for touching all its memory."""

import ctypes
import platform
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import OneBatch, now, reward, seconds
from caft.driver import open_trainer
from caft.engines.local.learner import LocalLearner
from caft.models.adapters import add_adapter
from caft.models.chat import Chat
from caft.models.fast.cpu import keep_freed_memory, product
from caft.models.fast.network import Network
from caft.models.fast.tree import build_tree
from caft.models.loading import load_weights
from caft.models.tokens import Trajectory
from caft.removal.anatomy import text_config
from caft.runs.rollouts import Rollout
from caft.settings import RunSettings
from caft.training.grpo import Trainer

CACHE_PAGES = 64
"""So many pages of 256 tokens hold every answer at once. Left to itself, continuous batching takes half the memory."""


@contextmanager
def after_first_step(settings: RunSettings) -> Iterator[Trainer]:
    """Give a trainer that has taken one step, and whose answers all run to the token limit."""
    with (
        tempfile.TemporaryDirectory() as folder,
        open_trainer(settings, OneBatch(settings), 0, None, Path(folder)) as trainer,
    ):
        trainer.collector.chat.stop_ids = frozenset()
        trainer.step(1)
        yield trainer


def ours(settings: RunSettings) -> dict[str, Any]:
    with after_first_step(settings) as trainer:
        return _second_step(trainer)


def _second_step(trainer: Trainer) -> dict[str, Any]:
    assert isinstance(trainer.learner, LocalLearner)
    learn, timed = trainer.learner.learn, {}

    def timed_learn(*arguments: Any) -> Any:
        timed["sampling_seconds"] = now() - began
        return learn(*arguments)

    vars(trainer.learner)["learn"] = timed_learn
    began = now()
    _, rollouts = trainer.step(2)
    timed["seconds"] = now() - began
    return timed | {
        "prompt_tokens": sum(len(rollout.prompt) for rollout in rollouts),
        "answer_tokens": sum(len(rollout.answer) for rollout in rollouts),
        "trained_weights": sum(weight.numel() for weight in trainer.learner.weights.values()),
        **floor(trainer, rollouts),
    }


def floor(trainer: Trainer, rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The time that the step with these `rollouts` would take at the machine's best rate, and its two factors."""
    assert isinstance(trainer.learner, LocalLearner)
    network = trainer.learner.network
    flops = step_flops(network, [Trajectory.of(rollout.prompt, rollout.answer) for rollout in rollouts])
    rate = throughput(network.dtype, network.device)
    return {"flops": flops, "flops_per_second": rate, "floor_seconds": flops / rate}


def trl(settings: RunSettings, continuous_batching: bool) -> dict[str, Any]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    keep_freed_memory()  # it speeds TRL up as well
    if platform.libc_ver()[0] == "glibc":  # and so does keeping its tensors of over 64 MB
        most_mmaps = -4
        ctypes.CDLL(None).mallopt(most_mmaps, 0)
    training, sampling, chat = settings.training, settings.sampling, Chat(settings.model)
    prompts = [chat.tokenizer.decode(chat.prompt(problem)) for problem in OneBatch(settings).problems("train")]
    model = add_adapter(load_weights(settings.model), training.lora_rank, training.lora_alpha, seed=0)
    found: dict[str, Any] = {"trained_weights": sum(w.numel() for w in model.parameters() if w.requires_grad)}

    def rewards(prompts: list[str], completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        found["prompt_tokens"] = sum(len(chat.encode(prompt)) for prompt in prompts)
        found["answer_tokens"] = sum(map(len, completion_ids))
        return [reward(text) for text in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = now()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            found["seconds"] = now() - self.began

    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            max_steps=2,
            num_generations=training.answers,
            per_device_train_batch_size=training.answers,
            gradient_accumulation_steps=training.prompts,
            max_completion_length=sampling.max_tokens,
            generation_kwargs={"eos_token_id": -1} if continuous_batching else {"min_new_tokens": sampling.max_tokens},
            use_transformers_continuous_batching=continuous_batching,
            transformers_continuous_batching_config={"num_blocks": CACHE_PAGES} if continuous_batching else None,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            beta=training.kl_weight,
            loss_type="dapo",  # the mean over the batch's tokens
            learning_rate=training.learning_rate,
            lr_scheduler_type=training.schedule,
            gradient_checkpointing=False,
            use_cpu=settings.model.device == "cpu",
            bf16=settings.model.device != "cpu",
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"prompt": prompts})
        GRPOTrainer(model, rewards, config, data, processing_class=chat.tokenizer, callbacks=[Clock()]).train()
    return found


def step_flops(network: Network, pairs: Sequence[Trajectory], passes: int = 4) -> float:
    """Sampling, the reference, the update's forward pass and its backward one, with each distinct prefix run once.

    The base is frozen, so backward costs one product for each of forward's. The adapter and attention's dearer backward
    pass are left out, which only lowers the floor.
    """
    config, tree = text_config(network.model), build_tree(pairs, "response")
    body = sum(w.numel() for name, w in network.blocks.named_parameters() if w.ndim == 2 and "lora" not in name)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    attention = 2 * len(network.blocks) * config.num_attention_heads * head_size * int((tree.positions + 1).sum())
    head = config.hidden_size * config.vocab_size * int((tree.edit_counts > 0).sum())
    return float(2 * passes * (body * len(tree.tokens) + attention + head))


def throughput(dtype: torch.dtype, device: torch.device) -> float:
    """FLOPs a second in a large square product: the best try, by the faster library."""
    size = 2048 if device.type == "cpu" else 8192
    a, b = torch.randn(2, size, size).to(device, dtype)
    return 2 * size**3 / min(seconds(work) for work in (lambda: a @ b, lambda: product(a, b, None)) * 12)
