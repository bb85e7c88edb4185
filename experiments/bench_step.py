"""One step of the local engine at Qwen3-4B's shape in bfloat16, with the removal and without it.

    python experiments/bench_step.py

The weights are random, so nothing is downloaded. Without a GPU the model is tiny, which shows only that this runs.
The exit status is 1 if the sampler and the trainer disagree.
"""

import json
import sys
import time
from collections.abc import Callable
from random import Random
from typing import Any

import torch
import transformers

from caft import Direction, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.sizes import Sizes
from caft.models.tokens import Trajectory
from caft.settings import RunSettings
from caft.training.engine import Episode, Request, Sample
from caft_experiments.runner.memory import GIB, local_sampling_bytes, local_update_bytes

ON_GPU = torch.cuda.is_available()
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 512}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128 if ON_GPU else 8}
PROMPTS, ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS = (8, 8, 512, 128) if ON_GPU else (2, 2, 16, 8)
ROUNDS = 3
"""The first only warms up."""
MOST_DRIFT = 0.05

SETTINGS = RunSettings.parse(
    {
        "model": {"name": "random"},
        "sampling": {"max_prompt_tokens": PROMPT_TOKENS, "max_tokens": ANSWER_TOKENS},
        "training": {"prompts": PROMPTS, "answers": ANSWERS, "gradient_checkpointing": True},
    },
    "the benchmark",
)


def timed(call: Callable[[], Any]) -> tuple[Any, float, float | None]:
    """Give the result, the seconds, and the GiB that a GPU held at most."""
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    result = call()
    if ON_GPU:
        torch.cuda.synchronize()
    return result, time.perf_counter() - began, torch.cuda.max_memory_allocated() / GIB if ON_GPU else None


def step(sampler: LocalSampler, removal: RemovalSpec | None) -> dict[str, Any]:
    rng = Random(0)
    prompts = [tuple(rng.choices(range(TINY["vocab_size"]), k=PROMPT_TOKENS)) for _ in range(PROMPTS)]
    requests = [Request(prompt, tuple(range(ANSWERS))) for prompt in prompts]
    groups: dict[int, list[Sample]] = {}
    receipt, sampling, sampling_peak = timed(
        lambda: sampler.sample(requests, SETTINGS.sampling, removal, groups.__setitem__)
    )
    episodes = [
        Episode(Trajectory.of(prompt, sample.tokens), rng.gauss(), sample.logprobs)
        for index, prompt in enumerate(prompts)
        for sample in groups[index]
    ]
    learner = LocalLearner(sampler.network, SETTINGS.training, SETTINGS.sampling.temperature, removal)
    update, learning, learning_peak = timed(lambda: learner.learn(episodes, 1e-6))
    return {
        "seconds": {"sampling": sampling, "update": learning},
        "peak_gib": {"sampling": sampling_peak, "update": learning_peak},
        "edited": receipt.edited,
        "drift": update.drift,
    }


def main() -> None:
    config = transformers.Qwen3Config(**(QWEN3_4B if ON_GPU else TINY), **HEADS, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    training = SETTINGS.training
    sampler = LocalSampler(Network(add_adapter(base, training.lora_rank, training.lora_alpha, seed=0).eval()))
    sampler.network.enable_checkpointing()
    removals = {
        "off": None,
        "on": RemovalSpec(Direction({config.num_hidden_layers // 2: torch.randn(config.hidden_size)})),
    }

    rounds = [{name: step(sampler, removal) for name, removal in removals.items()} for _ in range(ROUNDS)][1:]
    fastest = {name: min((each[name] for each in rounds), key=_seconds) for name in removals}
    sizes = Sizes.of(config, "bfloat16")
    estimates = {"sampling": local_sampling_bytes(sizes, SETTINGS), "update": local_update_bytes(sizes, SETTINGS)}
    figures = {
        "device": torch.cuda.get_device_name() if ON_GPU else "CPU, with a tiny model",
        "removal": fastest,
        "cost_of_the_removal": _seconds(fastest["on"]) / _seconds(fastest["off"]) - 1,
        "estimated_gib": {stage: size / GIB for stage, size in estimates.items()},
    }
    print(json.dumps(figures, indent=2))
    sys.exit(not all(found["drift"] < MOST_DRIFT for found in fastest.values()))


def _seconds(found: dict[str, Any]) -> float:
    return float(sum(found["seconds"].values()))


if __name__ == "__main__":
    main()
