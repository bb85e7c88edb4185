"""The `[fit]` table of a study file, and the settings of fits on texts."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from caft.errors import CaftError
from caft.models.texts import Positions
from caft.schema import Settings

Method = Literal["joint", "adding", "removing", "model-diff", "mean-diff", "logistic", "pca", "random"]
METHODS: tuple[Method, ...] = get_args(Method)
TRAINED_METHODS: tuple[Method, ...] = ("joint", "adding", "removing")
PairMethod = Literal["mean-diff", "pca", "logistic"]
FitScope = Literal["response", "weights"]
ControlWay = Literal["matched", "rejection"]

RECIPE = ("objective", "blocks", "rank", "steps", "learning_rate")
"""The keys that say how to fit. A search chooses those that are left out."""
_SEARCH_STEPS = 60
_SEARCH_RADIANS = 0.15


def _listed(blocks: Any) -> Any:
    return [blocks] if isinstance(blocks, int) else blocks


class FitSettings(Settings):
    search: bool = False
    """Try other values of the recipe's keys that are left out, until a fit passes. By default, if all are left out."""
    must_pass: bool = True
    """A study trains no arm under this direction's removal if the fit failed its check."""
    scope: FitScope = "response"
    """The removal that the direction is fitted and checked under."""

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

    @model_validator(mode="before")
    @classmethod
    def _search_unless_told_how(cls, values: Any) -> Any:
        return {"search": not values.keys() & RECIPE} | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _weights_take_one_basis(self) -> Self:
        if self.scope == "weights" and len({*self.blocks}) > 1:
            raise ValueError("scope weights takes one direction for the whole model, so give at most one block")
        return self

    @property
    def left_open(self) -> set[str]:
        """The keys that a search chooses. No copy or record holds them, since a key that is given stays fixed."""
        return {*RECIPE} - self.model_fields_set if self.search else set()

    @model_serializer(mode="wrap")
    def _dump_what_is_fixed(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key not in self.left_open}

    def __iter__(self) -> Any:
        return (item for item in super().__iter__() if item[0] not in self.left_open)

    def results_depend_on(self) -> dict[str, Any]:
        return self.model_dump(exclude={"must_pass"})

    def of_examples(self) -> dict[str, Any]:
        """Fits that agree in these keys can share their sources' examples."""
        return self.model_dump(include={"answers", "problems", "examples", "min_examples", "validation_share"})

    def first_attempt(self, depth: int, width: int) -> Self:
        """The settings that a fit on a model of this shape begins with, in which no key is left open."""
        chosen = {"objective": "decision", "steps": _SEARCH_STEPS, "learning_rate": _SEARCH_RADIANS / width**0.5}
        keys = {key: value for key, value in chosen.items() if key in self.left_open}
        return self.but(search=False, blocks=blocks_to_fit(self.blocks, depth), **keys)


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
