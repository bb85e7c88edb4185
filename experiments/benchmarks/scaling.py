"""How time and memory grow with the work, on a narrow random model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.steps import step_flops
from benchmarks.workloads import random_model, seconds
from caft import Direction, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.settings import SamplingSettings, TrainingSettings
from caft.training.engine import Episode, Request, Sample


def _learner(device: str, width: int, vocabulary: int) -> LocalLearner:
    shape = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": width // 2}
    network = Network(add_adapter(random_model(shape, device), 8, 16, seed=0).eval())
    return LocalLearner(
        network, TrainingSettings(micro_batch_tokens=1024), 1.0, RemovalSpec(Direction({0: torch.ones(width)}))
    )


def step(device: str, prompts: int, length: int) -> dict[str, Any]:
    learner = _learner(device, width=128, vocabulary=8192)
    removal = RemovalSpec(Direction({0: torch.ones(128)}))
    requests = [Request(tuple(range(n, n + 64)), tuple(range(8 * n, 8 * n + 8))) for n in range(prompts)]
    groups: dict[int, list[Sample]] = {}
    sampler, sampling = LocalSampler(learner.network), SamplingSettings(temperature=1, max_tokens=length)
    spent = seconds(lambda: sampler.sample(requests, sampling, removal, groups.__setitem__))
    episodes = [
        Episode(Trajectory.of(requests[n].prompt, one.tokens), 1.0, one.logprobs) for n in groups for one in groups[n]
    ]
    spent += seconds(lambda: learner.learn(episodes, 1e-4))
    return {"seconds": spent, "flops": step_flops(learner.network, [episode.trajectory for episode in episodes])}


def one_huge_answer(device: str) -> dict[str, Any]:
    """The reference pass and the update on 16,384 given tokens, at a vocabulary of 250,000."""
    learner = _learner(device, width=32, vocabulary=250_000)
    updates = []
    answer = tuple(torch.randint(250_000, (16_384,)).tolist())
    episode = Episode(Trajectory.of(tuple(range(64)), answer), 1.0, (0.0,) * len(answer))
    spent = seconds(lambda: updates.append(learner.learn([episode], 1e-4)))
    return {"seconds": spent, "grad_norm": updates[0].grad_norm}


def wide_update(device: str, rank: int) -> dict[str, Any]:
    """An update on 1,024 tokens at Qwen3-4B's width. The blocks are otherwise tiny, so the removal's cost shows."""
    width = 2560
    shape = {"vocab_size": 256, "hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    network = Network(add_adapter(random_model(shape, device), 8, 16, seed=0).eval())
    removal = RemovalSpec(Direction({0: torch.randn(width, rank)}))
    learner = LocalLearner(network, TrainingSettings(), 1.0, removal)
    episode = Episode(Trajectory.of((0,), tuple(torch.randint(256, (1024,)).tolist())), 1.0, (0.0,) * 1024)
    return {"seconds": min(seconds(lambda: learner.learn([episode], 1e-4)) for _ in range(3))}


JOBS: dict[str, Callable[[str], dict[str, Any]]] = {
    "32 answers of 64 tokens": partial(step, prompts=4, length=64),
    "320 answers of 64 tokens": partial(step, prompts=40, length=64),
    "32 answers of 640 tokens": partial(step, prompts=4, length=640),
    "1 answer of 16384 tokens": one_huge_answer,
}
