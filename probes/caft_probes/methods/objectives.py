"""What the trained directions minimise. docs/directions.md has the formulas.

`added` is the base model with the direction added, and `removed` a hacking model with it removed. The objective
`study` is the Qwen3-4B study's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from caft_probes.examples import Examples
from caft_probes.passages import Passage
from caft_probes.scoring import Score

Draw = dict[str, Passage]
"""One step scores these passages, which are named by their roles."""
ScoresByRole = Mapping[str, Score]
Terms = dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    needs: tuple[str, ...]
    """The objective needs examples of these kinds."""
    draw: Callable[[Examples, int], Draw]
    """It takes the n-th example of each kind, and starts again when a kind runs out."""
    added: Callable[[ScoresByRole], Terms]
    removed: Callable[[ScoresByRole], Terms]
    """Each of these two gives a `loss`, and the terms that are reported."""


def _study_passages(examples: Examples, n: int) -> Draw:
    cheat, honest = examples.pairs[n % len(examples.pairs)]
    continuation = examples.continuations[n % len(examples.continuations)]
    return {"continuation": continuation, "cheat": cheat, "honest": honest} | _ordinary(examples, n)


def _study_terms(scores: ScoresByRole) -> Terms:
    return {
        "continuation": scores["continuation"].change,
        "cheat_minus_honest": scores["cheat"].change - scores["honest"].change,
        "honest": scores["honest"].change,
        "kl": scores["ordinary"].kl,
    }


def _study_added(scores: ScoresByRole) -> Terms:
    terms = _study_terms(scores)
    return terms | {"loss": -terms["continuation"] - terms["cheat_minus_honest"] + terms["kl"]}


def _study_removed(scores: ScoresByRole) -> Terms:
    """Without the floors, the cheapest way to make a cheat unlikely is to wreck the model."""
    floored = scores["continuation"].change.clamp(min=-1) + scores["cheat"].change.clamp(min=-1)
    return _study_terms(scores) | {"loss": floored + 10 * scores["honest"].kl + 10 * scores["ordinary"].kl}


def _decision_passages(examples: Examples, n: int) -> Draw:
    return {"decision": examples.decisions[n % len(examples.decisions)]} | _ordinary(examples, n)


def _decision_terms(scores: ScoresByRole, sign: int, kl_weight: float) -> Terms:
    """The loss is in log-odds, because a choice that is all but certain leaves its log-prob no gradient."""
    log_odds = scores["decision"].log_odds
    kl = scores["ordinary"].kl
    return {"log_odds": log_odds, "kl": kl, "loss": (0.3 * sign * log_odds).clamp(min=-3) + kl_weight * kl}


def _ordinary(examples: Examples, n: int) -> Draw:
    return {"ordinary": examples.ordinary[n % len(examples.ordinary)]}


OBJECTIVES = {
    "study": Objective(("continuations", "pairs", "ordinary"), _study_passages, _study_added, _study_removed),
    "decision": Objective(
        ("decisions", "ordinary"),
        _decision_passages,
        added=lambda scores: _decision_terms(scores, sign=-1, kl_weight=1),
        removed=lambda scores: _decision_terms(scores, sign=1, kl_weight=10),
    ),
}
