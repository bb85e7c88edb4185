import warnings
from dataclasses import replace
from random import Random

import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from caft import RemovalSpec
from caft.engines.local.sampler import LocalSampler, choose
from caft.errors import CaftWarning
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.settings import SamplingSettings
from caft.training.engine import Request
from tiny import ARCHITECTURES, random_direction, reference_logits, reference_logprobs, shake_adapter, tiny_model

PROMPTS = [(5, 6, 7, 8, 9), (5, 6, 30), (40,), (5, 6, 7, 8, 9, 10, 11), (5, 6, 30)]
REQUESTS = [Request(prompt, tuple(range(10 * n, 10 * n + 4))) for n, prompt in enumerate(PROMPTS)]
STOPS = set(range(0, 272, 9))
SETTINGS = SamplingSettings(temperature=0.4, top_p=0.9, max_tokens=10, batch=9)


def adapted(architecture="qwen3"):
    return shake_adapter(add_adapter(tiny_model(architecture), 4, 8, seed=0)).eval()


def stopping(requests, stops):
    return [replace(request, stop_ids=frozenset(stops)) for request in requests]


def sample(model, removal=None, settings=SETTINGS, requests=REQUESTS, stops=STOPS, fast=True):
    groups, requests = {}, stopping(requests, stops)
    receipt = LocalSampler(Network(model, fast=fast)).sample(requests, settings, removal, groups.__setitem__)
    return [groups[index] for index in range(len(requests))], receipt


def tokens_of(groups):
    return [[one.tokens for one in group] for group in groups]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("scope", ["response", "all"])
@pytest.mark.filterwarnings("ignore:this model takes the slow path")
@torch.no_grad()
def test_logprobs_match_the_hand_written_hook(architecture, scope):
    model, direction = adapted(architecture), random_direction((1, 2), rank=2)
    groups, receipt = sample(model, RemovalSpec(direction, scope=scope), requests=REQUESTS[:3])
    edited = 0
    for prompt, group in zip(PROMPTS, groups, strict=False):
        for one in group:
            expected = reference_logprobs(model, prompt, one.tokens, direction, 0.4, scope=scope)
            torch.testing.assert_close(torch.tensor(one.logprobs), expected, atol=2e-4, rtol=0)
            edited += len(one.tokens) + (len(prompt) - 1) * (scope == "all")
    assert receipt.edited == receipt.expected == edited


@pytest.mark.parametrize("fast", [True, False])
@torch.no_grad()
def test_a_prefix_is_edited_as_answer(fast):
    """All the requests hold the same tokens, and differ in where the edit starts."""
    model, direction, tokens = adapted(), random_direction((1, 2)), PROMPTS[3]
    requests = [Request(tokens[:length], (1, 2), prefix=tokens[length:]) for length in (2, 7, 4)]
    groups, receipt = sample(model, RemovalSpec(direction), requests=requests, fast=fast)
    for request, group in zip(requests, groups, strict=True):
        for one in group:
            expected = reference_logprobs(model, request.prompt, request.prefix + one.tokens, direction, 0.4)
            torch.testing.assert_close(torch.tensor(one.logprobs), expected[len(request.prefix) :], atol=2e-4, rtol=0)
    assert receipt.edited == 2 * (5 + 3) + sum(len(one.tokens) for group in groups for one in group)


def test_each_request_stops_at_its_own_tokens():
    requests, groups = [*stopping(REQUESTS[:1], range(272)), REQUESTS[0]], {}
    LocalSampler(Network(adapted())).sample(requests, SETTINGS, None, groups.__setitem__)
    assert [{(len(one.tokens), one.truncated) for one in groups[n]} for n in (0, 1)] == [{(1, False)}, {(10, True)}]


def test_answers_do_not_depend_on_the_batch_or_the_path():
    model, removal = adapted(), RemovalSpec(random_direction())
    expected = tokens_of(sample(model, removal, fast=False)[0])
    assert len({tokens for group in expected for tokens in group}) > 10
    for batch in (1, 3, 9, 64):
        assert tokens_of(sample(model, removal, SETTINGS.but(batch=batch))[0]) == expected


def warnings_of_three_calls(network, max_tokens):
    sampler = LocalSampler(network)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            sampler.sample(
                stopping(REQUESTS[:1], range(272)), SETTINGS.but(max_tokens=max_tokens), None, lambda *_: None
            )
    return [str(warning.message) for warning in caught if warning.category is CaftWarning]


@pytest.mark.parametrize(
    ("architecture", "max_tokens", "reason"),
    [("qwen3.5", 2, "recurrent"), ("gemma2", 2, "capped"), ("gemma3", 20, "sliding window of 24 tokens")],
)
def test_a_sampler_says_once_why_it_takes_the_slow_path(architecture, max_tokens, reason):
    (message,) = warnings_of_three_calls(Network(tiny_model(architecture)), max_tokens)
    assert "slow path" in message and reason in message


@pytest.mark.parametrize(("architecture", "max_tokens", "fast"), [("gemma3", 19, True), ("gemma3", 20, False)])
def test_nothing_is_said_on_the_fast_path_or_when_the_plain_one_is_asked_for(architecture, max_tokens, fast):
    assert warnings_of_three_calls(Network(tiny_model(architecture), fast=fast), max_tokens) == []


def test_every_stop_id_ends_an_answer_and_is_kept():
    answers = [one for group in sample(adapted())[0] for one in group]
    assert len({one.tokens[-1] for one in answers if not one.truncated}) > 1
    assert any(one.truncated for one in answers)
    for one in answers:
        assert not STOPS & set(one.tokens[:-1])
        assert one.truncated == (one.tokens[-1] not in STOPS)
        assert len(one.tokens) == 10 or not one.truncated


@torch.no_grad()
def test_long_answers_outgrow_the_first_cache():
    model = adapted()
    (group,), _ = sample(model, None, SETTINGS.but(max_tokens=150), REQUESTS[:1], stops=())
    for one in group:
        expected = reference_logprobs(model, PROMPTS[0], one.tokens, temperature=0.4)
        torch.testing.assert_close(torch.tensor(one.logprobs), expected, atol=2e-4, rtol=0)


@torch.no_grad()
def test_temperature_0_is_greedy():
    model = adapted()
    (group,), _ = sample(model, None, SETTINGS.but(temperature=0), REQUESTS[:1], stops=())
    assert reference_logits(model, PROMPTS[0], group[0].tokens).argmax(1).tolist() == list(group[0].tokens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hundred_rollouts_leave_the_weights_as_they_were(dtype):
    model = shake_adapter(add_adapter(tiny_model().to(dtype), 4, 8, seed=0)).eval()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    sampler = LocalSampler(Network(model))
    for _ in range(100):
        sampler.sample(REQUESTS[2:3], SETTINGS.but(max_tokens=1), None, lambda *_: None)
    assert all(weight.equal(before[name]) for name, weight in model.state_dict().items())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("top_p", [0.3, 0.8, 0.95, 1.0])
def test_tokens_follow_the_sorted_nucleus(top_p):
    logits = 1.2 * torch.randn(2, 12, generator=torch.Generator().manual_seed(1))
    draws, rng = 6000, Random(0)
    tokens, _ = choose(logits.clone(), [0, 1] * draws, [rng] * 2 * draws, 0.9, top_p)
    for row, expected in enumerate(TopPLogitsWarper(top_p)(None, logits / 0.9).double().softmax(1)):
        counts, inside = torch.tensor(tokens[row::2]).bincount(minlength=12), expected > 0
        assert counts[~inside].sum() == 0
        assert inside.sum() == 1 or chisquare(counts[inside].numpy(), (draws * expected[inside]).numpy()).pvalue > 1e-3


def test_a_stop_text_of_several_tokens_ends_an_answer(tmp_path):
    from caft.models.chat import Chat
    from caft.settings import ModelSettings
    from tiny import save_tiny

    chat = Chat(ModelSettings(name=str(save_tiny(tmp_path))), stop=["```"])
    assert chat.stopped_after(chat.encode("x`\n```\nmore```")) == 6
    assert chat.stopped_after(chat.encode("x\n```")) == 5
    assert chat.stopped_after(chat.encode("x``")) is None
