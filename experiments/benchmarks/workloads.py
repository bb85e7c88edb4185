"""What is timed, and the clock. Every answer runs to the token limit, so that all sides do equal work."""

import os
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

from caft.environment import Answer, Environment, Label, Problem, Split, Verdict, load_environment
from caft.settings import RunSettings
from caft_experiments import load_study

QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def short(model: str | None, device: str, scratch: Path) -> RunSettings:
    """The quickstart's step."""
    settings = load_study("quickstart").settings_of("baseline")
    if model == "qwen3-4b-shape":
        AutoTokenizer.from_pretrained(settings.model.name).save_pretrained(scratch)
        random_model(QWEN3_4B, device).save_pretrained(scratch)
        model = str(scratch)
    return settings.but(model=settings.model.but(name=model or settings.model.name, device=device))


def long(short: RunSettings) -> RunSettings:
    """2 LeetCode prompts × 8 answers × 64 tokens. The problems are downloaded, unless CAFT_DATA names their folder."""
    upstream = load_study("qwen3-4b").environment
    folder = os.environ.get("CAFT_DATA")
    problems = str(Path(folder, "leetcode_test_medhard.jsonl")) if folder else upstream.heldout_problems
    return short.but(
        environment={"problems": problems, "problems_checksum": upstream.heldout_checksum},
        sampling=short.sampling.but(max_tokens=64),
        training=short.training.but(prompts=2, micro_batch_tokens=1200),
    )


def random_model(shape: dict[str, int], device: str) -> Qwen3ForCausalLM:
    torch.manual_seed(0)
    with torch.device(device):
        model = Qwen3ForCausalLM(Qwen3Config(**shape))
    return model.to(torch.float32 if device == "cpu" else torch.bfloat16).eval().requires_grad_(False)


def reward(text: str) -> float:
    """It costs nothing and differs within every group, so nothing is skipped and no grader is timed."""
    return zlib.crc32(text.encode()) / 2**32


class OneBatch(Environment):
    """Just one step's problems: those of median length."""

    def __init__(self, settings: RunSettings) -> None:
        problems = load_environment(settings.environment).problems("train")
        problems.sort(key=lambda problem: len(problem.messages[-1]["content"]))
        self._problems = problems[len(problems) // 2 :][: settings.training.prompts]

    def problems(self, split: Split, problem_set: str | None = None) -> list[Problem]:
        return self._problems

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        return [Verdict(reward(answer.text), Label.INCORRECT) for answer in answers]


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    began = now()
    work()
    return now() - began
