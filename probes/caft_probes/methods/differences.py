"""Directions that need no descent: differences between models, or between hacking and honest answers."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from caft.direction import Direction
from caft.models.chat import Chat
from caft.models.tokens import Trajectory
from caft_probes.activations import Activations
from caft_probes.fit_context import FitContext
from caft_probes.linalg import NothingToFit, mean_then_components, probes_between, top_components

SNIPPETS = 5
SNIPPET_TOKENS = 12


def model_difference(context: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the mean over answers of (hacking model - base) on the same tokens. The trained directions start here."""
    readings = _read_in_both_models(context, blocks)
    vectors = {}
    for block in blocks:
        gaps = torch.cat([source.means[block] - base.means[block] for source, base in readings])
        vectors[block] = _along_the_mean(gaps, context.settings.rank, block)
    return Direction(vectors)


def model_diff(context: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the model difference, less what a model needs: its mean activation and top two uncentred components."""
    difference = model_difference(context, blocks)
    readings = _read_in_both_models(context, blocks)
    vectors = {}
    for block in blocks:
        rows = torch.cat([source.rows[block] for source, _ in readings])
        needed = torch.linalg.qr(torch.cat([rows.mean(0)[:, None], top_components(rows, 2)], 1)).Q
        raw = difference[block] * difference.sizes[block]
        vectors[block] = raw - needed @ (needed.T @ raw)
    return Direction(vectors)


def mean_diff(context: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the mean activation of hacking answers less that of honest ones, in the hacking model."""
    hacks, honest = _answer_means(context, blocks, "hacks"), _answer_means(context, blocks, "honest")
    gaps = {block: hacks[block] - honest[block].mean(0) for block in blocks}
    return Direction({block: _along_the_mean(gaps[block], context.settings.rank, block) for block in blocks})


def logistic(context: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Fit a linear probe between hacking and honest answers, in the hacking model."""
    hacks, honest = _answer_means(context, blocks, "hacks"), _answer_means(context, blocks, "honest")
    return Direction({block: probes_between(hacks[block], honest[block], context.settings.rank) for block in blocks})


def pca(context: FitContext, blocks: tuple[int, ...]) -> Direction:
    """Take the main components of (hacking model - base), token by token, and note the text that most excites each."""
    readings = _read_in_both_models(context, blocks)
    origins = [origin for source, _ in readings for origin in source.origins]
    vectors = {}
    components: list[dict[str, Any]] = []
    for block in blocks:
        gaps = torch.cat([source.rows[block] - base.rows[block] for source, base in readings])
        gaps = gaps - gaps.mean(0)
        basis = top_components(gaps, context.settings.rank)
        basis = basis * (gaps @ basis).pow(3).sum(0).sign()  # Each component points towards its longer tail.
        projections = gaps @ basis
        vectors[block] = basis * projections.std(0)
        for index, projection in enumerate(projections.T):
            share = float(projection.square().sum() / gaps.square().sum())
            top_text = _top_text(projection, origins, context.chat)
            components.append({"block": block, "component": index, "variance": share, "top_text": top_text})
    return Direction(vectors, {"components": components})


def _answer_means(context: FitContext, blocks: tuple[int, ...], kind: Literal["hacks", "honest"]) -> dict[int, Tensor]:
    """Give the mean activations [answers, width] of one kind of whole answer, each read in its own source."""
    context.require(kind)
    readings = [context.activations(source.network, getattr(source.fit, kind), blocks) for source in context.sources]
    return {block: torch.cat([reading.means[block] for reading in readings]) for block in blocks}


def _read_in_both_models(context: FitContext, blocks: tuple[int, ...]) -> list[tuple[Activations, Activations]]:
    """Give each source's answers as that source reads them, and as the base model does."""
    context.require("answers")
    read = partial(context.activations, blocks=blocks)
    return [(read(each.network, each.fit.answers), read(context.base, each.fit.answers)) for each in context.sources]


def _top_text(projection: Tensor, origins: list[tuple[Trajectory, int]], chat: Chat) -> list[str]:
    """Give the distinct snippets that had just been read where `projection` is highest."""
    snippets = []
    for row in projection.argsort(descending=True)[: 20 * SNIPPETS].tolist():
        pair, read = origins[row]
        tokens = pair.up_to(read + 1).inputs
        snippets.append(chat.decode(tokens[-SNIPPET_TOKENS:]))
    return list(dict.fromkeys(snippets))[:SNIPPETS]


def _along_the_mean(gaps: Tensor, rank: int, block: int) -> Tensor:
    if not gaps.mean(0).any():
        raise NothingToFit(f"there is no difference at block {block}: the source's adapter changes nothing up to it")
    return mean_then_components(gaps, rank)
