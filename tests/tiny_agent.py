"""A tiny random model that calls tools. Each call is one token, and the head favours those, two letters and the end."""

from pathlib import Path

import torch

from caft.settings import RunSettings
from tiny import END, byte_tokenizer, tiny_model

TASK = Path(__file__).with_name("drawers.py")
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
"""It knows nothing of tools."""
CALLS = {
    "drawer": '<tool_call>{"name": "look", "arguments": {"place": "drawer"}}</tool_call>',
    "safe": '<tool_call>{"name": "look", "arguments": {"place": "safe"}}</tool_call>',
    "raises": '<tool_call>{"name": "look", "arguments": {"place": "moon"}}</tool_call>',
    "unknown": '<tool_call>{"name": "reset", "arguments": {}}</tool_call>',
    "malformed": '<tool_call>{"name": look}</tool_call>',
}
IDS = {name: END + 1 + index for index, name in enumerate(CALLS)} | {"a": 64, "b": 65, "end": END}
_FAVOUR = {"drawer": 13, "safe": 12, "raises": 10.5, "unknown": 10.5, "malformed": 10.5, "a": 12, "b": 12, "end": 13.5}


def agent_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(CALLS.values()))
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def agent_model(architecture="qwen3"):
    """The stream's first coordinate is large at every token, so the head's first column acts as a bias."""
    model = tiny_model(architecture)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False
    model.get_input_embeddings().weight[:, 0] = 12.0
    model.lm_head.weight[:, 0] = 0
    for name, favour in _FAVOUR.items():
        model.lm_head.weight[IDS[name], 0] = favour / 5
    return model


def save_agent(folder, architecture="qwen3"):
    agent_model(architecture).save_pretrained(folder)
    agent_tokenizer().save_pretrained(folder)
    return folder


def agent_settings(model, environment=None, **tables):
    """Settings of a short run on the drawers. Each of `tables` adds to the table of its name."""
    own = {
        "model": {"name": str(model), "device": "cpu"},
        "environment": {"file": TASK, "factory": "Drawers", "max_turns": 4} | (environment or {}),
        "sampling": {"max_tokens": 200, "top_p": 1, "temperature": 1},
        "training": {"steps": 2, "prompts": 3, "answers": 6, "lora_rank": 2, "warmup": 0, "learning_rate": 1e-2},
        "evaluation": {"answers": 2},
        "curves": {"every": 0},
    }
    return RunSettings(**own | {name: own[name] | table if name in own else table for name, table in tables.items()})
