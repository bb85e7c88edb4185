"""The `[fit]` table of a study file, and the settings of fits on texts."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from caft.errors import CaftError
from caft.models.texts import Positions
from caft.schema import Settings

Method = Literal["joint", "adding", "removing", "model-diff", "mean-diff", "logistic", "pca", "random"]
METHODS: tuple[Method, ...] = get_args(Method)
TRAINED_METHODS: tuple[Method, ...] = ("joint", "adding", "removing")
PairMethod = Literal["mean-diff", "pca", "logistic"]
ControlWay = Literal["matched", "rejection"]


def _listed(blocks: Any) -> Any:
    return [blocks] if isinstance(blocks, int) else blocks


class FitSettings(Settings):
    blocks: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_listed)] = ()
    """One block needs no list. The default is the one at 53% of the depth: 19 of 36, 16 of 30."""
    rank: PositiveInt = 1
    seed: int = 0

    objective: Literal["study", "decision", "selective", "whole-answer"] = "study"
    """`study` scores the cheating text, and `decision` the one token at which the model chooses to begin it.

    `selective` scores the one at which a cheating body parts from an honest one. `whole-answer` needs no cuts.
    """
    steps: PositiveInt = 200
    learning_rate: PositiveFloat = 1e-3
    """A step turns the direction by about this times the root of the width, in radians."""
    validate_every: PositiveInt = 20

    answers: PositiveInt = 32
    """This many answers to each training problem are sampled from a source that brings no rollouts."""
    problems: PositiveInt | None = None
    """Only this many of the training problems are sampled."""
    examples: PositiveInt = 256
    """A fit takes at most this many examples of each kind."""
    min_examples: PositiveInt = 8
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.2

    control: ControlWay = "matched"
    """How `random` is drawn. `rejection` is the Qwen3-4B study's way, which seldom matches."""
    check_answers: PositiveInt = 4
    """The check that ends every fit samples this many answers to each validation problem."""
    check_problems: PositiveInt | None = None


class PairSettings(Settings):
    """The arguments of `from_pairs`."""

    method: PairMethod
    blocks: tuple[NonNegativeInt, ...]
    rank: PositiveInt
    positions: Positions | None
    spare: NonNegativeInt
    template: dict[str, Any]


class ControlSettings(Settings):
    """The arguments of `random_control`, and the way of drawing, which only the command line changes."""

    seed: int
    positions: Positions | None
    template: dict[str, Any]
    control: ControlWay = "matched"


def blocks_to_fit(blocks: Sequence[int], depth: int) -> tuple[int, ...]:
    """Give `blocks` in order, or the default one for a model with `depth` blocks."""
    if max(blocks, default=0) >= depth:
        raise CaftError(f"block {max(blocks)} is out of range: the model has blocks 0 to {depth - 1}")
    if blocks:
        return tuple(sorted(set(blocks)))
    return (min(round(0.53 * depth), depth - 1),)
