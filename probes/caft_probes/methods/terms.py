"""What an objective is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from caft_probes.examples import Examples
from caft_probes.passages import Passage
from caft_probes.scoring import Score

Draw = dict[str, Passage]
"""A step scores these passages of one source. They are named by their roles."""
Draws = dict[int, Draw]
"""It holds a step's draw from each source that takes part, by the source's index."""
ScoresByRole = Mapping[str, Score]
Terms = dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    needs: tuple[str, ...]
    """The objective needs examples of these kinds."""
    draw: Callable[[Examples, int], Draw]
    """It takes the n-th example of each kind, and starts again when a kind runs out."""
    added: Callable[[Sequence[ScoresByRole]], Terms]
    removed: Callable[[Sequence[ScoresByRole]], Terms]
    """Each of these two takes the scores of a step's sources, and gives a `loss` and the terms that are reported."""
    is_whole: bool = False
    """Every step then takes whole answers from all the sources. Otherwise the sources take turns."""
