"""Architectures that once went wrong. experiments/sweep_architectures.py tries them all, in the same way."""

import runpy
from pathlib import Path

import pytest
import torch

import caft
from caft import CaftError
from caft.engines.local import decoders
from caft.models.fast.network import Network
from caft.removal.hook import Hook
from caft.training.environments import Environments
from caft_experiments import Study
from caft_experiments.runner.running import dry_run
from tiny import VOCABULARY, byte_tokenizer, random_direction, tiny_model

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "sweep_architectures.py"))


@pytest.mark.parametrize(
    ("model_type", "outcome", "reason"),
    [
        ("llama", "matches, fast path", ""),
        ("phimoe", "matches, fast path", ""),
        ("deepseek_v3", "matches, plain path", ""),
        ("mamba", "matches, plain path", ""),
        ("gemma3n_text", "refused", "Gemma3nForCausalLM cannot take a removal"),
        ("rwkv", "refused", "cannot sample from RwkvForCausalLM"),
        ("xlnet", "refused", "cannot run XLNetLMHeadModel"),
    ],
)
def test_a_model_matches_the_hand_written_hook_or_is_refused_by_name(model_type, outcome, reason):
    found, detail = SWEEP["outcome_of"](model_type)
    assert found == outcome and reason in detail, detail


def test_a_fast_sampler_that_fails_its_trial_gives_way_to_the_plain_one(monkeypatch):
    monkeypatch.setattr(decoders.SharingDecoder, "_inherit_caches", lambda *_: None)
    with pytest.warns(UserWarning, match="slow path, because its blocks cannot go on from keys and values"):
        assert SWEEP["outcome_of"]("llama")[0].startswith("matches")


def test_no_trial_rests_on_the_special_tokens_at_the_ends_of_a_vocabulary():
    """SmolLM2 with a trained adapter was once refused for how it rounds on its first eight tokens."""

    def round_special_tokens_badly(_module, args, embeddings):
        is_special = (args[0] < 32) | (args[0] >= VOCABULARY - 32)
        return embeddings + 0.01 * is_special[..., None] * torch.randn_like(embeddings)

    model = tiny_model("llama")
    model.get_input_embeddings().register_forward_hook(round_special_tokens_badly)

    network, no_removal = Network(model), Hook(model, None)
    assert network.shares(16) and network.head.weight is not None
    with torch.inference_mode():
        assert decoders.decodes_right(decoders.SharingDecoder(network, no_removal, 2, 4), network)
        assert decoders.decodes_right(decoders.PlainDecoder(network, no_removal), network)


def test_several_streams_are_refused_by_the_hook_and_before_a_study_trains_anything(tmp_path):
    model, direction = SWEEP["tiny_model"]("gemma3n_text"), random_direction(width=SWEEP["WIDTH"])
    with pytest.raises(CaftError, match="not one residual stream"), caft.remove(model, direction):
        model.generate(input_ids=torch.ones(4, 4, dtype=torch.long), max_new_tokens=1)

    model.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    arms = {"baseline": {}, "joint": {"direction": "joint"}}
    study = Study(model={"name": str(tmp_path / "model")}, arms=arms, source={"seeds": [9]})
    with pytest.raises(CaftError, match="Gemma3nForCausalLM cannot take a removal"), Environments() as environments:
        dry_run(study, tmp_path / "out", environments)
