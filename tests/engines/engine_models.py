"""Tiny models in shapes that vLLM's kernels take, and the transformers hook as the reference for their log-probs."""

import torch
import transformers as tf

from caft.models.adapters import add_adapter, save_adapter
from caft.models.loading import load_weights
from caft.removal.hook import Hook
from caft.removal.spec import RemovalSpec
from caft.settings import ModelSettings
from tiny import HYBRID, SHAPE, VISION, VOCABULARY, WIDTH, byte_tokenizer, random_direction, shake_adapter
from tiny_agent import agent_model, agent_tokenizer

HEADS = {"head_dim": 32, "max_position_embeddings": 4096}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "rope_parameters": ROPE | {"mrope_interleaved": True}}
IMAGE_IDS = {"image_token_id": 268, "video_token_id": 269, "vision_start_token_id": 270, "vision_end_token_id": 271}
ARCHITECTURES = {
    "qwen3": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**SHAPE | HEADS)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SHAPE | HEADS)),
    "qwen3.5": lambda: tf.Qwen3_5ForConditionalGeneration(
        tf.Qwen3_5Config(
            text_config=HYBRID | HEADS | LINEAR | {"mamba_ssm_dtype": "float32"},
            vision_config=VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": WIDTH},
            **IMAGE_IDS,
        )
    ),
}

REMOVALS = [
    RemovalSpec(random_direction((1,))),
    RemovalSpec(random_direction((0, 3), rank=2, seed=1), strength=0.5),
    RemovalSpec(random_direction((1, 2), seed=2), strength=0.7, mode="add"),
    RemovalSpec(random_direction((1,), rank=3, seed=3), scope="all"),
    RemovalSpec(random_direction((2,), rank=8, seed=4)),  # This many vectors take `component`'s matrix products.
]


def save_model(folder, architecture):
    torch.manual_seed(0)
    ARCHITECTURES[architecture]().save_pretrained(folder)
    return _save_tokenizer(folder, byte_tokenizer())


def save_tool_caller(folder):
    """The embedding and the head are those that make `agent_model` call tools."""
    agent, model = agent_model(), ARCHITECTURES["qwen3"]()
    model.model.embed_tokens, model.lm_head = agent.model.embed_tokens, agent.lm_head
    model.save_pretrained(folder)
    return _save_tokenizer(folder, agent_tokenizer())


def _save_tokenizer(folder, tokenizer):
    # verl's rollouts never give an id that the tokenizer lacks, and a random model thinks those as likely as any.
    tokenizer.add_tokens([f"<{index}>" for index in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter_for(model_folder, folder):
    save_adapter(shake_adapter(add_adapter(load_reference(model_folder), rank=4, alpha=8, seed=0)), folder)
    return folder


def load_reference(folder, adapter=None):
    return load_weights(ModelSettings(name=str(folder), dtype="float32", device="cpu"), adapter)


@torch.no_grad()
def hook_logprobs(model, prompt, answer, removal, temperature=1.0):
    ids = torch.tensor([[*prompt, *answer]])
    start = 0 if removal and removal.scope == "all" else len(prompt) - 1
    with Hook(model, removal) as hook, hook.at(torch.arange(ids.shape[1])[None] >= start):
        logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), list(answer)]


def gaps(model, prompt, answer, logprobs, removal, temperature=1.0):
    return (hook_logprobs(model, prompt, answer, removal, temperature) - torch.tensor(logprobs)).abs()
