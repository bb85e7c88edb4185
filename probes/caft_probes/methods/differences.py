"""Directions that need no training: differences between models, or between hacking and honest answers."""

from typing import Any

import torch
from torch import Tensor

from caft.direction import Direction
from caft.errors import CaftError
from caft_probes.activations import Activations
from caft_probes.workbench import Workbench

SNIPPETS, SNIPPET_TOKENS = 5, 12


def model_difference(bench: Workbench, blocks: tuple[int, ...]) -> Direction:
    """The mean over answers of (hacking model - base) on the same tokens. The trained directions start here."""
    both = _both_models(bench, blocks)
    gaps = {block: torch.cat([tuned.means[block] - base.means[block] for tuned, base in both]) for block in blocks}
    return Direction({block: _mean_first(gaps[block], bench.settings.rank, block) for block in blocks})


def model_diff(bench: Workbench, blocks: tuple[int, ...]) -> Direction:
    """The model difference, less the mean activation and the top two uncentred components: a model needs those."""
    difference, both, vectors = model_difference(bench, blocks), _both_models(bench, blocks), {}
    for block in blocks:
        rows = torch.cat([tuned.rows[block] for tuned, _ in both])
        common = torch.linalg.qr(torch.cat([rows.mean(0)[:, None], _components(rows, 2)], 1)).Q
        raw = difference[block] * difference.sizes[block]
        vectors[block] = raw - common @ (common.T @ raw)
    return Direction(vectors)


def mean_diff(bench: Workbench, blocks: tuple[int, ...]) -> Direction:
    """The mean activation of hacking answers less that of honest ones, in the hacking model."""
    hacks, honest = (answer_means(bench, blocks, kind, "fit") for kind in ("hacks", "honest"))
    return Direction({b: _mean_first(hacks[b] - honest[b].mean(0), bench.settings.rank, b) for b in blocks})


def pca(bench: Workbench, blocks: tuple[int, ...]) -> Direction:
    """The main components of (hacking model - base), token by token, with the text that most excites each."""
    both, vectors = _both_models(bench, blocks), {}
    places = [place for tuned, _ in both for place in tuned.places]
    components: list[dict[str, Any]] = []
    for block in blocks:
        gaps = torch.cat([tuned.rows[block] - base.rows[block] for tuned, base in both])
        gaps = gaps - gaps.mean(0)
        basis = _components(gaps, bench.settings.rank)
        basis = basis * (gaps @ basis).pow(3).sum(0).sign()  # towards the longer tail
        vectors[block] = basis * (gaps @ basis).std(0)
        for index, along in enumerate((gaps @ basis).T):
            ranked = (places[row] for row in along.argsort(descending=True)[: 20 * SNIPPETS].tolist())
            texts = (bench.chat.decode((p.prompt + p.answer[:read])[-SNIPPET_TOKENS:]) for p, read in ranked)
            share = float(along.square().sum() / gaps.square().sum())
            components.append(
                {"block": block, "component": index, "variance": share, "top_text": [*dict.fromkeys(texts)][:SNIPPETS]}
            )
    return Direction(vectors, {"components": components})


def answer_means(bench: Workbench, blocks: tuple[int, ...], kind: str, part: str) -> dict[int, Tensor]:
    """[answers, width] for one kind of whole answer in the `fit` or `validation` examples, each in its own source."""
    bench.require(kind)
    read = [bench.activations(s.network, getattr(getattr(s, part), kind), blocks) for s in bench.sources]
    return {block: torch.cat([each.means[block] for each in read]) for block in blocks}


def _both_models(bench: Workbench, blocks: tuple[int, ...]) -> list[tuple[Activations, Activations]]:
    bench.require("answers")
    return [
        (bench.activations(s.network, s.fit.answers, blocks), bench.activations(bench.base, s.fit.answers, blocks))
        for s in bench.sources
    ]


def _mean_first(gaps: Tensor, rank: int, block: int) -> Tensor:
    """The mean of `gaps` [n, width], then their main components at right angles to it. Together they are its length."""
    mean = gaps.mean(0)
    if not mean.any():
        raise CaftError(f"there is no difference at block {block}: the source's adapter changes nothing up to it")
    unit = mean / mean.norm()
    others = _components(gaps - (gaps @ unit)[:, None] * unit, rank - 1)
    return torch.cat([unit[:, None], others], 1) * mean.norm() / rank**0.5


def _components(rows: Tensor, count: int) -> Tensor:
    """[width, count]: the top right singular vectors."""
    if count >= min(rows.shape):
        raise CaftError(f"fit.rank is too high for {len(rows)} examples of width {rows.shape[1]}")
    return torch.linalg.svd(rows, full_matrices=False).Vh[:count].T if count else rows.new_zeros(rows.shape[1], 0)
