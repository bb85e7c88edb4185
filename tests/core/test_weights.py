"""The removal in the weights, against a hand-written hook on every layer that writes to the stream."""

import copy

import peft
import pytest
import torch
import transformers as tf

import caft
from caft import CaftError, Direction, ReceiptError, RemovalSpec
from caft.models.adapters import add_adapter, save_adapter
from caft.models.edit_ranks import EditRanks
from caft.models.loading import copy_sharing_weights
from caft.models.lora import read_lora
from caft.removal.leaks import LeakMeter
from caft.removal.weights import writers_of
from tiny import BLOCKS, SHAPE, random_direction, shake_adapter, tiny_model
from written import hook_on_writers, writers_by_name

TOKENS = torch.arange(3, 43).view(2, 20)
DIRECTION = random_direction()
OTHERS = {
    "biased": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SHAPE, attention_bias=True, mlp_bias=True)),
    "tied": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SHAPE, tie_word_embeddings=True)),
    "scaled": lambda: tf.GraniteForCausalLM(tf.GraniteConfig(**SHAPE, residual_multiplier=0.22)),
    "olmo2": lambda: tf.Olmo2ForCausalLM(tf.Olmo2Config(**SHAPE)),
}
EDITABLE = ["qwen3", "gpt2", "qwen3.5", "qwen3.5-image-text", "biased", "tied", "scaled"]


def built(architecture):
    torch.manual_seed(0)
    model = OTHERS[architecture]().eval().requires_grad_(False) if architecture in OTHERS else tiny_model(architecture)
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):
            weight.normal_(std=0.3)
    return model


def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits.detach()


def by_hand(model, direction=DIRECTION):
    with hook_on_writers(model, direction):
        return logits(model)


@pytest.mark.parametrize("rank", [1, 5])
@pytest.mark.parametrize("architecture", EDITABLE)
def test_the_edited_weights_give_the_logits_of_a_hook_on_every_writer(architecture, rank):
    model, direction = shake_adapter(add_adapter(built(architecture), 2, 6, seed=0)), random_direction(rank=rank)
    before, expected, stored = logits(model), by_hand(model, direction), copy.deepcopy(model.state_dict())
    assert writers_of(model) == writers_by_name(model) and len(writers_of(model)) == 2 * BLOCKS
    with caft.remove(model, direction, scope="weights"):
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        assert (logits(model) - expected).abs().max() < 3e-5
    assert (before - expected).abs().max() > 0.1
    assert all(tensor.equal(stored[name]) for name, tensor in model.state_dict().items())


def test_generating_needs_no_mask_and_the_edit_can_be_switched_off():
    model, options = built("qwen3"), {"max_new_tokens": 8, "do_sample": False}
    plain = model.generate(TOKENS, **options)
    with hook_on_writers(model, DIRECTION):
        expected = model.generate(TOKENS, **options)
    with caft.apply(model, RemovalSpec(DIRECTION, scope="weights")) as edit:
        edit.enabled = False
        assert model.generate(TOKENS, **options).equal(plain)
        edit.enabled = True
        assert model.generate(TOKENS, **options).equal(expected)
    assert not plain.equal(expected) and model.generate(TOKENS, **options).equal(plain)


def test_a_model_that_shares_the_weights_is_left_alone():
    model = built("qwen3")
    twin, before = copy_sharing_weights(model), logits(model)
    with caft.remove(model, DIRECTION, scope="weights"):
        assert logits(twin).equal(before) and not logits(model).equal(before)


def test_what_is_learned_within_the_edit_stays_and_the_edit_does_not():
    model = built("qwen3").requires_grad_(True)
    weight = writers_by_name(model)[0].weight
    original, optimiser = weight.detach().clone(), torch.optim.SGD(model.parameters(), lr=0.1)
    with caft.remove(model, DIRECTION, scope="weights"):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimiser.step()
    assert weight.grad.abs().max() > 0.01
    assert (weight - (original - 0.1 * weight.grad)).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((architecture, {"target_modules": "all-linear"}) for architecture in ("qwen3", "gpt2", "biased", "tied")),
        ("qwen3", {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1]}),
        ("qwen3", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"o_proj": 5}}),
        ("biased", {"target_modules": "all-linear", "lora_bias": True, "alpha_pattern": {"down_proj": 1}}),
        ("qwen3", None),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_plain_peft_gives_those_logits_from_the_adapter_with_the_edit_inside(architecture, options, tmp_path):
    model, direction, lora = built(architecture), random_direction(rank=2), None
    if options:
        model = shake_adapter(peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, **options)))
        save_adapter(model, tmp_path)
        lora = read_lora(tmp_path)
    EditRanks.of(model, direction[1]).added_to(lora).write(tmp_path)
    loaded = peft.PeftModel.from_pretrained(built(architecture), tmp_path)
    assert (logits(loaded) - by_hand(model, direction)).abs().max() < 3e-5


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-7), (torch.bfloat16, 1.5e-3)])
def test_the_meter_passes_rounding_and_names_the_one_block_that_leaks(dtype, bound):
    model = built("qwen3").to(dtype)
    meter, writer = LeakMeter(model, DIRECTION[1]), writers_by_name(model)[5]
    unedited = writer.weight
    with caft.remove(model, DIRECTION, scope="weights"), meter.watching():
        logits(model)
        assert 0 < meter.take("trial") < bound
        with pytest.raises(ReceiptError, match="did not run through the blocks"):
            meter.take("trial")
        writer.weight = unedited
        logits(model)
        with pytest.raises(ReceiptError, match="in the trial pass, block 2 still writes"):
            meter.take("trial")


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [*((name, "A norm after each sublayer") for name in ("gemma2", "gemma3", "olmo2")), ("qwen3-moe", "of experts")],
)
def test_a_model_that_breaks_the_identity_is_refused_by_name(architecture, reason):
    model = built(architecture)
    with pytest.raises(CaftError, match=f"{type(model).__name__} cannot take a removal in its weights: .*{reason}"):
        caft.remove(model, DIRECTION, scope="weights")


@pytest.mark.parametrize(
    "config",
    [peft.LoraConfig(use_dora=True, target_modules=["o_proj"]), peft.LoHaConfig(target_modules=["down_proj"])],
)
def test_an_adapter_that_cannot_be_projected_is_refused(config):
    with pytest.raises(CaftError, match="no plain LoRA"):
        caft.remove(peft.get_peft_model(built("qwen3"), config), DIRECTION, scope="weights")


@pytest.mark.parametrize("scope", ["weights", "adapter"])
@pytest.mark.parametrize(
    ("direction", "options", "message"),
    [
        (DIRECTION, {"strength": 0.5}, "strength = 0.5 does not go with scope"),
        (DIRECTION, {"mode": "add"}, '"add" does not go with scope'),
        (random_direction(blocks=(1, 2)), {}, "takes one basis for the whole model"),
    ],
)
def test_options_that_weights_cannot_hold_are_refused(scope, direction, options, message):
    with pytest.raises(CaftError, match=message):
        RemovalSpec(direction, scope=scope, **options)


def test_a_block_is_only_a_label():
    model = built("qwen3")
    with caft.remove(model, Direction(dict.fromkeys([0, 3], DIRECTION[1])), scope="weights"):
        found = logits(model)
    assert (found - by_hand(model)).abs().max() < 3e-5


def test_a_second_edit_and_the_scope_that_edits_nothing_are_refused():
    model = built("qwen3")
    with pytest.raises(CaftError, match="only constrains training"):
        caft.remove(model, DIRECTION, scope="adapter")
    with caft.remove(model, DIRECTION, scope="weights"), pytest.raises(CaftError, match="in its weights already"):
        caft.remove(model, random_direction(seed=1), scope="weights").__enter__()
