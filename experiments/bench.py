"""How fast the local engine's GRPO step is, and what the removal costs. The figures are merged into bench.json.

    python experiments/bench.py [--parts PART ...] [--before CHECKOUT] [--device cuda] [--model NAME]

step       caft's short step and its floor: 4 built-in problems × 8 answers × 52 tokens.
short      The same, against TRL's GRPOTrainer.
long       The long step, against TRL, which needs 22 GB: 2 LeetCode problems × 8 answers × 64 tokens.
           The problems are downloaded, unless CAFT_DATA names a folder that holds leetcode_test_medhard.jsonl.
scaling    A step of 2 problems, and one of 20.
precision  The cosine between bfloat16's gradient and float32's, on the same answers to the short step's problems.
removal    Sampling and the update, with the removal and without it, in 31 paired turns.
episodes   Sampling and the update under a removal, on four turns of 16 tokens after a prompt of 120, with three results
           of 40, against one turn of 64 after a prompt of 240. Tools and parsing take no part. It is timed for 8
           prompts × 1 answer, and for 2 × 8, where a group shares the longer prompt and cannot share the results.
full-size  The removal part at Qwen3-4B's shape in bfloat16, with a GPU's peak memory beside the dry run's estimate.

`--model random` and full-size download nothing. Their weights are random, and as many as in Qwen3-4B. Without a GPU
they are few, which shows only that this runs. The exit status is 1 if the sampler and the trainer disagree.

Each side runs in a process of its own, and only one computes at a time. A run's first step is not timed, since it also
pays for touching all its memory. Then caft's sides, one for each precision and checkout, take a step each in turn, and
the best counts. The floor is a step's FLOPs, divided by the machine's best rate in a large product at that precision.

caft and TRL get the same model, precision, LoRA rank, loss, sampling settings and prompts, and a reward that costs
nothing. Every answer runs to the token limit, and the benchmark stops if their counts of tokens or weights differ.
TRL's second step is timed, without gradient checkpointing, and the faster of its ways of sampling counts. Its vLLM mode
is not measured. On a CPU it takes logits at the prompt's positions too, so expect a smaller gap on a GPU.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from importlib import metadata
from importlib.util import find_spec
from itertools import islice
from operator import itemgetter
from pathlib import Path
from random import Random
from statistics import median
from subprocess import PIPE
from typing import Any

import torch
import transformers

from bench_episodes import episode_cost
from bench_run import MARK, peak_memory
from caft import Direction, RemovalSpec
from caft.engines.factory import open_local_engine
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.environment import Problem, load_environment
from caft.files import write_json
from caft.models.adapters import add_adapter
from caft.models.chat import Chat
from caft.models.devices import computes_in_bfloat16, keep_freed_memory, product
from caft.models.fast.attention import build_tree
from caft.models.fast.network import Network
from caft.models.loading import device_of, load_weights, without_weights
from caft.models.tokens import Trajectory
from caft.removal.anatomy import find_decoder, text_config
from caft.settings import RunSettings
from caft.training.engine import Episode, Request, Sample
from caft_experiments import load_study
from caft_experiments.runner.memory import GIB, Sizes, local_sampling_bytes, local_update_bytes
from caft_experiments.runner.smoke import word_tokenizer

Figures = dict[str, Any]

HERE = Path(__file__).resolve().parent
DTYPES = ("float32", "bfloat16")
TRL_SAMPLERS = ("plain", "continuous")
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
        "step": lambda: compare(short, dtypes, options.rounds, options.before, ()),
        "short": lambda: compare(short, dtypes, options.rounds, options.before, options.trl),
        "long": lambda: compare(long_settings(short), dtypes, options.rounds, options.before, options.trl),
        "scaling": lambda: {dtype: scaling(in_dtype(short, dtype)) for dtype in dtypes},
        "precision": lambda: alone(precision, short),
        "removal": lambda: {dtype: alone(small_removal, in_dtype(short, dtype)) for dtype in dtypes},
        "episodes": lambda: {dtype: alone(episode_cost, in_dtype(short, dtype), options.rounds) for dtype in dtypes},
        "full-size": lambda: alone(full_size_removal),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["short", "long", "removal"])
    parser.add_argument("--before", type=Path, help="a checkout of an earlier caft, to take turns with")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="by default both, if the device has bfloat16")
    parser.add_argument("--trl", nargs="+", choices=TRL_SAMPLERS, default=TRL_SAMPLERS, help="how TRL samples")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps for each of caft's sides")
    parser.add_argument("--device", default="cpu", help="full-size ignores this, and takes a GPU if there is one")
    parser.add_argument("--model", default=SMALL_MODEL, help="a hub id, a folder or `random`; full-size ignores this")
    parser.add_argument("--out", type=Path, default=Path("bench.json"))
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if {"short", "long"} & {*options.parts} and not find_spec("trl"):
        print("TRL is not installed, so caft is timed alone", file=sys.stderr)
        options.trl = ()

    figures: Figures = json.loads(options.out.read_text()) if options.out.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        short = short_settings(scratch if options.model == "random" else options.model, options.device)
        if options.model == "random":
            alone(save_random_model, short)
        has_bfloat16 = computes_in_bfloat16(on_gpu=device_of(short.model).type == "cuda")
        dtypes = options.dtypes or (DTYPES if has_bfloat16 else ["float32"])
        for part in options.parts:
            figures[part] = {"model": options.model, "machine": machine()} | parts[part]()
            print(json.dumps({part: figures[part]}, indent=2), flush=True)
            write_json(options.out, figures)
            for found in (figures[part], *(figures[part].get(dtype, {}) for dtype in dtypes)):
                if not found.get("drift", 0) < MOST_DRIFT:
                    sys.exit(f"the sampler's and the trainer's log-probs differ by {found['drift']:.3g} a token")


def short_settings(model: str, device: str) -> RunSettings:
    """The learning rate is the default, which is so low that every step is of much the same model."""
    adapter = {"lora_rank": 8, "lora_alpha": 16, "warmup": 0, "schedule": "constant"}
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


def in_dtype(settings: RunSettings, dtype: str) -> RunSettings:
    return settings.but(model=settings.model.but(dtype=dtype))


def compare(
    settings: RunSettings, dtypes: Sequence[str], rounds: int, before: Path | None, trl_samplers: Sequence[str]
) -> Figures:
    """Give, for each precision, every side's figures and the ratios between them."""
    checkouts = {"caft": HERE.parent} | ({"before": before.resolve()} if before else {})
    with ExitStack() as stack:
        sides = {
            (dtype, name): stack.enter_context(closing(steps_of(in_dtype(settings, dtype), checkout, rounds + 1)))
            for dtype in dtypes
            for name, checkout in checkouts.items()
        }
        _, *turns = [{side: next(steps) for side, steps in sides.items()} for _ in range(rounds + 1)]
    figures: Figures = {}
    for dtype in dtypes:
        own = in_dtype(settings, dtype)
        rate = alone(flops_per_second, own)["flops_per_second"]
        found = {name: _summary(own, [turn[dtype, name] for turn in turns], rate) for name in checkouts}
        found |= {f"trl_{sampler}": alone(trl_step, own, sampler == "continuous") for sampler in trl_samplers}
        ours = found["caft"]
        for peer in found.values():
            if any(ours[key] != peer[key] for key in ("prompt_tokens", "answer_tokens", "trained_weights")):
                sys.exit(f"the two sides did different work: {ours} against {peer}")
        peers = {"before": found.get("before"), "before_in_float32": figures.get("float32", {}).get("before")}
        peers["trl"] = min((found[f"trl_{each}"] for each in trl_samplers), key=itemgetter("seconds"), default=None)
        figures[dtype] = {"flops_per_second": rate}
        for name, peer in peers.items():
            if peer:
                figures[dtype][f"speedup_over_{name}"] = peer["seconds"] / ours["seconds"]
                figures[dtype][f"memory_share_of_{name}"] = ours["peak_gb"] / peer["peak_gb"]
        figures[dtype] |= found
    return figures | {"drift": max(figures[dtype]["caft"]["drift"] for dtype in dtypes)}


def _summary(settings: RunSettings, steps: Sequence[Figures], rate: float) -> Figures:
    best = min(steps, key=itemgetter("seconds"))
    floor = step_flops(settings, best["answers"]) / rate
    return {
        "seconds": best["seconds"],
        "seconds_of_each_turn": [step["seconds"] for step in steps],
        "floor_seconds": floor,
        "times_the_floor": best["seconds"] / floor,
        "drift": max(step["drift"] for step in steps),
        "prompt_tokens": sum(len(prompt) for prompt, _ in best["answers"]),
        "answer_tokens": sum(len(answer) for _, answer in best["answers"]),
        "trained_weights": best["trained_weights"],
        "device": best["device"],
        "peak_gb": steps[-1]["peak_gb"],
    }


def steps_of(settings: RunSettings, checkout: Path, steps: int) -> Generator[Figures, None, None]:
    """Train through the `caft.train` of `checkout`, a step each time that one is asked for. No answer stops early."""
    rows = [(problem.id, list(problem.messages), problem.prefill) for problem in median_problems(settings)]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "one_batch.py")
        file.write_text(ENVIRONMENT.format(rows=rows), encoding="utf-8")
        values = settings.model_dump(mode="json", exclude_defaults=True) | {"environment": {"file": str(file)}}
        values["training"] |= {"steps": steps, "checkpoints": [0], "max_drift": 1}  # Drift is reported instead.
        command = [sys.executable, str(HERE / "bench_run.py"), json.dumps(values)]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), *sys.path])}
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=variables) as run:
            assert run.stdin and run.stdout
            try:
                for line in (line for line in run.stdout if line.startswith(MARK)):
                    found = json.loads(line.removeprefix(MARK))
                    if not Path(found["package"]).is_relative_to(checkout):
                        sys.exit(f"{checkout} is no checkout of caft")
                    yield found
                    print(file=run.stdin, flush=True)
            finally:
                run.stdin.close()  # This ends the run.
    sys.exit(f"the run from {checkout} ended early")


def scaling(settings: RunSettings) -> Figures:
    """The large step is its run's first, and so is at a disadvantage."""
    found = {}
    for name, prompts, steps in [("small", 2, 2), ("large", 20, 1)]:
        own = settings.but(training=settings.training.but(prompts=prompts))
        with closing(steps_of(own, HERE.parent, steps)) as run:
            *_, last = islice(run, steps)
        found[name] = {"answers": len(last["answers"]), "seconds": last["seconds"], "peak_gb": last["peak_gb"]}
    return {f"{key}_ratio": found["large"][key] / found["small"][key] for key in found["small"]} | found


def precision(settings: RunSettings) -> Figures:
    """The adapter is given an update first, since half of a fresh one has no gradient."""
    training, chat = settings.training, Chat(settings.model)
    requests = [Request(chat.prompt(problem), tuple(range(training.answers))) for problem in median_problems(settings)]
    episodes: list[Episode] = []
    gradients, drifts, state = [], [], None

    def receive(index: int, group: list[Sample]) -> None:
        for number, sample in enumerate(group):
            episodes.append(
                Episode(Trajectory.of(requests[index].prompt, sample.tokens), (-1) ** number, sample.logprobs)
            )

    for dtype in ("bfloat16", "float32"):
        sampler, learner = open_local_engine(in_dtype(settings, dtype), 0, None, None)
        assert isinstance(learner, LocalLearner)
        if state is None:
            for rate in (1e-3, 0):
                episodes.clear()
                sampler.sample(requests, settings.sampling, None, receive)
                drifts.append(learner.learn(episodes, rate).drift or 0)
            state = learner.state()
        else:
            learner.load_state(state)
            learner.learn(episodes, 0)
        gradients.append(torch.nn.utils.parameters_to_vector(weight.grad for weight in learner.weights.values()))
    cosine = torch.cosine_similarity(gradients[0].double(), gradients[1].double(), 0).item()
    return {"gradient_cosine": cosine, "drift": max(drifts), "drift_limit": training.max_drift}


def trl_step(settings: RunSettings, continuous_batching: bool) -> Figures:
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
    found: Figures = {"trained_weights": sum(weight.numel() for weight in model.parameters() if weight.requires_grad)}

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
            use_cpu=device_of(settings.model).type == "cpu",
            bf16=settings.model.dtype == "bfloat16",
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"prompt": prompts})
        GRPOTrainer(model, rewards, config, data, processing_class=chat.tokenizer, callbacks=[Clock()]).train()
    return found


def step_flops(settings: RunSettings, answers: Sequence[tuple[list[int], list[int]]], passes: int = 4) -> float:
    """Sampling, the reference, the update's forward pass and its backward one, with each distinct prefix run once.

    The base is frozen, so backward costs one product for each of forward's. The adapter and attention's dearer backward
    pass are left out, which only lowers the floor.
    """
    model = without_weights(settings.model)
    config, blocks = text_config(model), find_decoder(model)[1]
    tree = build_tree([Trajectory.of(tuple(prompt), tuple(answer)) for prompt, answer in answers], "response")
    body = sum(weight.numel() for weight in blocks.parameters() if weight.ndim == 2)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    attention = 2 * len(blocks) * config.num_attention_heads * head_size * int((tree.positions + 1).sum())
    head = config.hidden_size * config.vocab_size * int((tree.edit_counts > 0).sum())
    return float(2 * passes * (body * len(tree.tokens) + attention + head))


def flops_per_second(settings: RunSettings) -> Figures:
    """The rate of a large square product: the best try, by the faster library."""
    device = device_of(settings.model)
    size = 2048 if device.type == "cpu" else 8192
    a, b = torch.randn(2, size, size).to(device, getattr(torch, settings.model.dtype))
    least = min(seconds(work) for work in (lambda: a @ b, lambda: product(a, b)) * 12)
    return {"flops_per_second": 2 * size**3 / least}


def random_model(*, on_gpu: bool) -> transformers.PreTrainedModel:
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128 if on_gpu else 8}
    config = transformers.Qwen3Config(**(QWEN3_4B if on_gpu else TINY), **heads, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)


def save_random_model(settings: RunSettings) -> Figures:
    """Its tokenizer has a token for each word of the short step's prompts."""
    texts = [message["content"] for problem in median_problems(settings) for message in problem.messages]
    word_tokenizer(texts).save_pretrained(settings.model.name)
    random_model(on_gpu=device_of(settings.model).type == "cuda").save_pretrained(settings.model.name)
    return {}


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
    model = random_model(on_gpu=on_gpu)
    texts = [tuple(Random(seed).choices(range(TINY["vocab_size"]), k=prompt_tokens)) for seed in range(prompts)]
    figures = removal_cost(model, settings, texts, strength=1, turns=2)
    for stage, estimate in [("sampling", local_sampling_bytes), ("update", local_update_bytes)]:
        figures[stage]["estimated_gib"] = estimate(Sizes.of(model.config, "bfloat16"), settings) / GIB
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
    return job(*arguments) | peak_memory()


def machine() -> Figures:
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "peft", "trl") if find_spec(name)}
    return {"threads": torch.get_num_threads()} | versions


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
