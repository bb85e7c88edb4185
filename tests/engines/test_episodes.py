"""Episodes with tools on vLLM and verl, against one whole pass under the hand-written hook and the local learner."""

from functools import partial

import pytest
import ray
import torch
from cache_hits import entry_of, note_entries, take_entries
from crowded import CRAMPED
from engine_models import REMOVALS, load_reference, save_tool_caller
from replay import flat
from verl_settings import tiny_run

from caft import CaftError
from caft.driver import open_trainer
from caft.engines.factory import open_local_engine
from caft.engines.vllm.sampler import open_vllm
from caft.models.chat import Chat
from caft.models.tokens import trajectory_of
from caft.models.tools import ToolFormat
from caft.patching import patched
from caft.settings import RunSettings
from caft.training.collector import Collector
from caft.training.environments import Environments
from tiny import END, hand_hook
from tiny_agent import CALLS, TASK, agent_tokenizer

BLOCK = CRAMPED["block_size"]
DRAWER, SAFE = CALLS["drawer"], CALLS["safe"]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return save_tool_caller(tmp_path_factory.mktemp("agent"))


def read(text):
    """The transformers that vLLM needs has an older parser, for which caft states the form of a reply apart."""
    tokenizer = agent_tokenizer()
    return ToolFormat(tokenizer, {}, {END}).reply(tuple(tokenizer.encode(text)), (), ())


@pytest.mark.parametrize(
    ("text", "content", "places"),
    [
        ("<end>", "", []),
        (" No call.\n<end>", " No call.\n", []),
        (f"{DRAWER}<end>", "", ["drawer"]),
        (f"First\n{DRAWER}\n{SAFE}\n<end>", "First", ["drawer", "safe"]),
        (f"a{DRAWER}b{SAFE}c<end>", "abc", ["drawer", "safe"]),
        (DRAWER.replace("{", "\n{\n").replace("drawer", "<tool_call>") + "<end>", "", ["<tool_call>"]),
    ],
)
def test_calls_and_the_text_around_them_are_read(text, content, places):
    reply = read(text)
    calls = [{"type": "function", "function": {"name": "look", "arguments": {"place": place}}} for place in places]
    assert (reply["role"], reply["content"], reply.get("tool_calls", [])) == ("assistant", content, calls)


@pytest.mark.parametrize("end", ["", "<end>"])
@pytest.mark.parametrize(
    "text",
    [
        DRAWER + CALLS["malformed"],
        SAFE + DRAWER.removesuffix("</tool_call>"),
        "<tool_call>",
        *(f"<tool_call>{inside}</tool_call>" for inside in ("", "null", "[1]", '{"arguments": {}}')),
    ],
)
def test_a_malformed_or_unclosed_call_is_no_reply(text, end):
    assert read(text + end) is None


def settings_for(agent):
    values = tiny_run(agent, gpus=2) | {"curves": {"every": 0}, "remedies": {"fade": 0.5}}
    values["environment"] = {"file": TASK, "factory": "Drawers", "max_turns": 4}
    values["sampling"] = {"max_prompt_tokens": 448, "max_tokens": 200, "top_p": 1, "temperature": 1}
    values["training"] |= {"prompts": 3, "answers": 4, "micro_batch_tokens": 2048, "gradient_checkpointing": False}
    values["vllm"] |= {"block_size": BLOCK}
    return RunSettings(**values)


def check_cached(entries, rollouts):
    """Each later turn must have found every whole block that the turn before it ran."""
    later = [
        (cached, (len(earlier + answer) - 1) // BLOCK * BLOCK)
        for prompt, _, cached in entries
        for earlier, answer, _ in entries
        if prompt[: len(earlier + answer)] == earlier + answer
    ]
    print("cached", sum(cached for *_, cached in entries), "of", sum(len(prompt) for prompt, *_ in entries))
    assert all(cached >= due for cached, due in later), "an earlier turn was run again"
    assert max(due for _, due in later) > max(len(rollout.prompt) for rollout in rollouts) + BLOCK


@torch.no_grad()
def largest_gap(model, batch, removal):
    """Hold the sampled log-probs against one pass over each whole episode."""
    gaps = []
    for rollout, sample in zip(batch.rollouts, batch.samples, strict=True):
        trajectory = trajectory_of(rollout)
        tokens = torch.tensor(trajectory.tokens)
        first = 0 if removal and removal.scope == "all" else len(rollout.prompt) - 1
        with hand_hook(model, removal and removal.direction, first, removal and removal.strength):
            logprobs = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
        written = logprobs[range(len(logprobs)), tokens[1:]][torch.tensor(trajectory.mask[1:])]
        gaps.append((written - torch.tensor(sample.logprobs)).abs().max().item())
    return max(gaps)


def tokens_edited(rollouts, removal):
    """Each turn counts the earlier ones, as a forced start is counted."""
    count = 0
    for rollout in rollouts if removal else ():
        mask = (*trajectory_of(rollout).mask, False)
        ends = [place for place in range(len(mask) - 1) if mask[place] and not mask[place + 1]]
        count += sum(end - (0 if removal.scope == "all" else len(rollout.prompt) - 1) for end in ends)
    return count


def test_on_vllm_an_episode_is_one_whole_pass_with_its_earlier_turns_from_the_cache(agent):
    """The removals take turns on one engine with the same seeds, so a cache that is not kept apart would be hit."""
    settings, removals = settings_for(agent), [REMOVALS[0], REMOVALS[1], REMOVALS[3]]
    chat, model = Chat(settings.model), load_reference(agent)
    with Environments() as environments:
        environment = environments.of(settings)
        problems = environment.problems("train")[:2]
        longest = max(len(chat.prompt(environment.begin(problem)[1])) for problem in problems)
        # An episode's results count towards `max_tokens`, so this is just enough.
        vllm = {"max_model_len": longest + settings.sampling.max_tokens, "max_num_batched_tokens": 256}
        vllm = CRAMPED | vllm | {"num_gpu_blocks_override": None, "async_scheduling": True}
        with open_vllm(settings.but(vllm=vllm), None, removals) as sampler:
            step, entries = sampler.engine.step, []

            def noting_step():
                outputs = step()
                entries.extend(map(entry_of, outputs))
                return outputs

            sampler.engine.step = noting_step
            for removal in [None, *removals]:
                entries.clear()
                batch = Collector(sampler, chat, environment, settings.sampling).collect(problems, 4, removal, seed=0)
                gap, from_unedited = largest_gap(model, batch, removal), largest_gap(model, batch, None)
                print(gap, from_unedited, batch.receipt)
                assert gap < 1e-5 and (not removal or from_unedited > 0.1)
                assert batch.receipt.edited == tokens_edited(batch.rollouts, removal)
                check_cached(entries, batch.rollouts)
            longer = settings.sampling.but(max_tokens=settings.sampling.max_tokens + 1)
            with pytest.raises(CaftError, match=f"a prompt of {longest} tokens and an answer of 201 do not fit"):
                Collector(sampler, chat, environment, longer).collect(problems, 1, None, seed=0)


def on_replicas(trainer, action):
    replicas = trainer.collectors["main"].sampler._replicas
    return ray.get([replica.server_handle.__ray_call__.remote(action) for replica in replicas])


def learn_on_both(learn, local, updates, episodes, rate):
    updates.append(local.learn(episodes, rate))
    return learn(episodes, rate)


def mean_gradient(state):
    return flat({name: kept["exp_avg"] for name, kept in state.moments.items()})


def check_step(trainer, local, step):
    """Take a step on verl, in which `local` learns from the same episodes."""
    updates, before = [], flat(local.state().weights).clone()
    with patched(trainer.learner, learn=partial(learn_on_both, trainer.learner.learn, local, updates)):
        metrics, rollouts = trainer.step(step)
    by_replica = on_replicas(trainer, take_entries)
    assert all(by_replica)
    check_cached([entry for entries in by_replica for entry in entries], rollouts)

    (update,), edited = updates, sum(trajectory_of(rollout).lengths[1] for rollout in rollouts)
    print({key: (metrics[key], value) for key, value in update.metrics.items()}, metrics["drift"], update.drift)
    assert metrics["drift"] < 5e-6 and update.drift < 5e-6
    assert {name: own["edited"] for name, own in metrics["receipts"].items()} == {
        "rollout": tokens_edited(rollouts, REMOVALS[0]),
        **dict.fromkeys(["old", "reference", "update"], edited),
    }
    for key in ("loss", "kl", "grad_norm", "fade"):
        assert metrics[key] == pytest.approx(update.metrics[key], rel=1e-5, abs=1e-7), key
    here, there = local.state(), trainer.learner.state()
    gradients = (mean_gradient(here) - mean_gradient(there)).norm() / mean_gradient(here).norm()
    weights = (flat(here.weights) - flat(there.weights)).abs().sum() / (flat(here.weights) - before).abs().sum()
    print(gradients, weights)
    assert gradients < 5e-6 and weights < 1e-4


def test_verl_learns_from_episodes_what_the_local_engine_does(agent, tmp_path):
    """There are two replicas. The second step would drift if it met the first one's weights or cache."""
    settings = settings_for(agent)
    local = open_local_engine(settings, 1, REMOVALS[0], None).learner
    with Environments() as environments, open_trainer(settings, environments, 1, REMOVALS[0], tmp_path) as trainer:
        on_replicas(trainer, note_entries)
        for step in (1, 2):
            check_step(trainer, local, step)
