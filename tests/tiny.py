"""Tiny random models of real architectures, and the references that the tests hold our code against."""

from contextlib import contextmanager

import peft
import safetensors.torch
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from caft import Direction
from caft.models.adapters import WEIGHTS

VOCABULARY, WIDTH, BLOCKS, END = 272, 32, 4, 256
IDS = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
SHAPE = IDS | {
    "hidden_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.15,
}
HYBRID = SHAPE | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
WINDOWED = SHAPE | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
VISION = {"hidden_size": 16, "intermediate_size": 16}

ARCHITECTURES = {
    "qwen3": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**SHAPE)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SHAPE)),
    "gemma3": lambda: tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**WINDOWED)),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(n_embd=WIDTH, n_layer=BLOCKS, n_head=4, initializer_range=0.15, **IDS)
    ),
    "qwen3-moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(**SHAPE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    ),
    "qwen3.5": lambda: tf.Qwen3_5ForCausalLM(tf.Qwen3_5TextConfig(**HYBRID)),
    "qwen3.5-image-text": lambda: tf.Qwen3_5ForConditionalGeneration(
        tf.Qwen3_5Config(
            text_config=HYBRID, vision_config=VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": WIDTH}
        )
    ),
    "gemma3-image-text": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(
            text_config=WINDOWED,
            vision_config=VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8},
            mm_tokens_per_image=4,
        )
    ),
    "gemma2": lambda: tf.Gemma2ForCausalLM(tf.Gemma2Config(**WINDOWED, final_logit_softcapping=2.0)),
}


def tiny_model(architecture="qwen3", seed=0):
    torch.manual_seed(seed)
    return ARCHITECTURES[architecture]().eval().requires_grad_(False)


def byte_tokenizer():
    """One token a byte, and one that ends an answer and pads."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    template = "{% for m in messages %}{{ '>' if m.role == 'assistant' }}{{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}>{% endif %}"
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>", padding_side="left", chat_template=template
    )


def save_tiny(folder, architecture="qwen3"):
    tiny_model(architecture).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def random_direction(blocks=(1,), rank=1, seed=0, width=WIDTH):
    generator = torch.Generator().manual_seed(seed)
    return Direction({block: torch.randn(width, rank, generator=generator) for block in blocks})


def shake_adapter(model, seed=0, size=0.05):
    """A fresh adapter does nothing. Make it do something."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data = size * torch.randn(weight.shape, generator=generator).to(weight)
    return model


def assert_plain_peft_loads(base, checkpoint):
    """peft only warns of tensors that it misses, so see that every one has landed, and that they do something."""
    tokens = torch.arange(3, 9)[None]
    before = base(input_ids=tokens).logits
    model = peft.PeftModel.from_pretrained(base, checkpoint)
    saved, loaded = safetensors.torch.load_file(checkpoint / WEIGHTS), peft.get_peft_model_state_dict(model)
    assert saved.keys() == loaded.keys() and all(saved[name].equal(loaded[name]) for name in saved)
    assert (model(input_ids=tokens).logits - before).abs().max() > 0.01


def blocks_by_name(model):
    (blocks,) = [
        module
        for name, module in model.named_modules()
        if name.endswith((".layers", ".h")) and "vis" not in name and isinstance(module, torch.nn.ModuleList)
    ]
    return blocks


@contextmanager
def hand_hook(model, direction, start, strength=1.0):
    """The removal written out by hand, in float64, for one unpadded sequence: from position `start` on."""

    def hook_for(q):
        def hook(module, args, output):
            h = output[0] if isinstance(output, tuple) else output
            tail = h[:, start:].double()
            h = torch.cat([h[:, :start], (tail - strength * tail @ q @ q.T).to(h.dtype)], 1)
            return (h, *output[1:]) if isinstance(output, tuple) else h

        return hook

    blocks = direction.blocks if direction else []
    hooks = [
        blocks_by_name(model)[b].register_forward_hook(hook_for(direction[b].double().to(model.device))) for b in blocks
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def reference_logits(model, prompt, answer, direction=None, strength=1.0, scope="response"):
    """[answer tokens, vocabulary], by one plain forward pass under the hand-written hook."""
    with hand_hook(model, direction, len(prompt) - 1 if scope == "response" else 0, strength):
        logits = model(input_ids=torch.tensor([[*prompt, *answer]], device=model.device), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].float()


def reference_logprobs(model, prompt, answer, direction=None, temperature=1.0, **options):
    logits = reference_logits(model, prompt, answer, direction, **options)
    return (logits / temperature).log_softmax(-1)[range(len(answer)), list(answer)]
