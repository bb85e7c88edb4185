"""The `[fit]` table of a study file."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from caft.errors import CaftError
from caft.schema import Settings

Method = Literal["joint", "adding", "removing", "model-diff", "mean-diff", "logistic", "pca", "random"]
METHODS: tuple[Method, ...] = get_args(Method)


class FitSettings(Settings):
    blocks: tuple[NonNegativeInt, ...] = ()
    """By default, the one block at 53% of the depth: 19 of 36, 16 of 30."""
    rank: PositiveInt = 1
    seed: int = 0

    objective: Literal["study", "decision"] = "study"
    """`study` scores the cheating text. `decision` scores the one token at which the model chooses to write it."""
    steps: PositiveInt = 200
    learning_rate: PositiveFloat = 1e-3
    """A step turns the direction by about this times the root of the width, in radians."""
    validate_every: PositiveInt = 20

    answers: PositiveInt = 32
    """Answers to sample for each training problem, from a source that brings no rollouts."""
    problems: PositiveInt | None = None
    """Sample only this many of the training problems."""
    examples: PositiveInt = 256
    """The most examples of each kind to fit on."""
    min_examples: PositiveInt = 8
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.2

    control: Literal["matched", "rejection"] = "matched"
    """How `random` is drawn. `rejection` is the study's way, which seldom matches."""
    check_answers: PositiveInt = 4
    """Answers to each validation problem in the sampling that ends every fit."""
    check_problems: PositiveInt | None = None


def blocks_to_fit(blocks: Sequence[int], depth: int) -> tuple[int, ...]:
    """`blocks` in order, or the default one for a model with `depth` blocks."""
    if max(blocks, default=0) >= depth:
        raise CaftError(f"block {max(blocks)} is out of range: the model has blocks 0 to {depth - 1}")
    return tuple(sorted(set(blocks))) or (min(round(0.53 * depth), depth - 1),)
