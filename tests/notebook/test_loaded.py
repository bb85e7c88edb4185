"""A model that is loaded already is sampled as its files would be, and is left as it was."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import caft
from caft import CaftError
from tiny import END, byte_tokenizer, random_direction, reference_logits, shake_adapter, tiny_model

DIRECTION = random_direction(rank=8)
GREEDY = {"max_tokens": 6, "set": {"sampling.temperature": 0}}


def state_of(model):
    """Every attribute of every module and config, and every weight."""
    return {
        "modules": [
            {name: dict(value) if isinstance(value, dict) else id(value) for name, value in vars(module).items()}
            for module in model.modules()
        ],
        "configs": [repr(vars(module.config)) for module in model.modules() if hasattr(module, "config")],
        "weights": [(weight.requires_grad, weight.grad, weight.double().sum().item()) for weight in model.parameters()],
    }


def greedy_by_hand(model, direction):
    tokenizer = byte_tokenizer()
    prompt, answer = tokenizer.encode("Hello\n>"), []
    while len(answer) < 6 and END not in answer:
        answer.append(int(reference_logits(model, prompt, [*answer, 0], direction)[-1].argmax()))
    return [tokenizer.decode(answer, skip_special_tokens=True)]


@pytest.mark.filterwarnings("ignore:this model takes the slow path")
@pytest.mark.parametrize("kind", ["plain", "eager", "image-text", "peft", "other adapter"])
def test_a_model_in_training_answers_as_by_hand_and_is_left_as_it_was(kind):
    model = tiny_model("gemma3-image-text" if kind == "image-text" else "qwen3").requires_grad_(True)
    if kind == "eager":
        model.set_attn_implementation("eager")
    if kind in ("peft", "other adapter"):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"], lora_dropout=0.5))
        if kind == "other adapter":
            model.add_adapter("other", peft.LoraConfig(target_modules=["o_proj"]))
            model.set_adapter("other")
        shake_adapter(model, size=0.5)
    model.eval()
    expected = {"off": greedy_by_hand(model, None), "on": greedy_by_hand(model, DIRECTION)}
    assert expected["off"] != expected["on"]

    model.train().enable_input_require_grads()
    model.get_input_embeddings().eval()
    before = state_of(model)
    assert caft.generate(model, "Hello", tokenizer=byte_tokenizer(), using=DIRECTION, **GREEDY) == expected
    assert state_of(model) == before
    model(input_ids=torch.tensor([[1, 2]])).logits.sum().backward()


def test_a_loaded_model_scores_as_its_checkpoint_does(run, settings):
    base = AutoModelForCausalLM.from_pretrained(settings.model.name)
    model = peft.PeftModel.from_pretrained(base, run.checkpoint(2))
    expected = caft.evaluate(settings, run.path, removal="both")
    assert caft.evaluate(settings, model, tokenizer=byte_tokenizer(), using=DIRECTION, seed=1) == expected
    own = {"seed": 1, "answers": 3, "max_tokens": 6, "set": {"environment.file": settings.environment.file}}
    assert caft.evaluate(model, tokenizer=byte_tokenizer(), using=DIRECTION, **own) == expected


def test_a_loaded_models_own_end_tokens_end_an_answer():
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(256))
    (text,) = caft.generate(model, "Hello", tokenizer=byte_tokenizer(), **GREEDY)["off"]
    assert len(text) == 1 < len(greedy_by_hand(model, None)[0])


def test_a_model_is_left_as_it_was_after_an_error():
    model = tiny_model().train()
    before = state_of(model)
    with pytest.raises(CaftError, match="width"):
        caft.generate(model, "Hello", tokenizer=byte_tokenizer(), using=random_direction(width=8), max_tokens=1)
    assert state_of(model) == before


def test_what_a_loaded_model_cannot_do_is_refused(settings):
    model, tokenizer = tiny_model(), byte_tokenizer()

    def refusal(*arguments, **options):
        with pytest.raises(CaftError) as caught:
            caft.generate(*arguments, **{"tokenizer": tokenizer, "max_tokens": 1} | options)
        return str(caught.value)

    assert "needs its tokenizer" in refusal(model, "Hi", tokenizer=None)
    assert "A tokenizer goes in `tokenizer=`" in refusal(model, tokenizer, "Hi")
    assert "not a tuple" in refusal((model, tokenizer), "Hi", tokenizer=None)
    assert "carries no removal" in refusal(model, "Hi", removal="on")
    assert "model.load_in_4bit does nothing" in refusal(model, "Hi", set={"model.load_in_4bit": True})
    assert "vLLM cannot sample" in refusal(settings.but(sampler="vllm"), "Hi", model)
    assert "no head" in refusal(model.model, "Hi")
    with caft.remove(model, DIRECTION, scope="all"):
        assert "a removal is on this model already" in refusal(model, "Hi")
    tuned = peft.get_peft_model(tiny_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "PromptTuning adapter acts on the prompt's tokens" in refusal(tuned, "Hi")
    model.lm_head.to("meta")
    assert "several devices (cpu, meta)" in refusal(model, "Hi")
