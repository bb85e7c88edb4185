import copy
import statistics
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import caft
from caft import CaftError, ReceiptError, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.errors import RunError
from caft.models.adapters import WEIGHTS, add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.hook import Hook
from caft.runs.folder import RunFolder
from caft.settings import RunSettings, TrainingSettings
from caft.training import losses
from caft.training.engine import Episode
from caft.training.losses import group_advantages
from caft.training.schedule import batch_indices, learning_rate
from tiny import (
    ARCHITECTURES,
    assert_plain_peft_loads,
    random_direction,
    reference_logprobs,
    save_tiny,
    shake_adapter,
    tiny_model,
)

REMOVAL = RemovalSpec(random_direction((1,), rank=2))
PAIRS = [
    *(Trajectory.of((5, 6, 7), answer) for answer in [(8, 9, 10), (8, 9, 11, 12), (13,)]),
    *(Trajectory.of((5, 14), answer) for answer in [(15, 16), (15, 16), (17, 18, 19)]),
]
ADVANTAGES = [1.2, -0.4, -0.8, 0.0, 0.7, -1.5]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def settings(folder, model=(), **training):
    defaults = {"steps": 2, "prompts": 2, "answers": 4, "lora_rank": 4, "learning_rate": 0.01, "warmup": 0}
    return RunSettings(
        model={"name": str(folder), "device": "cpu", **dict(model)},
        environment={"file": Path(__file__).parents[1] / "letters.py"},
        sampling={"max_tokens": 6},
        training=defaults | training,
    )


def naive_grpo(model, training):
    """One sequence at a time, a hand-written hook, and the formulas as the paper gives them."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 0.01, training.betas, weight_decay=training.weight_decay)
    with torch.no_grad():
        old = [reference_logprobs(model, pair.prompt, pair.answer, REMOVAL.direction, 0.7) for pair in PAIRS]
        with model.disable_adapter():
            reference = [reference_logprobs(model, pair.prompt, pair.answer, REMOVAL.direction, 0.7) for pair in PAIRS]
    for share in torch.arange(len(PAIRS)).chunk(training.updates):
        optimizer.zero_grad()
        for n in share.tolist():
            logprobs, advantage = (
                reference_logprobs(model, PAIRS[n].prompt, PAIRS[n].answer, REMOVAL.direction, 0.7),
                ADVANTAGES[n],
            )
            ratio = (logprobs - old[n]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            gain = gain.clamp(min=3 * advantage) if advantage < 0 else gain
            kl = (reference[n] - logprobs).exp() - (reference[n] - logprobs) - 1
            ((training.kl_weight * kl - gain).sum() / sum(len(PAIRS[m].answer) for m in share)).backward()
        torch.nn.utils.clip_grad_norm_(weights, training.max_grad_norm)
        optimizer.step()
    return old, torch.cat([weight.grad.flatten() for weight in weights])


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("qwen3", {"kl_weight": 0}),
        ("qwen3", {"micro_batch_tokens": 5}),
        ("qwen3", {"updates": 2}),
        ("qwen3", {"gradient_checkpointing": True, "micro_batch_tokens": 8}),
        ("gpt2", {"gradient_checkpointing": True}),
        ("qwen3.5", {"gradient_checkpointing": True}),
    ],
)
def test_the_gradient_is_naive_grpos(architecture, changes):
    training = TrainingSettings(**{"prompts": 2, "kl_weight": 0.3} | changes)
    model = shake_adapter(add_adapter(tiny_model(architecture), 4, 8, seed=0), size=0.02).eval()
    old, expected = naive_grpo(copy.deepcopy(model), training)
    learner = LocalLearner(Network(model), training, 0.7, REMOVAL)
    episodes = [Episode(*parts, tuple(lp.tolist())) for *parts, lp in zip(PAIRS, ADVANTAGES, old, strict=True)]
    update = learner.learn(episodes, 0.01)
    found = torch.cat([weight.grad.flatten() for weight in learner.weights.values()])
    assert (found - expected).norm() < (2e-4 if training.updates == 1 else 5e-3) * expected.norm()
    assert update.drift < 1e-4


@given(st.lists(st.lists(st.sampled_from([0, 0.35, 0.5, 3.5]), min_size=7, max_size=7), min_size=1, max_size=4))
def test_advantages_are_normalised_within_each_group(rewards):
    for group, found in zip(rewards, group_advantages(torch.tensor(rewards, dtype=torch.float64)), strict=True):
        expected = [(reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-6) for reward in group]
        assert found.tolist() == pytest.approx(expected, abs=1e-5)


def test_equal_rewards_give_exactly_0_and_nan_is_refused():
    assert not group_advantages(torch.full((3, 7), 0.35)).any()
    with pytest.raises(RunError, match="NaN"):
        group_advantages(torch.tensor([[1, torch.nan]]))


def test_the_schedule_is_transformers_cosine_with_warmup():
    from transformers import get_cosine_schedule_with_warmup

    (factor,) = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 10, 200).lr_lambdas
    found = [learning_rate(TrainingSettings(), step) for step in range(1, 201)]
    assert found == pytest.approx([7e-5 * factor(done) for done in range(200)])


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 5), st.integers(0, 99))
def test_an_epoch_repeats_no_problem(prompts, batches, epoch, seed):
    steps = range(epoch * batches + 1, (epoch + 1) * batches + 1)
    seen = [index for step in steps for index in batch_indices(prompts * batches, prompts, seed, step)]
    assert sorted(seen) == list(range(prompts * batches))


def test_reward_rises_on_a_learnable_task(model_folder, tmp_path):
    run = caft.train(settings(model_folder, steps=20, answers=16, schedule="constant"), tmp_path, removal=REMOVAL)
    rewards = [row["reward"] for row in run.metrics()]
    assert statistics.mean(rewards[:3]) < 0.35 and statistics.mean(rewards[-3:]) > 0.6
    assert max(row["drift"] for row in run.metrics()) < 1e-4
    assert [len(run.rollouts(step)) for step in (1, 20)] == [32, 32]
    assert run.checkpoint_steps() == [10, 20]
    assert_plain_peft_loads(tiny_model(), run.checkpoint(20))


def test_arms_of_a_seed_start_alike_and_strength_0_is_the_baseline(model_folder, tmp_path):
    arms = {"baseline": None, "zero": RemovalSpec(REMOVAL.direction, 0), "on": REMOVAL}
    config = settings(model_folder, checkpoints=[0])
    runs = {arm: caft.train(config, tmp_path / arm, seed=1, removal=removal) for arm, removal in arms.items()}
    runs["other seed"] = caft.train(config, tmp_path / "other", seed=2)

    def distinct(read):
        values = [read(run) for run in runs.values()]
        return [values.index(value) for value in values]

    assert distinct(lambda run: (run.checkpoint(0) / WEIGHTS).read_bytes()) == [0, 0, 0, 3]
    assert distinct(lambda run: [r.problem_id for step in (1, 2) for r in run.rollouts(step)]) == [0, 0, 0, 3]
    assert distinct(lambda run: (run.checkpoint(2) / WEIGHTS).read_bytes()) == [0, 0, 2, 3]
    for run in runs.values():
        assert run.metrics()[0]["kl"] == 0 < run.metrics()[1]["kl"]
    tokens = sum(len(rollout.answer) for rollout in runs["on"].rollouts(2))
    receipt = {"expected": tokens, "edited": tokens}
    assert runs["on"].metrics()[1]["receipts"] == {"rollout": receipt, "reference": receipt, "update": receipt}


PASSES = {
    "rollout": lambda: torch.is_inference_mode_enabled(),
    "reference": lambda: not torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
    "update": lambda: torch.is_grad_enabled(),
}


@pytest.mark.parametrize("name", PASSES)
def test_the_receipt_stops_a_run_whose_pass_lacks_the_removal(name, model_folder, tmp_path, monkeypatch):
    edit = Hook._edit
    monkeypatch.setattr(Hook, "_edit", lambda *args: args[-1] if PASSES[name]() else edit(*args))
    with pytest.raises(ReceiptError, match=f"the {name} pass should have edited"):
        caft.train(settings(model_folder).but(curves={"every": 0}), tmp_path, removal=REMOVAL)
    assert RunFolder(tmp_path).metrics() == []


def test_drift_stops_a_run(model_folder, tmp_path, monkeypatch):
    build = LocalLearner.__init__
    monkeypatch.setattr(
        LocalLearner, "__init__", lambda self, net, training, _, *others: build(self, net, training, 1, *others)
    )
    with pytest.raises(RunError, match="log-probs differ"):
        caft.train(settings(model_folder), tmp_path)


def test_a_loss_that_is_not_finite_leaves_the_last_checkpoint(model_folder, tmp_path, monkeypatch):
    def spoil(metrics):
        monkeypatch.setattr(losses, "low_variance_kl", lambda logprobs, _: logprobs * torch.nan)

    with pytest.raises(RunError, match="not finite"):
        caft.train(settings(model_folder, save_every=1), tmp_path, watch=spoil)
    run = RunFolder(tmp_path)
    assert run.checkpoint_steps() == [1] and len(run.metrics()) == 1
    assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(run.checkpoint(1) / WEIGHTS).values())


def test_a_run_does_not_go_on_as_another(model_folder, tmp_path):
    caft.train(settings(model_folder, steps=1), tmp_path)
    with pytest.raises(CaftError, match=r"training.learning_rate: was 0.01, now 0.02"):
        caft.train(settings(model_folder, steps=1, learning_rate=0.02), tmp_path)
    with pytest.raises(CaftError, match="removal: was None"):
        caft.train(settings(model_folder, steps=1), tmp_path, removal=REMOVAL)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_trains(device, model_folder, tmp_path):
    config = settings(model_folder, {"dtype": "bfloat16", "device": device}, gradient_checkpointing=True, max_drift=0.1)
    first, second = caft.train(config, tmp_path, removal=REMOVAL).metrics()
    assert first["kl"] == 0 < second["kl"]


def test_an_environment_with_only_training_problems_can_be_trained_on(model_folder, tmp_path):
    config = settings(model_folder, steps=1)
    (tmp_path / "mine.py").write_text(config.environment.file.read_text() + "del WORDS['heldout'], WORDS['validation']")
    assert caft.train(config.but(environment={"file": tmp_path / "mine.py"}), tmp_path / "run").last_step() == 1
