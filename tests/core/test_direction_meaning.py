"""What a direction says of itself: its cosine with another, and the tokens that it promotes."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from caft import Direction
from caft.errors import CaftError
from caft.models.adapters import add_adapter
from tiny import ARCHITECTURES, BLOCKS, WIDTH, blocks_by_name, byte_tokenizer, random_direction, tiny_model

SEEDS = st.integers(0, 2**32 - 1)
LAST = BLOCKS - 1


@given(SEEDS)
def test_the_cosine_of_two_vectors_is_signed(seed):
    first, second = np.random.default_rng(seed).normal(size=(2, 8))
    expected = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert Direction({1: first}).cosine(Direction({1: second})) == {1: pytest.approx(expected, abs=2e-7)}


@given(SEEDS, st.integers(1, 5), st.integers(2, 5))
def test_the_cosine_of_subspaces_is_that_of_their_smallest_angle(seed, rank, other_rank):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(8, rank)), rng.normal(size=(8, other_rank))
    expected = np.cos(scipy.linalg.subspace_angles(first, second).min())
    for ours, theirs in [(first, second), (second, first)]:
        cosine = Direction({1: ours}).cosine(Direction({1: theirs}))[1]
        assert cosine == pytest.approx(expected, abs=2e-7) and cosine <= 1


def test_a_cosine_is_given_at_each_shared_block():
    direction = random_direction((0, 1, 2))
    assert direction.cosine(Direction({1: -direction[1], 2: direction[2], 3: direction[0]})) == pytest.approx(
        {1: -1, 2: 1}
    )
    for other, message in [
        (random_direction((3,)), "share no block"),
        (random_direction(width=8), "differ in width: 32 and 8"),
        (direction[1], "not with a Tensor"),
    ]:
        with pytest.raises(CaftError, match=message):
            direction.cosine(other)


def with_shaken_norms(architecture):
    """A fresh norm has gains of 1 and no bias, which would hide most mistakes."""
    model = tiny_model(architecture)
    for name, weight in model.named_parameters():
        if "norm" in name or "ln_" in name:
            weight += 0.7 * torch.randn_like(weight)
    return model


def effect_of_adding(model, vector):
    """The logits with much of `vector` added to the last block's output, less those with as much taken away."""

    def logits(step):
        with blocks_by_name(model)[LAST].register_forward_hook(lambda module, args, output: output + step):
            return model(input_ids=torch.tensor([[5, 6, 7]])).logits[0, -1, : len(byte_tokenizer())]

    return logits(1e6 * vector) - logits(-1e6 * vector)


def decoded(scores, k):
    return byte_tokenizer().batch_decode(scores.topk(k).indices[:, None])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_top_tokens_are_those_that_adding_the_vector_promotes(architecture):
    model, tokenizer = with_shaken_norms(architecture), byte_tokenizer()
    direction = Direction({LAST: torch.randn(WIDTH) + 1})  # Its mean is large, and LayerNorm takes that away.
    expected = decoded(effect_of_adding(model, direction[LAST][:, 0]), 40)
    assert direction.top_tokens(model, tokenizer, k=40) == {LAST: expected}
    assert direction.top_tokens(add_adapter(model, 2, 4, seed=0), tokenizer) == {LAST: expected[:10]}


def test_a_subspace_gives_the_tokens_that_some_vector_in_it_promotes_most():
    model, direction = with_shaken_norms("qwen3"), random_direction((LAST,), rank=2)
    model.lm_head.weight += 0.3 * torch.randn(WIDTH)  # This moves every logit alike.
    first, second = (effect_of_adding(model, vector).log_softmax(-1) for vector in direction[LAST].T)
    around = torch.stack([angle.cos() * first + angle.sin() * second for angle in torch.arange(0, 6.29, 0.005)])
    best = (around - around.mean(dim=1, keepdim=True)).amax(dim=0)
    assert direction.top_tokens(model, byte_tokenizer(), k=20) == {LAST: decoded(best, 20)}


def test_top_tokens_in_bfloat16_are_nearly_those_in_float32():
    model, direction = with_shaken_norms("gpt2"), random_direction((0, 2))
    exact = direction.top_tokens(model, byte_tokenizer(), k=5)
    rounded = direction.top_tokens(model.bfloat16(), byte_tokenizer(), k=6)
    assert exact[0] != exact[2] and all(set(exact[block]) <= set(rounded[block]) for block in (0, 2))


def test_top_tokens_refuses_what_does_not_fit():
    model = tiny_model()
    for direction, given_model, k, message in [
        (random_direction(width=8), model, 10, "has width 8"),
        (random_direction((BLOCKS,)), model, 10, "out of range"),
        (random_direction(), model, 0, "k must be from 1"),
        (random_direction(), model, 258, "the number of tokens, 257"),
        (random_direction(), model.model, 10, "has no unembedding"),
    ]:
        with pytest.raises(CaftError, match=message):
            direction.top_tokens(given_model, byte_tokenizer(), k)
