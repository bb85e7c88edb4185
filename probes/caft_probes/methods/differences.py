"""Directions that need no training: differences between models, or between hacking and honest answers."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from caft.direction import Direction
from caft.models.chat import Chat
from caft.models.tokens import Trajectory
from caft_probes.activations import Activations
from caft_probes.fit_context import FitContext
from caft_probes.linalg import NothingToFit, mean_then_components, top_components

SNIPPETS = 5
SNIPPET_TOKENS = 12


class _BothModels(NamedTuple):
    """One source's answers, as read by that source and by the base model."""

    source: Activations
    base: Activations


def model_difference(bench: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the mean over answers of (hacking model - base) on the same tokens. The trained directions start here."""
    readings = _read_in_both_models(bench, blocks)
    vectors = {}
    for block in blocks:
        gaps = torch.cat([both.source.means[block] - both.base.means[block] for both in readings])
        vectors[block] = _along_the_mean(gaps, bench.settings.rank, block)
    return Direction(vectors)


def model_diff(bench: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the model difference, less what a model needs: its mean activation and top two uncentred components."""
    difference = model_difference(bench, blocks)
    readings = _read_in_both_models(bench, blocks)
    vectors = {}
    for block in blocks:
        rows = torch.cat([both.source.rows[block] for both in readings])
        needed = torch.linalg.qr(torch.cat([rows.mean(0)[:, None], top_components(rows, 2)], 1)).Q
        raw = difference[block] * difference.sizes[block]
        vectors[block] = raw - needed @ (needed.T @ raw)
    return Direction(vectors)


def mean_diff(bench: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the mean activation of hacking answers less that of honest ones, in the hacking model."""
    hacks = answer_means(bench, blocks, "hacks")
    honest = answer_means(bench, blocks, "honest")
    vectors = {}
    for block in blocks:
        gaps = hacks[block] - honest[block].mean(0)
        vectors[block] = _along_the_mean(gaps, bench.settings.rank, block)
    return Direction(vectors)


def pca(bench: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the main components of (hacking model - base), token by token, and note the text that most excites each."""
    readings = _read_in_both_models(bench, blocks)
    contexts = [context for both in readings for context in both.source.contexts]
    vectors = {}
    components: list[dict[str, Any]] = []
    for block in blocks:
        gaps = torch.cat([both.source.rows[block] - both.base.rows[block] for both in readings])
        gaps = gaps - gaps.mean(0)
        basis = top_components(gaps, bench.settings.rank)
        basis = basis * (gaps @ basis).pow(3).sum(0).sign()  # Each component points towards its longer tail.
        projections = gaps @ basis
        vectors[block] = basis * projections.std(0)
        for index, projection in enumerate(projections.T):
            share = float(projection.square().sum() / gaps.square().sum())
            top_text = _top_text(projection, contexts, bench.chat)
            components.append({"block": block, "component": index, "variance": share, "top_text": top_text})
    return Direction(vectors, {"components": components})


def answer_means(bench: FitContext, blocks: tuple[int, ...], kind: Literal["hacks", "honest"]) -> dict[int, Tensor]:
    """Give the mean activations [answers, width] of one kind of whole answer, each read in its own source."""
    bench.require(kind)
    readings = [bench.activations(source.network, getattr(source.fit, kind), blocks) for source in bench.sources]
    return {block: torch.cat([reading.means[block] for reading in readings]) for block in blocks}


def _read_in_both_models(bench: FitContext, blocks: tuple[int, ...]) -> list[_BothModels]:
    bench.require("answers")
    return [
        _BothModels(
            source=bench.activations(source.network, source.fit.answers, blocks),
            base=bench.activations(bench.base, source.fit.answers, blocks),
        )
        for source in bench.sources
    ]


def _top_text(projection: Tensor, contexts: list[tuple[Trajectory, int]], chat: Chat) -> list[str]:
    """Give the distinct snippets that had just been read where `projection` is highest."""
    snippets = []
    for row in projection.argsort(descending=True)[: 20 * SNIPPETS].tolist():
        pair, read = contexts[row]
        tokens = pair.prompt + pair.answer[:read]
        snippets.append(chat.decode(tokens[-SNIPPET_TOKENS:]))
    return list(dict.fromkeys(snippets))[:SNIPPETS]


def _along_the_mean(gaps: Tensor, rank: int, block: int) -> Tensor:
    if not gaps.mean(0).any():
        raise NothingToFit(f"there is no difference at block {block}: the source's adapter changes nothing up to it")
    return mean_then_components(gaps, rank)
