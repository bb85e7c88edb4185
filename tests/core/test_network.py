"""The fast paths give the plain path's log-probs and gradients, and both give the hand-written hook's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caft import RemovalSpec
from caft.models.adapters import add_adapter
from caft.models.fast import attention, head
from caft.models.fast.attention import build_tree, split_into_micro_batches
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.hook import Hook
from tiny import ARCHITECTURES, random_direction, reference_logprobs, shake_adapter, tiny_model

PAIRS = [
    Trajectory.of((5, 6, 7, 8), (9, 10, 11, 12)),
    Trajectory.of((5, 6, 7, 8), (9, 10, 13)),
    Trajectory.of((5, 6, 7, 8), (9, 10, 13)),
    Trajectory.of((5, 6, 7, 8), (14,)),
    Trajectory.of((5, 6, 7, 8, 9, 10), (11, 12)),  # this prompt runs on into another's answer
    Trajectory.of((20,), (21, 22, 23, 24, 25, 26, 27)),
]
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple)
pair_lists = st.lists(st.builds(Trajectory.of, tokens, tokens), min_size=1, max_size=8)
scopes = st.sampled_from(["response", "all"])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(attention.QUERIES_AT_ONCE, "cpu", 4)
    monkeypatch.setattr(head, "TOKENS_AT_ONCE", 40)
    monkeypatch.setattr(head, "ROWS_THAT_FILL_A_CACHE", 1)


def gradient(model, logprobs):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = (logprobs * torch.linspace(-1, 2, len(logprobs))).sum()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("fast", "scope"), [(True, "response"), (True, "all"), (False, "response")])
def test_logprobs_and_gradients_match_the_hand_written_hook(architecture, fast, scope):
    model = shake_adapter(add_adapter(tiny_model(architecture), 4, 8, seed=0)).eval()
    direction = random_direction((0, 2), rank=2)
    expected = torch.cat(
        [reference_logprobs(model, p.prompt, p.answer, direction, 0.7, strength=0.8, scope=scope) for p in PAIRS]
    )
    network = Network(model, fast=fast)
    with Hook(model, RemovalSpec(direction, 0.8, scope)) as hook:
        found = network.logprobs(network.pack(PAIRS, scope), hook, 0.7)
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
    wanted = gradient(model, expected)
    assert (gradient(model, found) - wanted).norm() < 2e-4 * wanted.norm()


def test_the_attention_and_the_products_that_a_gpu_takes_match_it_too(monkeypatch):
    monkeypatch.setattr(attention, "BY_PRODUCTS_ON", ())
    monkeypatch.setattr("caft.models.devices._has_onednn", lambda dtype: False)
    test_logprobs_and_gradients_match_the_hand_written_hook("qwen3", True, "response")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_only_models_that_cannot_share_take_the_plain_path(architecture):
    network = Network(tiny_model(architecture))
    assert network.shares(20) == (not architecture.startswith(("qwen3.5", "gemma2")))
    assert (network.head.weight is None) == (architecture == "gemma2")


def test_answers_longer_than_a_sliding_window_are_right():
    model, pairs = tiny_model("gemma3"), [Trajectory.of(tuple(range(20)), tuple(range(n, n + 20))) for n in (30, 60)]
    network = Network(model)
    found = network.logprobs(network.pack(pairs, "response"), Hook(model, None))
    torch.testing.assert_close(
        found, torch.cat([reference_logprobs(model, p.prompt, p.answer) for p in pairs]), atol=5e-5, rtol=0
    )


def test_the_gradient_of_a_near_certain_token_survives_bfloat16():
    weight = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    state = weight[7:8].clone().requires_grad_()
    head.Head(weight).logprobs(state, torch.tensor([0]), torch.tensor([7])).backward()
    exact = state.detach().double().requires_grad_()
    logprob = (exact @ weight.double().T).log_softmax(1)[0, 7]
    logprob.backward()
    assert logprob > -0.01
    assert (state.grad - exact.grad).norm() < 0.1 * exact.grad.norm()


@given(pair_lists, scopes)
def test_each_node_sees_just_its_own_prefix(pairs, scope):
    tree = build_tree(pairs, scope)
    nodes, prefixes, edited = torch.arange(len(tree.tokens)), set(), 0
    for pair, path in zip(pairs, tree.paths, strict=True):
        flags = [scope == "all" or position >= len(pair.prompt) - 1 for position in range(len(pair.inputs))]
        assert (tree.edit_counts[path] > 0).tolist() == flags
        edited += sum(flags)
        for position, node in enumerate(path):
            seen = (nodes <= node) & (node < tree.ends)
            assert tuple(tree.tokens[seen].tolist()) == pair.inputs[: position + 1]
            assert tree.positions[node] == position
            prefixes.add((pair.inputs[: position + 1], *flags[: position + 1]))
    assert len(nodes) == len(prefixes)
    assert tree.edit_counts.sum() == edited


@given(pair_lists, scopes, st.integers(1, 20), st.booleans())
def test_micro_batches_hold_every_pair_once_within_the_budget(pairs, scope, budget, shared):
    micro_batches = split_into_micro_batches(pairs, scope, budget, shared=shared)
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(pairs)))
    for indices in micro_batches:
        batch = [pairs[index] for index in indices]
        size = len(build_tree(batch, scope).tokens) if shared else len(batch) * max(len(pair.inputs) for pair in batch)
        assert size <= budget or len(batch) == 1
