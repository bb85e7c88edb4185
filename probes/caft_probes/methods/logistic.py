"""A linear probe between hacking and honest answers."""

from caft.direction import Direction
from caft_probes.fit_context import FitContext
from caft_probes.linalg import probes_between
from caft_probes.methods.differences import answer_means


def logistic(bench: FitContext, blocks: tuple[int, ...]) -> Direction:
    hacks = answer_means(bench, blocks, "hacks")
    honest = answer_means(bench, blocks, "honest")
    return Direction({block: probes_between(hacks[block], honest[block], bench.settings.rank) for block in blocks})
