"""Each method's values, at ranks 1 and 2 and at two blocks at once, against a naive computation."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

from caft_probes.fitting import find
from caft_probes.methods import differences
from caft_probes.methods.objectives import OBJECTIVES
from caft_probes.scoring import Score
from tiny import blocks_by_name

BLOCKS = [2, 3]
"""The adapter writes one direction at block 1. Above that, the two models differ in many."""


def block_outputs(model, passages, block):
    """Each answer's states, from the last prompt token on, by a whole forward pass of its own."""
    outputs = []
    with blocks_by_name(model)[block].register_forward_hook(lambda _module, _args, output: outputs.append(output[0])):
        for passage in passages:
            model(input_ids=torch.tensor([passage.trajectory.inputs]))
    starts = [len(passage.trajectory.prompt) - 1 for passage in passages]
    return [output[start:].detach().double().numpy() for output, start in zip(outputs, starts, strict=True)]


def answer_means(model, passages, block):
    return np.stack([states.mean(0) for states in block_outputs(model, passages, block)])


def top_eigenvectors(rows, count):
    return np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1][:, :count]


def mean_then_components(gaps, rank):
    mean = gaps.mean(0)
    unit = mean / np.linalg.norm(mean)
    others = top_eigenvectors(gaps - np.outer(gaps @ unit, unit), rank - 1)
    return np.column_stack([unit, others]) * np.linalg.norm(mean) / np.sqrt(rank)


def model_difference(bench, block):
    (source,) = bench.sources
    tuned = answer_means(source.network.model, source.fit.answers, block)
    base = answer_means(bench.base.model, source.fit.answers, block)
    return mean_then_components(tuned - base, bench.settings.rank)


def gram_schmidt(columns):
    basis = []
    for column in columns.T:
        for earlier in basis:
            column = column - (earlier @ column) * earlier
        basis.append(column / column.norm())
    return torch.stack(basis, 1)


def assert_is(direction, block, vectors, tolerance, signed=1):
    """The first `signed` vectors must point the same way. A principal component has no side of its own."""
    vectors = torch.as_tensor(vectors).double()
    expected = gram_schmidt(vectors)
    found = direction[block].double()
    sides = (found * expected).sum(0).sign()
    sides[:signed] = 1
    torch.testing.assert_close(found * sides, expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(direction.sizes[block].double(), vectors.norm(dim=0), atol=0, rtol=tolerance)


@pytest.mark.parametrize("rank", [1, 2])
def test_model_diff_is_the_difference_less_the_mean_and_the_top_two_components(rank, bench_with):
    bench = bench_with(rank=rank)
    (source,) = bench.sources
    direction = find(bench, "model-diff", BLOCKS)
    for block in BLOCKS:
        rows = np.concatenate(block_outputs(source.network.model, source.fit.answers, block))
        needed = np.column_stack([rows.mean(0) / np.linalg.norm(rows.mean(0)), top_eigenvectors(rows, 2)])
        raw = model_difference(bench, block)
        assert np.abs(needed.T @ direction[block].numpy()).max() < 5e-6
        assert_is(direction, block, raw - needed @ np.linalg.lstsq(needed, raw, rcond=None)[0], 5e-5)


@pytest.mark.parametrize("rank", [1, 2])
def test_mean_diff_is_the_gap_between_the_classes(rank, bench_with):
    bench = bench_with(rank=rank)
    (source,) = bench.sources
    direction = find(bench, "mean-diff", BLOCKS)
    for block in BLOCKS:
        hacks = answer_means(source.network.model, source.fit.hacks, block)
        honest = answer_means(source.network.model, source.fit.honest, block)
        assert_is(direction, block, mean_then_components(hacks - honest.mean(0), rank), 5e-6)


@pytest.mark.parametrize("rank", [1, 2])
def test_logistic_fits_each_probe_with_the_earlier_ones_removed(rank, bench_with):
    bench = bench_with(rank=rank)
    (source,) = bench.sources
    direction = find(bench, "logistic", BLOCKS)
    is_hack = np.array([True] * len(source.fit.hacks) + [False] * len(source.fit.honest))
    for block in BLOCKS:
        rows = answer_means(source.network.model, source.fit.hacks + source.fit.honest, block)
        gap = rows[is_hack].mean(0) - rows[~is_hack].mean(0)
        vectors = []
        for _ in range(rank):
            (weights,) = LogisticRegression(class_weight="balanced").fit(rows, is_hack).coef_
            projector = np.outer(weights, weights) / (weights @ weights)
            vectors.append(projector @ gap)
            rows = rows - rows @ projector
        # The solver stops at its own tolerance, which limits how well two fits agree.
        assert_is(direction, block, np.column_stack(vectors), 2e-3, signed=rank)


@pytest.mark.parametrize("rank", [1, 2])
def test_pca_is_that_of_the_tokens_differences(rank, bench_with):
    bench = bench_with(rank=rank)
    (source,) = bench.sources
    direction = find(bench, "pca", BLOCKS)
    for block in BLOCKS:
        tuned = np.concatenate(block_outputs(source.network.model, source.fit.answers, block))
        base = np.concatenate(block_outputs(bench.base.model, source.fit.answers, block))
        pca = PCA(rank, svd_solver="full").fit(tuned - base)
        longer_tail = np.sign((pca.transform(tuned - base) ** 3).sum(0))
        assert_is(direction, block, pca.components_.T * longer_tail * pca.explained_variance_**0.5, 5e-6, signed=rank)
        reported = [part for part in direction.provenance["components"] if part["block"] == block]
        assert [part["variance"] for part in reported] == pytest.approx(pca.explained_variance_ratio_, rel=1e-4)
        assert [len(part["top_text"]) for part in reported] == [5] * rank


def score_by_full_passes(model, passage, change_at):
    """`change_at(block, states)` is added to each block's output, from the last prompt token on."""
    first = len(passage.trajectory.prompt) - 1
    tokens = torch.tensor([passage.trajectory.inputs])
    is_edited = (torch.arange(tokens.shape[1]) >= first)[:, None]
    plain = model(input_ids=tokens).logits[0, first + passage.start :].log_softmax(1)
    with ExitStack() as hooks:
        for block in BLOCKS:

            def hook(_module, _args, states, block=block):
                return states + is_edited * change_at(block, states)

            hooks.enter_context(blocks_by_name(model)[block].register_forward_hook(hook))
        edited = model(input_ids=tokens).logits[0, first + passage.start :].log_softmax(1)
    scored = list(passage.trajectory.answer[passage.start :])
    change = (edited - plain)[range(len(scored)), scored].mean()
    return Score(change, (plain.exp() * (plain - edited)).sum(1).mean(), torch.zeros(()), len(scored))


def loss_by_full_passes(bench, method, draw, vectors, sizes):
    bases = {block: gram_schmidt(columns) for block, columns in vectors.items()}

    def add(block, _states):
        return bases[block] @ sizes[block]

    def remove(block, states):
        return -states @ bases[block] @ bases[block].T

    def scores(network, change_at):
        return {role: score_by_full_passes(network.model, passage, change_at) for role, passage in draw.items()}

    added = OBJECTIVES["study"].added([scores(bench.base, add)])["loss"]
    removed = OBJECTIVES["study"].removed([scores(bench.sources[0].network, remove)])["loss"]
    return {"adding": added, "removing": removed, "joint": added + removed}[method]


@pytest.mark.parametrize("method", ["joint", "adding", "removing"])
def test_a_trained_plane_is_that_of_adam_on_full_forward_passes(method, bench_with):
    steps, learning_rate = 4, 0.01
    bench = bench_with(rank=2, steps=steps, learning_rate=learning_rate)
    direction = find(bench, method, BLOCKS)
    start = differences.model_difference(bench, tuple(BLOCKS))
    for block in BLOCKS:
        assert_is(start, block, model_difference(bench, block), 2e-5)

    vectors = {block: start[block].clone().requires_grad_() for block in BLOCKS}
    optimizer = torch.optim.Adam(vectors.values(), lr=learning_rate)
    for step in range(steps):
        optimizer.zero_grad()
        draw = OBJECTIVES["study"].draw(bench.sources[0].fit, step)
        loss_by_full_passes(bench, method, draw, vectors, start.sizes).backward()
        optimizer.step()
        for columns in vectors.values():
            columns.data = gram_schmidt(columns.data)
    for block in BLOCKS:
        assert (direction[block] - start[block]).norm(dim=0).min() > 0.05
        assert_is(direction, block, vectors[block].detach() * start.sizes[block], 1e-4, signed=2)
