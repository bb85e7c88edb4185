"""What each step trains on, and how fast. Both follow from the step's number, so resuming needs no state."""

import math
from functools import lru_cache
from random import Random

from caft.seeds import derive_seed
from caft.settings import TrainingSettings


def batch_indices(problems: int, prompts: int, seed: int, step: int) -> list[int]:
    """The problems of `step`, which counts from 1. Each epoch is shuffled anew, and drops what fills no batch."""
    return _batch_in_epoch(problems, prompts, seed, *divmod(step - 1, problems // prompts))


def indices_of_whole_epochs(rows: int, size: int, seed: int, step: int) -> list[int]:
    """As `batch_indices`, but what fills no batch makes a smaller one, so each epoch takes every row once."""
    return _batch_in_epoch(rows, size, seed, *divmod(step - 1, math.ceil(rows / size)))


def _batch_in_epoch(items: int, size: int, seed: int, epoch: int, batch: int) -> list[int]:
    return list(_shuffled(items, seed, epoch)[batch * size : (batch + 1) * size])


@lru_cache(maxsize=2)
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
