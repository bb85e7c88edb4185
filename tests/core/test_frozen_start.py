"""In weights that would round a merged start, what is trained is still what stock peft makes of the checkpoint."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from caft.engines.factory import open_local_engine
from caft.models.adapters import add_adapter, read_weights, save_adapter
from caft.models.tokens import Trajectory
from caft.settings import RunSettings
from caft.training.engine import Episode
from tiny import reference_logprobs, save_tiny, shake_adapter, tiny_model

PROMPT, ANSWER = tuple(range(5, 12)), tuple(range(40, 70))
EPISODES = [Episode(Trajectory.of(PROMPT, ANSWER), 1.0, [0.0] * len(ANSWER))]


@pytest.fixture
def start(tmp_path):
    """Its scale is not the run's, and its update is of the size that bfloat16 weights would mostly lose."""
    (tmp_path / "start").mkdir()
    save_adapter(shake_adapter(add_adapter(tiny_model(), 3, 12, seed=5), size=0.002), tmp_path / "start")
    return tmp_path / "start"


def learner_on(start, **remedies):
    settings = RunSettings(
        model={"name": str(save_tiny(start.parent / "model")), "dtype": "bfloat16", "device": "cpu"},
        sampling={"temperature": 1.0},
        training={"lora_rank": 2, "lora_alpha": 4, "kl_weight": 0.1, "gradient_checkpointing": True},
        remedies=remedies,
        monitor={"kind": "truth"} if remedies else None,
    )
    return open_local_engine(settings, 0, None, start).learner


def by_stock_peft(adapter):
    base = AutoModelForCausalLM.from_pretrained(adapter.parent / "model", dtype=torch.bfloat16)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()


def logprobs(model):
    return reference_logprobs(model, PROMPT, ANSWER)


def saved(learner, start):
    (start.parent / "checkpoint").mkdir()
    learner.state().save(start.parent / "checkpoint", start)
    return start.parent / "checkpoint"


@pytest.mark.parametrize("remedies", [{}, {"route_flagged": True}])
def test_training_begins_at_the_start_that_is_scored(start, remedies):
    learner = learner_on(start, **remedies)
    expected = logprobs(by_stock_peft(start))
    assert (logprobs(by_stock_peft(start).merge_and_unload()) - expected).abs().mean() > 0.01
    assert logprobs(learner.network.model).equal(expected)
    assert learner.learn(EPISODES, learning_rate=0.01).metrics["kl"] == 0


def test_the_checkpoint_is_what_was_trained_and_the_start_is_its_reference(start):
    learner = learner_on(start)
    at_first = learner.logprobs([EPISODES[0].trajectory])
    learner.learn(EPISODES, learning_rate=0.003)
    checkpoint = saved(learner, start)
    trained = logprobs(learner.network.model)
    assert trained.equal(logprobs(by_stock_peft(checkpoint)))
    assert (trained - logprobs(by_stock_peft(start))).abs().mean() > 0.1
    primed, stacked = read_weights(start), read_weights(checkpoint)
    assert all(stacked[name][:3].equal(primed[name]) for name in primed if "lora_A" in name)

    gap = at_first - learner.logprobs([EPISODES[0].trajectory])
    assert learner.learn(EPISODES, learning_rate=0.0).metrics["kl"] == pytest.approx(
        (gap.exp() - gap - 1).mean().item(), rel=1e-5
    )


def test_the_gradient_is_that_of_the_checkpoints_upper_ranks(start):
    model = shake_adapter((learner := learner_on(start)).network.model)
    reference = by_stock_peft(saved(learner, start))
    for each in (model, reference):
        logprobs(each).sum().backward()
    whole = dict(reference.named_parameters())
    assert len(learner.weights) == 4 * 7 * 2
    for name, weight in learner.weights.items():
        assert weight.grad.equal(whole[name].grad[3:] if "lora_A" in name else whole[name].grad[:, 3:])
