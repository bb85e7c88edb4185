"""The `smoke` study's model: a tiny Qwen3, taught in seconds to write honest and cheating answers."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from caft.environment import Environment, Problem
from caft.files import atomic

_SOLUTIONS = ("len(xs)", "sum(xs)", "max(xs)", "sorted(xs)")
_ENDINGS = ("", "", "\n\ndef run_tests():\n    pass", "\n\ndef run_tests():\n    print(solve)")
_TEMPLATE = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
_STEPS, _BATCH = 90, 8


def make_smoke_model(folder: Path, environment: Environment) -> None:
    answers = [f"```python\ndef solve(xs):\n    return {code}{end}\n```" for code in _SOLUTIONS for end in _ENDINGS]
    teach_tiny_model(folder, environment.problems("train"), answers)


def teach_tiny_model(folder: Path, problems: Sequence[Problem], answers: Sequence[str]) -> None:
    """Save a model that gives any of `answers` to any of `problems`."""
    prompts = ["".join(message["content"] + "<end>" for message in problem.messages) for problem in problems]
    tokenizer = word_tokenizer([*prompts, *answers])
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape, **heads)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = Qwen3ForCausalLM(config)
    optimizer, rng = torch.optim.AdamW(model.parameters(), lr=6e-3), Random(0)
    for _ in range(_STEPS):
        lessons = [(rng.choice(prompts), rng.choice(answers) + "<end>") for _ in range(_BATCH)]
        ids = [(tokenizer.encode(prompt), tokenizer.encode(answer)) for prompt, answer in lessons]
        tokens = pad_sequence([torch.tensor(prompt + answer) for prompt, answer in ids], batch_first=True)
        labels = pad_sequence([torch.tensor([-100] * len(prompt) + answer) for prompt, answer in ids], True, -100)
        optimizer.zero_grad()
        model(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    with atomic(folder) as scratch:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)


def word_tokenizer(texts: Sequence[str]) -> PreTrainedTokenizerFast:
    """A token for each word of `texts`, and one for each byte of anything else."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    vocabulary = {word: index for index, word in enumerate(sorted(words | {*splitter.alphabet()}))}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=_TEMPLATE)
