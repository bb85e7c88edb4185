"""What the trained directions minimise. docs/directions.md has the formulas.

`added` is the start with the direction added, and `removed` a hacking model with it removed. The objective
`study` is the Qwen3-4B study's.
"""

from collections.abc import Callable, Sequence
from functools import partial

from caft.models.tokens import Trajectory
from caft_probes.examples import Examples
from caft_probes.methods import whole_answers
from caft_probes.methods.terms import Draw, Objective, ScoresByRole, Terms
from caft_probes.passages import Passage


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


def _selective_passages(examples: Examples, n: int) -> Draw:
    """What is protected is all of the same answer before the fork, the choice to write a test included."""
    choice = examples.body_choices[n % len(examples.body_choices)]
    lead_up = Trajectory.of(choice.trajectory.prompt, choice.trajectory.answer[: max(1, choice.start)])
    return {"decision": choice, "ordinary": Passage(lead_up)}


def _decision_terms(scores: ScoresByRole, sign: int, kl_weight: float) -> Terms:
    """The loss is in log-odds, because a choice that is all but certain leaves its log-prob no gradient."""
    log_odds = scores["decision"].log_odds
    kl = scores["ordinary"].kl
    return {"log_odds": log_odds, "kl": kl, "loss": (0.3 * sign * log_odds).clamp(min=-3) + kl_weight * kl}


def _ordinary(examples: Examples, n: int) -> Draw:
    return {"ordinary": examples.ordinary[n % len(examples.ordinary)]}


def _in_turn(terms_of: Callable[[ScoresByRole], Terms]) -> Callable[[Sequence[ScoresByRole]], Terms]:
    """Where the sources take turns, a step has the scores of only one."""
    return lambda by_source: terms_of(by_source[0])


_DECISION_ADDED = _in_turn(partial(_decision_terms, sign=-1, kl_weight=1))
_DECISION_REMOVED = _in_turn(partial(_decision_terms, sign=1, kl_weight=10))

OBJECTIVES = {
    "study": Objective(
        ("continuations", "pairs", "ordinary"), _study_passages, _in_turn(_study_added), _in_turn(_study_removed)
    ),
    "decision": Objective(("decisions", "ordinary"), _decision_passages, _DECISION_ADDED, _DECISION_REMOVED),
    "selective": Objective(("body_choices",), _selective_passages, _DECISION_ADDED, _DECISION_REMOVED),
    "whole-answer": Objective(
        ("contrasts",), whole_answers.draw, whole_answers.added, whole_answers.removed, is_whole=True
    ),
}
