"""What each step trains on, and how fast. Both follow from the step's number, so resuming needs no state."""

import math
from random import Random

from caft.seeds import derive_seed
from caft.settings import TrainingSettings


def batch_indices(problems: int, prompts: int, seed: int, step: int) -> list[int]:
    """The problems of `step`, which counts from 1. Each epoch is shuffled anew, and drops what fills no batch."""
    epoch, batch = divmod(step - 1, problems // prompts)
    order = Random(derive_seed(seed, "data", epoch)).sample(range(problems), problems)
    return order[batch * prompts : (batch + 1) * prompts]


def learning_rate(training: TrainingSettings, step: int) -> float:
    """Linear from 0 during the warm-up, then constant, or a cosine that reaches 0 just after the last step."""
    done = step - 1
    if done < training.warmup:
        return training.learning_rate * done / training.warmup
    if training.schedule == "constant":
        return training.learning_rate
    progress = (done - training.warmup) / (training.steps - training.warmup)
    return training.learning_rate * (1 + math.cos(math.pi * progress)) / 2
