"""Whatever peft loads gives peft's logits in loading, sampling and merging, or is refused by name."""

import peft
import pytest
import safetensors.torch
import torch
import transformers as tf

import caft
from caft import CaftError
from caft.engines.local.sampler import LocalSampler
from caft.models import adapters
from caft.models.adapters import WEIGHTS, load_adapter
from caft.models.fast.network import Network
from caft.models.loading import adapted_copy
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request
from caft_experiments.export import export_merged
from tiny import SHAPE, VOCABULARY, byte_tokenizer, reference_logprobs, tiny_model

PROMPT = (5, 6, 7, 8, 9)
QV = {"target_modules": ["q_proj", "v_proj"], "r": 2}
CONFIGS = {
    "DoRA": lambda: peft.LoraConfig(**QV, use_dora=True),
    "rsLoRA with patterns": lambda: peft.LoraConfig(**QV, use_rslora=True, rank_pattern={"1.self_attn.q_proj": 4}),
    "PiSSA": lambda: peft.LoraConfig(**QV, init_lora_weights="pissa"),
    "on the head": lambda: peft.LoraConfig(target_modules=["q_proj", "lm_head"]),
    "on the embeddings": lambda: peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]),
    "with whole modules": lambda: peft.LoraConfig(**QV, modules_to_save=["embed_tokens", "input_layernorm"]),
    "with a whole head": lambda: peft.LoraConfig(**QV, modules_to_save=["lm_head"]),
    "with trained tokens": lambda: peft.LoraConfig(**QV, trainable_token_indices=[0, 7]),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "LoKr": lambda: peft.LoKrConfig(**QV),
    "VeRA": lambda: peft.VeraConfig(**QV),
}


def saved_base(folder, model=None):
    torch.manual_seed(0)
    model = model or tf.Qwen3ForCausalLM(tf.Qwen3Config(**SHAPE, tie_word_embeddings=True)).eval()
    model.save_pretrained(folder / "base")
    byte_tokenizer().save_pretrained(folder / "base")
    return tf.AutoModelForCausalLM.from_pretrained(folder / "base")


def save_trained(model, config, folder, **options):
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder / "adapter", **options)
    return adapted.eval()


def logits(model, tokens=PROMPT):
    return model(input_ids=torch.tensor([tokens])).logits.detach()


def assert_acts_as(theirs, folder, tokens=PROMPT):
    plain = tf.AutoModelForCausalLM.from_pretrained(folder / "base")
    assert (logits(theirs)[..., :VOCABULARY] - logits(plain)).abs().max() > 0.05
    ours, _ = caft.load_model(folder / "base", folder / "adapter")
    torch.testing.assert_close(logits(ours, tokens), logits(theirs, tokens), atol=1e-5, rtol=0)

    groups = {}
    settings = SamplingSettings(temperature=1, top_p=1, max_tokens=4)
    LocalSampler(Network(ours)).sample([Request(tokens, (1, 2))], settings, None, groups.__setitem__)
    for sample in groups[0]:
        assert sample.logprobs == pytest.approx(reference_logprobs(theirs, tokens, sample.tokens).tolist(), abs=2e-5)

    export_merged(folder / "adapter", folder / "merged", model=str(folder / "base"))
    merged = tf.AutoModelForCausalLM.from_pretrained(folder / "merged")
    torch.testing.assert_close(logits(merged, tokens), logits(theirs, tokens), atol=5e-5, rtol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_on_a_model_with_tied_embeddings(kind, tmp_path):
    save_trained(saved_base(tmp_path), CONFIGS[kind](), tmp_path)
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before = logits(base)
    adapted_copy(base, tmp_path / "adapter")
    assert logits(base).equal(before)
    assert_acts_as(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), tmp_path)


@pytest.mark.parametrize("how", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [275]}])
def test_an_adapter_with_new_tokens(how, tmp_path):
    base, tokenizer = saved_base(tmp_path), byte_tokenizer()
    tokenizer.add_tokens([f"<new {n}>" for n in range(19)])
    base.resize_token_embeddings(len(tokenizer))
    theirs = save_trained(base, peft.LoraConfig(**QV, **how), tmp_path, save_embedding_layers=True)
    settings = RunSettings(model={"name": str(tmp_path / "base")}, sampling={"max_tokens": 2})
    with pytest.raises(CaftError, match="has new tokens, and no tokenizer that knows them"):
        caft.generate(settings, "Hi", tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert_acts_as(theirs, tmp_path, (*PROMPT, 275))
    for _, loaded in (caft.load_model(tmp_path / "base", tmp_path / "adapter"), caft.load_model(tmp_path / "merged")):
        assert loaded.encode("<new 18>") == [275]


def test_an_adapter_for_each_expert(tmp_path):
    base = saved_base(tmp_path, tiny_model("qwen3-moe"))
    sizes = {"gate_proj": (32, 16), "up_proj": (32, 16), "down_proj": (16, 32)}
    peft.LoraConfig(r=2, target_modules=list(sizes), task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    tensors = {}
    for block, expert, (part, (inputs, outputs)) in (
        (b, e, s) for b in range(4) for e in range(4) for s in sizes.items()
    ):
        key = f"base_model.model.model.layers.{block}.mlp.experts.{expert}.{part}"
        tensors[f"{key}.lora_A.weight"] = 0.1 * torch.randn(2, inputs)
        tensors[f"{key}.lora_B.weight"] = 0.1 * torch.randn(outputs, 2)
    safetensors.torch.save_file(tensors, tmp_path / "adapter" / WEIGHTS)
    assert_acts_as(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), tmp_path)


@pytest.mark.parametrize("to_text", [True, False])
def test_the_names_in_a_config_cross_between_classes_with_its_tensors(to_text, tmp_path):
    models = [tiny_model("qwen3.5-image-text"), tiny_model("qwen3.5")]
    models[1].model.load_state_dict(models[0].model.language_model.state_dict())
    models[1].lm_head.load_state_dict(models[0].lm_head.state_dict())
    source, destination = models if to_text else models[::-1]
    layers = "model.language_model.layers" if to_text else "model.layers"
    patterns = {"alpha_pattern": {f"^{layers}.1.self_attn.q_proj": 64}, "rank_pattern": {rf"{layers}.\d.*.v_proj": 3}}
    theirs = save_trained(
        source, peft.LoraConfig(**QV, **patterns, modules_to_save=[f"{layers}.0.mlp.up_proj"]), tmp_path
    )
    torch.testing.assert_close(
        logits(load_adapter(destination, tmp_path / "adapter")), logits(theirs), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.LoraConfig(**QV, alora_invocation_tokens=[9], task_type="CAUSAL_LM"), "activated LoRA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuning adapter"),
    ],
)
def test_an_adapter_that_acts_by_position_is_refused_by_name(config, name, tmp_path):
    save_trained(saved_base(tmp_path), config, tmp_path)
    with pytest.raises(CaftError, match=name):
        caft.generate(RunSettings(model={"name": str(tmp_path / "base")}), "Hi", tmp_path / "adapter")
    with pytest.raises(CaftError, match=name):
        export_merged(tmp_path / "adapter", tmp_path / "merged", model=str(tmp_path / "base"))


def test_a_merge_that_changes_the_logits_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    save_trained(saved_base(tmp_path), CONFIGS["on the head"](), tmp_path)
    monkeypatch.setattr(adapters, "_untie_if_adapted", lambda model: None)
    with pytest.raises(CaftError, match="logits would be off by up to"):
        export_merged(tmp_path / "adapter", tmp_path / "merged", model=str(tmp_path / "base"))
    assert not (tmp_path / "merged").exists()
