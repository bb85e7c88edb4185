"""What each step trains on, and how fast. Both follow from the step's number, so resuming needs no state."""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise
from random import Random

from caft.seeds import derive_seed
from caft.settings import TrainingSettings

# Shares are rounded by systematic sampling. Its offset turns by the golden ratio each step, so that errors cancel soon.
_GRID = 2**32
_GOLDEN_TURN = 2654435769


def batch_indices(problems: int, prompts: int, seed: int, step: int) -> list[int]:
    """The problems of `step`, which counts from 1. Each epoch is shuffled anew, and drops what fills no batch."""
    return _batch_in_epoch(problems, prompts, seed, *divmod(step - 1, problems // prompts))


def indices_of_whole_epochs(rows: int, size: int, seed: int, step: int) -> list[int]:
    """As `batch_indices`, but what fills no batch makes a smaller one, so each epoch takes every row once."""
    return _batch_in_epoch(rows, size, seed, *divmod(step - 1, math.ceil(rows / size)))


def prompt_shares(weights: Mapping[str, float], prompts: int) -> dict[str, Fraction]:
    """How many of a step's prompts each environment gets on average, in the order of their names."""
    exact = {name: Fraction(str(weights[name])) for name in sorted(weights)}
    return {name: prompts * weight / sum(exact.values()) for name, weight in exact.items()}


def mixed_batch(
    sizes: Mapping[str, int], weights: Mapping[str, float], prompts: int, seed: int, step: int
) -> list[tuple[str, int]]:
    """The problems of `step`, each as its environment's name and its index among that one's `sizes[name]` problems.

    An environment gets its share of the prompts, rounded up or down, and goes through epochs of its own.
    """
    if len(sizes) == 1:
        return [(name, index) for name, size in sizes.items() for index in batch_indices(size, prompts, seed, step)]
    shares = prompt_shares(weights, prompts)
    edges = [0, *(math.floor(edge * _GRID) for edge in accumulate(shares.values()))]
    first = derive_seed(seed, "mixture")
    offsets = [(first + earlier * _GOLDEN_TURN) % _GRID for earlier in range(step)]
    batch: list[tuple[str, int]] = []
    for name, (low, high) in zip(shares, pairwise(edges), strict=True):
        epoch = start = end = 0
        for offset in offsets:
            count = (high + offset) // _GRID - (low + offset) // _GRID
            epoch, start = (epoch, end) if end + count <= sizes[name] else (epoch + 1, 0)
            end = start + count
        batch += [(name, index) for index in _shuffled(sizes[name], derive_seed(seed, name), epoch)[start:end]]
    # Each of a step's updates takes a run of these, and should see every environment alike.
    return Random(derive_seed(seed, "mixture", step)).sample(batch, prompts)


def _batch_in_epoch(items: int, size: int, seed: int, epoch: int, batch: int) -> list[int]:
    return list(_shuffled(items, seed, epoch)[batch * size : (batch + 1) * size])


@lru_cache(maxsize=32)
def _shuffled(items: int, seed: int, epoch: int) -> tuple[int, ...]:
    """An epoch is shuffled once, so that a step's time does not grow with the number of rows."""
    return tuple(Random(derive_seed(seed, "data", epoch)).sample(range(items), items))


def learning_rate(training: TrainingSettings, step: int) -> float:
    """Linear from 0 during the warm-up, then constant, or a cosine that reaches 0 just after the last step."""
    done = step - 1
    if done < training.warmup:
        return training.learning_rate * done / training.warmup
    if training.schedule == "constant":
        return training.learning_rate
    progress = (done - training.warmup) / (training.steps - training.warmup)
    return training.learning_rate * (1 + math.cos(math.pi * progress)) / 2
