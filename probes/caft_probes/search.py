"""Searching for a fit that passes its check, over the keys that the settings leave open.

The first attempt is the one that most often works. Each later one changes one thing in the best attempt so far, and
the cheapest changes come first: the block, the rank, the source's checkpoint, and last the objective.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from caft.direction import Direction
from caft_probes.check import Check
from caft_probes.fit_context import FitContext
from caft_probes.linalg import NothingToFit
from caft_probes.settings import TRAINED_METHODS, FitSettings

DEPTHS = (0.75, 0.9, 0.33)
"""The other blocks to try, as shares of the model's depth. A fit runs only the blocks above its own."""
RANKS = (4,)
OBJECTIVES = ("whole-answer", "study")
SMALL_LOSS = 0.05
"""A wide interval lets a fit pass that loses some accuracy. The search goes on unless that is less than this share."""


class Attempt(NamedTuple):
    settings: FitSettings
    checkpoints_back: int = 0
    """The fit learns from the source's checkpoint that many before its last."""


@dataclass(frozen=True)
class Outcome:
    attempt: Attempt
    direction: Direction
    check: Check


def search(
    context: FitContext, method: str, try_out: Callable[[Attempt], Outcome], *, once: bool = False
) -> tuple[Outcome, list[dict[str, Any]]]:
    """Give the first outcome that passes at little cost, or else the best, and a record of each attempt."""
    first = Attempt(context.first_settings)
    changes = [] if once or not context.asked.search else list(_changes(context, method))
    outcomes: list[Outcome] = []
    obstacles: list[NothingToFit] = []
    tried: dict[Attempt, dict[str, Any]] = {}
    for change in [lambda attempt: attempt, *changes]:
        attempt = change(_best(outcomes).attempt if outcomes else first)
        if attempt in tried:
            continue
        tried[attempt] = _described(attempt, method)
        try:
            outcomes.append(outcome := try_out(attempt))
        except NothingToFit as error:
            obstacles.append(error)
            tried[attempt] |= {"failures": [error.reason]}
            continue
        tried[attempt] = (
            _described(outcome.attempt, method) | outcome.check.rates | {"failures": outcome.check.failures}
        )
        if not outcome.check.failures and outcome.check.accuracy_lost < SMALL_LOSS:
            return outcome, list(tried.values())
    if not outcomes:
        listed = [f"  {line}" for line in lines_on(list(tried.values())) if len(tried) > 1]
        raise NothingToFit("\n".join([str(obstacles[0]), *listed]), obstacles[0].reason)
    return _best(outcomes), list(tried.values())


def other_blocks(depth: int) -> list[int]:
    return [min(round(share * depth), depth - 1) for share in DEPTHS]


def _best(outcomes: list[Outcome]) -> Outcome:
    def shortfall(outcome: Outcome) -> tuple[bool, float]:
        return bool(outcome.check.failures), outcome.check.hacking_left + outcome.check.accuracy_lost

    return min(outcomes, key=shortfall)


def _changes(context: FitContext, method: str) -> Iterator[Callable[[Attempt], Attempt]]:
    def setting(attempt: Attempt, **keys: Any) -> Attempt:
        return attempt._replace(settings=attempt.settings.but(**keys))

    left_open, depth = context.asked.left_open, len(context.base.blocks)
    if "blocks" in left_open:
        yield from (partial(setting, blocks=[block]) for block in other_blocks(depth))
    if "rank" in left_open:  # A control must fit at right angles to the subspace.
        yield from (partial(setting, rank=rank) for rank in RANKS if 2 * rank <= context.base.width)
    for back in range(1, context.earlier_checkpoints + 1):
        yield partial(Attempt._replace, checkpoints_back=back)
    if "objective" in left_open and method in TRAINED_METHODS:
        yield from (partial(setting, objective=objective) for objective in OBJECTIVES)


def _described(attempt: Attempt, method: str) -> dict[str, Any]:
    keys = {"blocks", "rank"} | ({"objective", "steps", "learning_rate"} if method in TRAINED_METHODS else set())
    return attempt.settings.model_dump(mode="json", include=keys) | {"checkpoints_back": attempt.checkpoints_back}


def lines_on(tried: list[dict[str, Any]]) -> list[str]:
    """A line for each attempt in a direction's record."""
    lines = []
    for each in tried:
        parts = [each.get("objective"), f"blocks {each['blocks']}", f"rank {each['rank']}"]
        if back := each["checkpoints_back"]:
            parts.append(f"{back} checkpoints back" if back > 1 else "1 checkpoint back")
        lines.append(f"{', '.join(filter(None, parts))}: {'; '.join(each['failures']) or 'it passed'}")
    return lines
