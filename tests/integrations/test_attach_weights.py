"""`caft.attach` under the scope `weights`, on transformers' own Trainer."""

import peft
import pytest
import torch
import transformers as tf

import by_hand
import caft
from attached import IN_WEIGHTS, PAIRS, RATE, STEPS, hooked, lora_model, plain_trainer, whole_model
from by_hand import apart, trained_weights
from caft import CaftError, ReceiptError
from caft.checkpoints import find_checkpoint
from caft.errors import CaftWarning
from tiny import random_direction, tiny_model
from written import most_written

TOKENS = torch.arange(3, 19)[None]
BUILDS = {"an adapter": lora_model, "all the weights": whole_model}
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01}
SAVING = {"save_strategy": "steps", "save_steps": 1}


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=TOKENS).logits


def frozen_of(model):
    return {name: weight.clone() for name, weight in model.named_parameters() if not weight.requires_grad}


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_the_update_is_that_of_a_hook_on_every_writer_and_the_edit_ends_with_the_block(build, tmp_path):
    trainer = plain_trainer(build(), tmp_path, gradient_checkpointing=True, **SAVING)
    before, frozen, attributes = trained_weights(trainer.model), frozen_of(trainer.model), {*vars(trainer)}
    with caft.attach(trainer, IN_WEIGHTS.direction, scope="weights"):
        assert {*vars(trainer)} > attributes
    assert {*vars(trainer)} == attributes and trained_weights(trainer.model).equal(before)

    with caft.attach(trainer, IN_WEIGHTS):
        trainer.train()
    theirs, without = (by_hand.train(model, None, [PAIRS] * STEPS, RATE)[0] for model in (hooked(build()), build()))
    ours = trained_weights(trainer.model)
    assert apart(ours, theirs, before) < 2e-5 and apart(ours, without, before) > 0.05
    assert all(weight.equal(frozen[name]) for name, weight in frozen_of(trainer.model).items())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_after_adams_steps_no_layer_writes_the_direction(build, dtype, limit, tmp_path):
    trainer = plain_trainer(build().to(dtype), tmp_path, max_steps=6, **ADAM)
    with caft.attach(trainer, IN_WEIGHTS) as attached:
        trainer.train()
        assert most_written(trainer.model, IN_WEIGHTS.direction, TOKENS) < limit
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in trainer.model.modules())
        with attached.paused():
            assert most_written(trainer.model, IN_WEIGHTS.direction, TOKENS) > 0.3
    assert len(attached.receipts) == 6 and all(0 < step["update"].leak < limit for step in attached.receipts)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_what_is_saved_is_the_shipped_model_with_the_edited_one_inside_it(build, tmp_path):
    trainer, folder = plain_trainer(build(), tmp_path, **ADAM | SAVING), tmp_path / "final"
    with caft.attach(trainer, IN_WEIGHTS):
        trainer.train()
        trainer.save_model(folder)
        on = logits_of(trainer.model)
    off = logits_of(trainer.model)
    assert (on - off).abs().max() > 0.3 and not (tmp_path / "checkpoint-2" / "on").exists()

    def base():
        return tiny_model() if build is lora_model else tf.AutoModelForCausalLM.from_pretrained(folder)

    for saved in (folder, tmp_path / "checkpoint-2"):
        assert caft.RemovalSpec.load(saved).describe() == IN_WEIGHTS.describe()
        if build is lora_model:
            assert find_checkpoint(saved).folder == saved
            shipped = peft.PeftModel.from_pretrained(tiny_model(), saved)
        else:
            shipped = tf.AutoModelForCausalLM.from_pretrained(saved)
        assert (logits_of(shipped) - off).abs().max() < 1e-5
    assert (logits_of(peft.PeftModel.from_pretrained(base(), folder / "on")) - on).abs().max() < 1e-5


def test_an_adapter_that_cannot_hold_the_edit_is_saved_all_the_same(tmp_path):
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    trainer = plain_trainer(peft.get_peft_model(tiny_model(), config), tmp_path)
    with caft.attach(trainer, IN_WEIGHTS), pytest.warns(CaftWarning, match="on was not written"):
        trainer.save_model()
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_run_resumes_as_if_unbroken_and_ends_on_its_best_checkpoint(build, tmp_path):
    def trained(folder=None, **options):
        trainer = plain_trainer(build(), tmp_path, max_steps=3, **ADAM | SAVING | options)
        with caft.attach(trainer, IN_WEIGHTS):
            trainer.train(resume_from_checkpoint=folder)
            assert most_written(trainer.model, IN_WEIGHTS.direction, TOKENS) < 1e-6
        return trained_weights(trainer.model)

    before, unbroken = trained_weights(build()), trained()
    assert apart(trained(str(tmp_path / "checkpoint-1")), unbroken, before) < 1e-5

    worst = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    data = {"eval_dataset": plain_trainer(build(), tmp_path).train_dataset}
    first = plain_trainer(build(), tmp_path / "first", max_steps=1, **ADAM)
    with caft.attach(first, IN_WEIGHTS):
        first.train()
    assert apart(trained(trainer_options=data, **worst), trained_weights(first.model), before) < 1e-5


def test_a_step_stops_if_anything_writes_the_direction_again(tmp_path):
    def stops(trainer, attached):
        before = trained_weights(trainer.model)
        with pytest.raises(ReceiptError, match=r"in the update pass, .* still writes along the removed direction"):
            trainer.train()
        assert trained_weights(trainer.model).equal(before) and not attached.receipts

    trainer = plain_trainer(lora_model(), tmp_path)
    with caft.attach(trainer, IN_WEIGHTS) as attached:
        with attached.paused():
            stops(trainer, attached)
        trainer.model.get_submodule("base_model.model.model.layers.3.mlp.down_proj").base_layer.weight.data[0] += 0.01
        stops(trainer, attached)
    with caft.attach(trainer := plain_trainer(lora_model(), tmp_path), IN_WEIGHTS) as attached:
        trainer.model = trainer.model_wrapped = lora_model()
        stops(trainer, attached)


def test_what_the_edit_cannot_reach_is_refused_by_name(tmp_path):
    def refusal(model, direction=IN_WEIGHTS.direction, flag=None, **options):
        trainer = plain_trainer(model, tmp_path)
        if flag:
            setattr(trainer, flag, True)  # Neither FSDP nor DeepSpeed starts without a GPU.
        with pytest.raises(CaftError) as caught:
            caft.attach(trainer, direction, **{"scope": "weights"} | options)
        return str(caught.value)

    assert "FSDP" in refusal(lora_model(), flag="is_fsdp_enabled")
    assert "DeepSpeed" in refusal(lora_model(), flag="is_deepspeed_enabled")
    assert "fade does not go with" in refusal(lora_model(), fade=0.3)
    assert "a control for a study" in refusal(lora_model(), scope="adapter")
    assert "width 8" in refusal(lora_model(), random_direction(width=8))
    assert "Gemma" in refusal(tiny_model("gemma3"))
    assert "DoRA" in refusal(
        peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["o_proj"], use_dora=True))
    )
