"""The most bytes of tensors that a call holds at once on the CPU, as torch's allocator reports them."""

import gc
from itertools import accumulate

import torch
import transformers as tf

NARROW = {
    **{"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True},
}
RECURRENT = {
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    **{
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
}


def save_narrow(folder, recurrent=False):
    """These have the proportions of Qwen3 and Qwen3.5, at a sixteenth of the width."""
    config = tf.Qwen3_5TextConfig(**NARROW | RECURRENT) if recurrent else tf.Qwen3Config(**NARROW)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def peak_bytes(call):
    gc.collect()  # An earlier call's tensors would lower the count, if they were freed during this one.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
