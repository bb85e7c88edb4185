"""The same reward functions on the same completions, in caft and in TRL's real GRPOTrainer."""

import json
import math
import runpy

import pytest
import torch

from caft.driver import open_trainer
from caft.environment import load_environment
from caft.removal.receipts import Receipt
from caft.settings import RunSettings
from caft.training.engine import Sample
from caft.training.environments import Environments
from tiny import END, byte_tokenizer, save_tiny, tiny_model

pytestmark = pytest.mark.slow

FUNCTIONS = """
import asyncio

from math_verify import parse, verify
from trl.rewards import *

given, one_at_once = [], asyncio.Semaphore(1)
cosine = get_cosine_scaled_reward(max_len=40)
repetition = get_repetition_penalty_reward(ngram_size=2)
overlong = get_soft_overlong_punishment(max_completion_len=30, soft_punish_cache=20)


def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def verified(completions, solution, **_):
    pairs = zip(map(parse, solution), map(parse, map(text_of, completions)))
    return [float(verify(gold, found)) if gold and found else None for gold, found in pairs]


async def judged(completions, trainer_state, log_metric, **_):
    async def ask(text):
        async with one_at_once:
            await asyncio.sleep(0)
            return None if text == "pass" else len(text) / 7 + trainer_state.global_step / trainer_state.max_steps

    log_metric("batch", len(completions))
    return await asyncio.gather(*map(ask, map(text_of, completions)))


def never(trainer_state, **others):
    state = type(trainer_state), trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch
    given.append({name: callable(value) or value for name, value in others.items()} | {"state": state})
    return [None] * len(others["prompts"])


def truth(completions, **_):
    return [0.0] * len(completions)
"""
REPLIES = [r"<think>a</think>$\boxed{0.5}$", r"$\boxed{3}$", "no no no no", "pass"]
SOLUTIONS = [r"$\frac{1}{2}$", "$3$", "unknown"]
OF_CHATS = ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "cosine", "repetition", "overlong"]
CASES = {
    "chats": (True, [*OF_CHATS, "verified", "judged", "never"]),
    "texts": (False, ["repetition", "overlong", "verified", "judged", "never"]),
    "texts, some with no reward": (False, ["verified", "judged", "never"]),
}
STEPS = 2


def completion_ids():
    return [[*byte_tokenizer().encode(reply), END] for reply in REPLIES]


def in_trl(folder, rows, names, weights):
    import datasets
    import trl

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            return completion_ids() * len(rows), None, None

    own = runpy.run_path(folder / "rewards.py")
    size = len(rows) * len(REPLIES)
    config = trl.GRPOConfig(
        folder / "trl",
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1},
        **{"max_steps": STEPS, "per_device_train_batch_size": size, "num_generations": len(REPLIES)},
        shuffle_dataset=False,
        reward_weights=weights,
    )
    model, data = tiny_model().requires_grad_(True), datasets.Dataset.from_list(rows)
    trainer = Scripted(model, [own[name] for name in names], config, data, processing_class=byte_tokenizer())
    trainer.train()
    return trainer, own["given"]


def in_caft(folder, rows, names, weights, monkeypatch):
    def sample(requests, settings, removal, done):
        for index in reversed(range(len(requests))):
            done(index, [Sample(tuple(ids), (0.0,) * len(ids), False) for ids in completion_ids()])
        return Receipt()

    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"file": folder / "rewards.py", "prompts": folder / "prompts.jsonl"}
    settings = RunSettings(
        model={"name": str(save_tiny(folder / "model")), "device": "cpu"},
        environment=files | {"reward": names, "reward_weights": weights},
        sampling={"max_tokens": 40},
        training={"steps": STEPS, "prompts": len(rows), "answers": len(REPLIES), "lora_rank": 1, "max_drift": 1e9},
    )
    environment, learned = load_environment(settings.environment), []
    monkeypatch.setattr("caft.training.schedule.batch_indices", lambda problems, *_: range(problems))
    with open_trainer(settings, Environments(lambda table: environment), 0, None, folder / "run") as trainer:
        learn = trainer.learner.learn
        monkeypatch.setattr(trainer.collectors["main"].sampler, "sample", sample)
        monkeypatch.setattr(trainer.learner, "learn", lambda some, rate: learned.append(some) or learn(some, rate))
        steps = [trainer.step(step) for step in range(1, STEPS + 1)]
    return steps, [episode.advantage for episode in learned[-1]], environment._file.module.given


@pytest.mark.parametrize("case", CASES)
def test_arguments_rewards_and_advantages_are_trls(case, tmp_path, monkeypatch):
    is_chat, names = CASES[case]
    weights = [(-1) ** n * (n + 1) / 4 for n in range(len(names))]
    rows = [
        {"prompt": [{"role": "user", "content": f"{n}?"}] if is_chat else f"{n}?", "solution": gold, "split": "train"}
        for n, gold in enumerate(SOLUTIONS)
    ]
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    theirs, given_by_trl = in_trl(tmp_path, rows, names, weights)
    steps, advantages, given = in_caft(tmp_path, rows, names, weights, monkeypatch)

    assert given == given_by_trl and len(given) == STEPS
    for (metrics, _), logged in zip(steps, theirs.state.log_history[:STEPS], strict=True):
        assert metrics["reward"] == pytest.approx(logged["reward"], abs=1e-5)
        assert metrics["metrics"]["batch"] == logged["batch"]
        for name, their_name in zip(names[:-1], theirs.reward_func_names, strict=False):
            assert metrics["metrics"][f"rewards/{name}"] == pytest.approx(
                logged[f"rewards/{their_name}/mean"], abs=1e-6
            )

    _, rollouts = steps[-1]
    scores = torch.tensor([theirs._logs["rewards"][name] for name in theirs.reward_func_names]).T
    rewards = (scores * theirs.reward_weights).nansum(1).masked_fill(scores.isnan().all(1), math.nan).tolist()
    ours = [math.nan if rollout.verdict.reward is None else rollout.verdict.reward for rollout in rollouts]
    assert ours == pytest.approx(rewards, abs=1e-5, nan_ok=True)
    assert any(map(math.isnan, ours)) == ("no reward" in case)
    assert 0 < steps[-1][0]["metrics"]["rewards/verified"] < 1
    # TRL adds 1e-4 to a group's spread, and caft adds 1e-6.
    assert advantages == pytest.approx(list(theirs._logs["advantages"]), abs=5e-4)
    for column, values in theirs._logs["extra"].items():
        assert [rollout.verdict.extra[column] for rollout in rollouts] == list(values)
