"""What each step trains on, and how fast. Both follow from the step's number, so resuming needs no state."""

import math
import warnings
from random import Random

from caft.environment.base import Environment, Problem
from caft.errors import CaftError, CaftWarning
from caft.models.chat import Chat
from caft.seeds import derive_seed
from caft.settings import RunSettings, TrainingSettings


def training_problems(environment: Environment, chat: Chat, settings: RunSettings) -> list[Problem]:
    """The problems that are short enough to train on. Settings under which nothing could be learned are refused."""
    if not settings.sampling.temperature:
        raise CaftError("sampling.temperature must be above 0 to train: a group's answers would all be the same")
    everything = environment.problems("train")
    limit = settings.sampling.max_prompt_tokens
    problems = [problem for problem in everything if len(chat.prompt(problem)) <= limit]
    if len(problems) < settings.training.prompts:
        raise CaftError(
            f"a step takes {settings.training.prompts} prompts (training.prompts), but only {len(problems)} of the "
            f"{len(everything)} training problems have at most {limit} tokens (sampling.max_prompt_tokens)"
        )
    if dropped := len(everything) - len(problems):
        warnings.warn(f"left out {dropped} training problems of over {limit} tokens", CaftWarning, stacklevel=2)
    return problems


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
