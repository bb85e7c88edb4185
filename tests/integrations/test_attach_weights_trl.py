"""The scope `weights` in TRL's real trainers, each against itself with a hand-written hook on every writer."""

import math
import zlib

import pytest
import torch

import caft
from attached import IN_WEIGHTS, OPTIONS, PROMPTS, grpo_trainer, hooked, lora_model, sft_trainer
from by_hand import apart, trained_weights
from caft import CaftError, ReceiptError
from tiny import byte_tokenizer, save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are (importing from|using) ")]

PREFERENCES = {"prompt": PROMPTS * 2, "chosen": ["a", "bb", "ccc", "dd"], "rejected": ["xx", "y", "zz", "www"]}
JUDGED = {"prompt": PROMPTS * 2, "completion": PREFERENCES["chosen"], "label": [True, False, False, True]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """TRL loads a separate reference model from the policy's folder."""
    return save_tiny(tmp_path_factory.mktemp("model"))


def reward(completions, **_):
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def trl_trainer(library, name, columns, model, out, trainer_options=None, **options):
    import datasets

    data, config = datasets.Dataset.from_dict(columns), getattr(library, f"{name}Config")(out, **OPTIONS | options)
    given = {"args": config, "train_dataset": data, "processing_class": byte_tokenizer()} | (trainer_options or {})
    return getattr(library, f"{name}Trainer")(model, **given)


def dpo(model, out, **options):
    import trl

    return trl_trainer(trl, "DPO", PREFERENCES, model, out, **options)


def kto(model, out, **options):
    import trl

    return trl_trainer(trl, "KTO", JUDGED, model, out, **options)


def rloo(model, out):
    import trl

    options = {"num_generations": 2, "max_completion_length": 6, "beta": 0.5}
    return trl_trainer(trl, "RLOO", {"prompt": PROMPTS}, model, out, {"reward_funcs": reward}, **options)


def online_dpo(model, out):
    from trl.experimental import online_dpo

    rewards = {"reward_funcs": reward}
    return trl_trainer(online_dpo, "OnlineDPO", {"prompt": PROMPTS * 2}, model, out, rewards, max_new_tokens=6)


def batching_grpo(model, out):
    cache = {"num_blocks": 16, "block_size": 32, "max_batch_tokens": 128, "seed": 0}
    options = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}
    return grpo_trainer(model, out, generation_kwargs=None, **options)


def synced_grpo(model, out):
    trainer = grpo_trainer(model, out, sync_ref_model=True, ref_model_sync_steps=1, save_strategy="steps", save_steps=1)
    trainer.ref_model.requires_grad_(False)
    return trainer


TRAINERS = {each.__name__: each for each in (sft_trainer, grpo_trainer, batching_grpo, rloo, dpo, kto, online_dpo)}
CASES = [(name, "an adapter") for name in TRAINERS] + [
    (name, "all the weights") for name in ("grpo_trainer", "synced_grpo", "dpo", "online_dpo")
]


def builder(trained, saved):
    return lora_model if trained == "an adapter" else lambda: caft.load_model(saved)[0].requires_grad_(True)


def with_hooks(trainer):
    for model in (trainer.model, getattr(trainer, "ref_model", None)):
        if model is not None:
            hooked(model)
    return trainer


def learned(trainer):
    torch.manual_seed(0)
    trainer.train()
    return trained_weights(trainer.model)


@pytest.mark.parametrize(("name", "trained"), CASES)
def test_each_samples_and_learns_as_with_a_hook_on_every_writer(name, trained, saved, tmp_path):
    """The adapter is no fresh one, so TRL keeps a copy of it as the reference. Otherwise that is a model of its own."""
    make, build = (TRAINERS | {"synced_grpo": synced_grpo})[name], builder(trained, saved)
    trainer, before = make(build(), tmp_path), trained_weights(build())
    with caft.attach(trainer, IN_WEIGHTS) as attached:
        learned(trainer)
    ours = trained_weights(trainer.model)
    assert apart(ours, learned(with_hooks(make(build(), tmp_path))), before) < 5e-5
    assert apart(ours, learned(make(build(), tmp_path)), before) > 0.05
    assert ("reference" in attached.receipts[-1]) == (trained == "all the weights" or name == "online_dpo")


@pytest.mark.parametrize("trained", ["an adapter", "all the weights"])
@pytest.mark.parametrize("make", [dpo, kto])
def test_precomputed_log_probs_are_taken_again_from_the_edited_start(make, trained, saved, tmp_path):
    import datasets

    build = builder(trained, saved)
    held_out = {"eval_dataset": {"held": datasets.Dataset.from_dict(PREFERENCES if make is dpo else JUDGED)}}
    trainer = make(build(), tmp_path, trainer_options=held_out, precompute_ref_log_probs=True)
    data, at_the_reference = trainer.train_dataset, pytest.approx(math.log(2) if make is dpo else 0.5, abs=1e-5)
    with caft.attach(trainer, IN_WEIGHTS) as attached:
        assert trainer.evaluate()["eval_held_loss"] == at_the_reference
        with attached.paused():
            assert trainer.evaluate()["eval_held_loss"] == at_the_reference
        learned(trainer)
    theirs = learned(with_hooks(make(build(), tmp_path)))
    assert apart(trained_weights(trainer.model), theirs, trained_weights(build())) < 5e-5
    assert trainer.train_dataset is data
    if trained == "all the weights":
        with pytest.raises(CaftError, match="kept no reference"), caft.attach(trainer, IN_WEIGHTS):
            pass


def test_grpo_resumes_with_its_reference_adapter_edited(tmp_path):
    tokens = torch.arange(3, 19)[None]
    for folder in (None, str(tmp_path / "checkpoint-1")):
        trainer = grpo_trainer(lora_model(), tmp_path, save_strategy="steps", save_steps=1)
        with caft.attach(trainer, IN_WEIGHTS):
            trainer.train(resume_from_checkpoint=folder)
            reference = trainer.model.eval()(input_ids=tokens, adapter_names=["ref"]).logits
        assert (reference - hooked(lora_model())(input_ids=tokens).logits).abs().max() < 1e-5


def test_a_reference_that_is_swapped_for_an_unedited_one_stops_the_step(saved, tmp_path):
    build = builder("all the weights", saved)
    trainer = grpo_trainer(build(), tmp_path)
    with pytest.raises(ReceiptError, match="in the reference pass"), caft.attach(trainer, IN_WEIGHTS):
        trainer.ref_model.load_state_dict(build().state_dict())
        trainer.train()


def test_4_bits_and_a_trainer_that_cannot_be_made_to_resend_are_refused(saved, tmp_path):
    import peft

    model = peft.get_peft_model(caft.load_model(saved, load_in_4bit=True)[0], peft.LoraConfig(task_type="CAUSAL_LM"))
    with pytest.raises(CaftError, match="4 bits"):
        caft.attach(sft_trainer(model, tmp_path), IN_WEIGHTS)
    trainer = sft_trainer(lora_model(), tmp_path)
    trainer.args.use_vllm = True  # GOLDTrainer is such an SFTTrainer, and cannot be built without vLLM.
    with pytest.raises(CaftError, match="cannot be made to send vLLM"):
        caft.attach(trainer, IN_WEIGHTS)
