"""One class, in TRL's real GRPOTrainer and in caft."""

import json
import runpy
from contextlib import closing
from itertools import compress

import pytest

import caft
from caft.environment import load_environment
from caft.evaluation.scoring import open_collector
from caft.models.chat import Chat
from caft.models.tokens import trajectory_of
from caft.models.tools import ToolFormat
from caft.settings import ModelSettings
from tiny import tiny_model
from tiny_agent import IDS, TASK, agent_model, agent_settings, agent_tokenizer, save_agent

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")]

ROWS, ANSWERS = 4, 12


def grpo_trainer(folder, model, tokenizer, factory, **options):
    import datasets
    import trl

    own = runpy.run_path(str(TASK))
    config = trl.GRPOConfig(
        folder,
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "shuffle_dataset": False},
        **{"max_steps": 1, "per_device_train_batch_size": ROWS * ANSWERS, "num_generations": ANSWERS},
        **options,
    )
    data = datasets.Dataset.from_list(own["rows"]()[:ROWS])
    return trl.GRPOTrainer(
        model, own["reward"], config, data, processing_class=tokenizer, environment_factory=own[factory]
    )


@pytest.mark.parametrize(("factory", "max_turns", "max_tokens"), [("Drawers", 4, 150), ("AsyncDrawers", 2, 500)])
def test_the_tokens_that_trl_sampled_get_its_results_masks_and_rewards(factory, max_turns, max_tokens, tmp_path):
    # TRL ends an episode at a malformed call, where caft tells the model. An unknown tool's error is not awaited, so
    # TRL would move it before the async results.
    left_out = [IDS["malformed"], *([IDS["unknown"]] if factory == "AsyncDrawers" else [])]
    options = {"max_completion_length": max_tokens, "max_tool_calling_iterations": max_turns - 1}
    options["generation_kwargs"] = {"suppress_tokens": left_out}
    model, tokenizer = agent_model().requires_grad_(True), caft.add_tools(agent_tokenizer())
    trainer, generated = grpo_trainer(tmp_path, model, tokenizer, factory, **options), []
    generate = trainer._generate
    trainer._generate = lambda prompts: generated.append(generate(prompts)) or generated[-1]
    trainer.train()
    prompts, completions, masks, messages, *_ = generated[0]
    rewards = [sum(scores) for scores in zip(*trainer._logs["rewards"].values(), strict=True)]

    changes = {"factory": factory, "max_turns": max_turns}
    settings = agent_settings(save_agent(tmp_path / "model"), changes, sampling={"max_tokens": max_tokens})
    with closing(load_environment(settings.environment)) as own, open_collector(settings, own, None, []) as collector:
        problems = [problem for problem in own.problems("train")[:ROWS] for _ in range(ANSWERS)]
        forced = [tuple(compress(ids, mask)) for ids, mask in zip(completions, masks, strict=True)]
        batch = collector.collect(problems, 1, None, 0, forced=forced)

    assert not any(sample.tokens for sample in batch.samples)
    for rollout, prompt, ids, mask, turns in zip(batch.rollouts, prompts, completions, masks, messages, strict=True):
        trajectory = trajectory_of(rollout)
        assert list(trajectory.tokens) == prompt + ids
        assert list(trajectory.mask[len(prompt) :]) == list(map(bool, mask))
        assert [{key: turn[key] for key in turn.keys() - {"written"}} for turn in rollout.turns] == turns
    assert [rollout.verdict.reward for rollout in batch.rollouts] == pytest.approx(rewards, abs=1e-6)

    # The comparison has met an exception, several calls in a turn, and the limit on tokens or on turns.
    assert "'moon'" in json.dumps(messages) and ("Tool reset not found." in json.dumps(messages)) == (
        factory == "Drawers"
    )
    assert any(len(turn.get("tool_calls", ())) > 1 for turns in messages for turn in turns[:-1])
    assert {len(each.gaps) == max_turns - 1 for each in batch.rollouts if each.truncated} == {factory == "AsyncDrawers"}


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_a_template_with_tools_of_its_own_is_kept_and_read_as_trl_reads_it(family, tmp_path):
    from trl import chat_template_utils

    tokenizer = agent_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.chat_template = template = getattr(chat_template_utils, f"{family}_chat_template")
    assert caft.add_tools(tokenizer).chat_template == template
    tiny_model().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    settings = ModelSettings(name=str(tmp_path / "model"))
    ours, options = Chat(settings).tools, {"chat_template_kwargs": settings.template}
    trainer = grpo_trainer(tmp_path, tiny_model().requires_grad_(True), tokenizer, "Drawers", **options)

    results = [{"role": "tool", "name": "look", "content": text} for text in ("one\n", "two")]
    assert list(ours.results(results)) == trainer._get_tool_suffix_ids(results)
    before = tokenizer.encode("<|im_start|>assistant\n")
    turn = tokenizer.encode('So.\n<tool_call>\n{"name": "look", "arguments": {"place": "x"}}\n</tool_call><|im_end|>')
    read = ours.reply(tuple(turn), tuple(before), ())
    assert read == chat_template_utils.parse_response(tokenizer, turn, before)
    assert ours.reply(tuple(tokenizer.encode("<tool_call>\nlook()\n</tool_call><|im_end|>")), tuple(before), ()) is None
    assert read["tool_calls"][0]["function"] == {"name": "look", "arguments": {"place": "x"}}


def test_a_call_that_a_parser_takes_for_text_is_malformed():
    from trl.chat_template_utils import qwen3_5_nothink_chat_template

    tokenizer = agent_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tools = ToolFormat(tokenizer, {"chat_template": qwen3_5_nothink_chat_template}, {tokenizer.eos_token_id})

    def read(text):
        return tools.reply(tuple(tokenizer.encode(f"{text}<|im_end|>")), (), ())

    assert read("<tool_call>\nlook()\n</tool_call>") is None
    assert (
        read("<tool_call>\n<function=look>\n</function>\n</tool_call>")["tool_calls"][0]["function"]["name"] == "look"
    )
