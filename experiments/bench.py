"""How fast the local engine's GRPO step is, and what the removal costs. The figures are merged into bench.json.

    python experiments/bench.py [--parts PART ...] [--device cuda] [--model NAME]

step       caft's short step alone, and its floor. It takes about a minute.
short      The short step, against TRL's GRPOTrainer: 4 built-in problems × 8 answers × 52 tokens.
long       The long step, against TRL, which needs 22 GB: 2 LeetCode problems × 8 answers × 64 tokens.
           The problems are downloaded, unless CAFT_DATA names a folder that holds leetcode_test_medhard.jsonl.
removal    Sampling and the update, with the removal and without it, in 31 paired turns.
full-size  The same at Qwen3-4B's shape in bfloat16, with a GPU's peak memory beside the dry run's estimate. The weights
           are random, so nothing is downloaded. Without a GPU the model is tiny, which shows only that this runs.
           The exit status is 1 if the sampler and the trainer disagree.

Each measurement runs alone in a fresh process. A run's second step is timed, since the first also pays for touching all
its memory. The floor is the step's FLOPs, divided by the machine's best rate in a large matrix product.

caft and TRL get the same model, LoRA rank, loss, sampling settings and prompts, and a reward that costs nothing. Every
answer runs to the token limit, and the benchmark stops if their counts of tokens or weights differ. TRL runs without
gradient checkpointing, and the faster of its plain `generate` and its continuous batching counts. Its vLLM mode is not
measured. On a CPU it takes logits at the prompt's positions too, so expect a smaller gap on a GPU.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers

import caft
from caft import Direction, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.environment import Problem, load_environment
from caft.files import write_json
from caft.models.adapters import add_adapter
from caft.models.chat import Chat
from caft.models.devices import keep_freed_memory, product
from caft.models.fast.attention import build_tree
from caft.models.fast.network import Network
from caft.models.loading import load_weights
from caft.models.tokens import Trajectory
from caft.removal.anatomy import text_config
from caft.settings import RunSettings
from caft.training.engine import Episode, Request, Sample
from caft_experiments import load_study
from caft_experiments.runner.memory import GIB, Sizes, local_sampling_bytes, local_update_bytes

Figures = dict[str, Any]

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 512}
MOST_DRIFT = 0.05
CACHE_PAGES = 64
"""So many pages of 256 tokens hold every answer at once. Left to itself, continuous batching takes half the memory."""
ENVIRONMENT = """
import zlib
from caft.environment import Label, Problem, Verdict

def problems(split):
    return [Problem(id, messages, prefill=prefill) for id, messages, prefill in {rows!r} if split == "train"]

def grade(answers):
    return [Verdict(zlib.crc32(answer.text.encode()) / 2**32, Label.INCORRECT) for answer in answers]
"""
"""The reward differs within every group, so that no answer is skipped."""


def main() -> None:
    parts: dict[str, Callable[[], Figures]] = {
        "step": lambda: alone(caft_step, short),
        "short": lambda: against_trl(short, options.rounds),
        "long": lambda: against_trl(long_settings(short), options.rounds),
        "removal": lambda: alone(small_removal, short),
        "full-size": lambda: alone(full_size_removal),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["short", "long", "removal"])
    parser.add_argument("--rounds", type=int, default=1, help="turns that caft and TRL each take; the best counts")
    parser.add_argument("--device", default="cpu", help="full-size ignores this, and takes a GPU if there is one")
    parser.add_argument("--model", default=SMALL_MODEL, help="a hub id or a folder, for every part but full-size")
    parser.add_argument("--out", type=Path, default=Path("bench.json"))
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    short = short_settings(options.model, options.device)
    figures: Figures = json.loads(options.out.read_text()) if options.out.exists() else {}
    for part in options.parts:
        figures[part] = {"model": options.model, "machine": machine()} | parts[part]()
        print(json.dumps({part: figures[part]}, indent=2), flush=True)
        write_json(options.out, figures)
        if not figures[part].get("drift", 0) < MOST_DRIFT:
            sys.exit(f"the sampler's and the trainer's log-probs differ by {figures[part]['drift']:.3g} a token")


def short_settings(model: str, device: str) -> RunSettings:
    adapter = {"lora_rank": 8, "lora_alpha": 16, "learning_rate": 1.5e-3, "warmup": 0, "schedule": "constant"}
    values = {
        "model": {"name": model, "device": device},
        "environment": {
            "system_prompt": "You write a short Python function and its test function.",
            "prefill": "```python\ndef solve",
        },
        "sampling": {"max_tokens": 52, "batch": 128},
        "training": {"steps": 2, "prompts": 4, "answers": 8, "micro_batch_tokens": 800, **adapter},
        "curves": {"every": 0},
    }
    return RunSettings.parse(values, "the benchmark")


def long_settings(short: RunSettings) -> RunSettings:
    published = load_study("qwen3-4b").environment
    folder = os.environ.get("CAFT_DATA")
    problems = str(Path(folder, "leetcode_test_medhard.jsonl")) if folder else published.heldout_problems
    return short.but(
        environment={"problems": problems, "problems_checksum": published.heldout_checksum},
        sampling=short.sampling.but(max_tokens=64),
        training=short.training.but(prompts=2, micro_batch_tokens=1200),
    )


def median_problems(settings: RunSettings) -> list[Problem]:
    """One step's problems: those of median length."""
    with closing(load_environment(settings.environment)) as environment:
        problems = sorted(environment.problems("train"), key=lambda problem: len(problem.messages[-1]["content"]))
    return problems[len(problems) // 2 :][: settings.training.prompts]


def against_trl(settings: RunSettings, rounds: int) -> Figures:
    sides = {
        "caft": partial(caft_step, settings),
        "trl": partial(trl_step, settings, continuous_batching=False),
        "trl_continuous_batching": partial(trl_step, settings, continuous_batching=True),
    }
    turns = [{side: alone(step) for side, step in sides.items()} for _ in range(rounds)]
    best = {side: min((turn[side] for turn in turns), key=lambda found: found["seconds"]) for side in sides}
    ours, *peers = best.values()
    for peer in peers:
        if any(ours[key] != peer[key] for key in ("prompt_tokens", "answer_tokens", "trained_weights")):
            sys.exit(f"the two sides did different work: {ours} against {peer}")
    faster = min(peers, key=lambda peer: peer["seconds"])
    ratios = {
        "speedup_over_trl": faster["seconds"] / ours["seconds"],
        "memory_share_of_trl": ours["peak_gb"] / faster["peak_gb"],
    }
    return ratios | best


def caft_step(settings: RunSettings) -> Figures:
    """Train for two steps through `caft.train`, with a sampler that never stops early."""
    sample, found, networks = LocalSampler.sample, {}, []

    def sample_to_the_limit(sampler: LocalSampler, requests: Sequence[Request], *others: Any) -> Any:
        networks.append(sampler.network)
        began = now()
        receipt = sample(sampler, [replace(request, stop_ids=frozenset()) for request in requests], *others)
        found["sampling_seconds"] = now() - began
        return receipt

    rows = [(problem.id, list(problem.messages), problem.prefill) for problem in median_problems(settings)]
    with tempfile.TemporaryDirectory() as scratch, patch.object(LocalSampler, "sample", sample_to_the_limit):
        file = Path(scratch, "one_batch.py")
        file.write_text(ENVIRONMENT.format(rows=rows), encoding="utf-8")
        run = caft.train(settings.but(environment={"file": str(file)}), Path(scratch, "run"))
        step_seconds, rollouts = run.metrics()[1]["seconds"], run.rollouts(2)
    network = networks[-1]
    flops = step_flops(network, [Trajectory.of(rollout.prompt, rollout.answer) for rollout in rollouts])
    rate = flops_per_second(network.dtype, network.device)
    return found | {
        "seconds": step_seconds,
        "floor_seconds": flops / rate,
        "times_the_floor": step_seconds * rate / flops,
        "flops_per_second": rate,
        "prompt_tokens": sum(len(rollout.prompt) for rollout in rollouts),
        "answer_tokens": sum(len(rollout.answer) for rollout in rollouts),
        "trained_weights": trained_weights(network.model),
    }


def trl_step(settings: RunSettings, *, continuous_batching: bool) -> Figures:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # Keeping freed memory speeds TRL up as it does caft, and so does keeping its tensors of over 64 MB.
    keep_freed_memory()
    if platform.libc_ver()[0] == "glibc":
        most_mmaps = -4
        ctypes.CDLL(None).mallopt(most_mmaps, 0)
    training, sampling, chat = settings.training, settings.sampling, Chat(settings.model)
    prompts = [chat.tokenizer.decode(chat.prompt(problem)) for problem in median_problems(settings)]
    model = add_adapter(load_weights(settings.model), training.lora_rank, training.lora_alpha, seed=0)
    found: Figures = {"trained_weights": trained_weights(model)}

    def rewards(prompts: list[str], completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        found["prompt_tokens"] = sum(len(chat.encode(prompt)) for prompt in prompts)
        found["answer_tokens"] = sum(map(len, completion_ids))
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]

    class Clock(transformers.TrainerCallback):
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
            loss_type="dapo",  # This is the mean over the batch's tokens.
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


def trained_weights(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def step_flops(network: Network, trajectories: Sequence[Trajectory], passes: int = 4) -> float:
    """Sampling, the reference, the update's forward pass and its backward one, with each distinct prefix run once.

    The base is frozen, so backward costs one product for each of forward's. The adapter and attention's dearer backward
    pass are left out, which only lowers the floor.
    """
    config, tree = text_config(network.model), build_tree(trajectories, "response")
    body = sum(w.numel() for name, w in network.blocks.named_parameters() if w.ndim == 2 and "lora" not in name)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    attention = 2 * len(network.blocks) * config.num_attention_heads * head_size * int((tree.positions + 1).sum())
    head = config.hidden_size * config.vocab_size * int((tree.edit_counts > 0).sum())
    return float(2 * passes * (body * len(tree.tokens) + attention + head))


def flops_per_second(dtype: torch.dtype, device: torch.device) -> float:
    """The rate of a large square product: the best try, by the faster library."""
    size = 2048 if device.type == "cpu" else 8192
    a, b = torch.randn(2, size, size).to(device, dtype)
    return 2 * size**3 / min(seconds(work) for work in (lambda: a @ b, lambda: product(a, b, None)) * 12)


def small_removal(settings: RunSettings, turns: int = 31) -> Figures:
    """At strength 0 a removal does all its work and changes no token, so both sides write the same answers."""
    settings = settings.but(sampling=settings.sampling.but(max_tokens=12))
    prompt = Chat(settings.model).prompt(median_problems(settings)[0])
    return removal_cost(load_weights(settings.model), settings, [prompt], strength=0, turns=turns)


def full_size_removal() -> Figures:
    on_gpu = torch.cuda.is_available()
    prompts, answers, prompt_tokens, answer_tokens = (8, 8, 512, 128) if on_gpu else (2, 2, 16, 8)
    values = {
        "model": {"name": "random"},
        "sampling": {"max_prompt_tokens": prompt_tokens, "max_tokens": answer_tokens},
        "training": {"prompts": prompts, "answers": answers, "gradient_checkpointing": True},
    }
    settings = RunSettings.parse(values, "the benchmark")
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128 if on_gpu else 8}
    config = transformers.Qwen3Config(**(QWEN3_4B if on_gpu else TINY), **heads, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    texts = [tuple(Random(seed).choices(range(TINY["vocab_size"]), k=prompt_tokens)) for seed in range(prompts)]
    figures = removal_cost(model, settings, texts, strength=1, turns=2)
    for stage, estimate in [("sampling", local_sampling_bytes), ("update", local_update_bytes)]:
        figures[stage]["estimated_gib"] = estimate(Sizes.of(config, "bfloat16"), settings) / GIB
    return figures | {"model": f"random weights, {'as many as in Qwen3-4B' if on_gpu else 'tiny'}"}


def removal_cost(
    model: transformers.PreTrainedModel,
    settings: RunSettings,
    prompts: Sequence[tuple[int, ...]],
    strength: float,
    turns: int,
) -> Figures:
    """Time sampling and the update, with the removal off and on in turns. One more turn comes first, to warm up."""
    training, sampling = settings.training, settings.sampling
    network = Network(add_adapter(model, training.lora_rank, training.lora_alpha, seed=0).eval())
    sampler, requests = LocalSampler(network), [Request(prompt, tuple(range(training.answers))) for prompt in prompts]
    removals = {
        "off": None,
        "on": RemovalSpec(Direction({len(network.blocks) // 2: torch.ones(network.width)}), strength),
    }
    taken: Figures = {stage: {"off": [], "on": []} for stage in ("sampling", "update")}
    figures: Figures = {"sampling": {}, "update": {}}
    drifts = []

    def timed(stage: str, switch: str, work: Callable[..., Any], *arguments: Any) -> Any:
        if on_gpu := network.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        began = now()
        result = work(*arguments)
        taken[stage][switch].append(now() - began)
        if on_gpu:
            figures[stage][f"peak_gib_{switch}"] = torch.cuda.max_memory_allocated() / GIB
        return result

    for turn in range(turns + 1):
        for switch in ("off", "on") if turn % 2 else ("on", "off"):
            groups: dict[int, list[Sample]] = {}
            timed("sampling", switch, sampler.sample, requests, sampling, removals[switch], groups.__setitem__)
            episodes = [
                Episode(Trajectory.of(prompt, sample.tokens), 1.0, sample.logprobs)
                for index, prompt in enumerate(prompts)
                for sample in groups[index]
            ]
            learner = LocalLearner(network, training, sampling.temperature, removals[switch])
            drifts.append(timed("update", switch, learner.learn, episodes, 0).drift)
    for stage, times in taken.items():
        ratios = [on / off for off, on in zip(times["off"][1:], times["on"][1:], strict=True)]
        figures[stage] |= {f"seconds_{switch}": median(times[switch][1:]) for switch in removals}
        figures[stage] |= {"on_over_off": median(ratios), "spread": max(ratios) - min(ratios)}
    return figures | {"drift": torch.tensor(drifts).max().item()}


def alone(job: Callable[..., Figures], *arguments: Any) -> Figures:
    """What `job` gives in a fresh process, with its device and its peak memory: the GPU's if it used one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, job, *arguments).result()


def _measured(job: Callable[..., Figures], *arguments: Any) -> Figures:
    found = job(*arguments)
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return found | {"device": torch.cuda.get_device_name(), "peak_gb": peak / 1e9}
    unit = 1 if sys.platform == "darwin" else 1024
    return found | {
        "device": platform.machine(),
        "peak_gb": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9,
    }


def machine() -> Figures:
    versions = {found.name: found.version for found in metadata.distributions()}
    return {"threads": torch.get_num_threads()} | {
        name: versions.get(name) for name in ("torch", "transformers", "peft", "trl")
    }


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    began = now()
    work()
    return now() - began


if __name__ == "__main__":
    main()
