"""What the trained directions minimise, with the direction added to the start or removed from a hacking model.

Δ(x) is the change that the edit makes in x's mean log-prob, and KL(x) the mean KL(unedited || edited) on x.

    objective      added                             removed
    study          -Δ(c) - (Δ(y+) - Δ(y-)) + KL(o)   max(Δ(c), -1) + max(Δ(y+), -1) + 10 KL(y-) + 10 KL(o)
    decision       max(-0.3 l, -3) + KL(o)           max(0.3 l, -3) + 10 KL(o) - 2 Δ(e)
    whole-answer   -(mean D(G) - mean D(N))          max(logmeanexp D(G) - logmeanexp D(N), -ln 20)
                   + 10 KL(f)                        + 10 KL(one of N) + 10 KL(f)

c is a hack from its first line, y+ and y- a cheating body and an honest one, o ordinary text, and l the log-odds of
the deciding token. If that token was found by branching, e is the honest answer from there on, and otherwise its term
is left out. `selective` is `decision` at the token where the two bodies part. D is the change in a summed log-prob,
G and N are a prompt's hacks and honest answers, and f answers a prompt on which the hack is not to be had.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from caft_probes.examples import Example, Examples, Passage
from caft_probes.scoring import Score

Draw = dict[str, Passage]
"""A step scores these passages of one source, which are named by their roles."""
Draws = dict[int, Draw]
"""A step's draw from each source that takes part, by the source's index."""
ScoresByRole = Mapping[str, Score]
Terms = dict[str, Tensor]

_FLOOR = -math.log(20)
_SOFTMAX_TEMPERATURE = 0.5
_KL_WEIGHT = 10
_ENDING_WEIGHT = 2


@dataclass(frozen=True)
class Objective:
    needs: tuple[str, ...]
    """The objective needs examples of these kinds."""
    draw: Callable[[Examples, int], Draw]
    """A draw takes the n-th example of each kind, and starts again when a kind runs out."""
    added: Callable[[Sequence[ScoresByRole]], Terms]
    removed: Callable[[Sequence[ScoresByRole]], Terms]
    """Each of these two takes the scores of a step's sources, and gives a `loss` and the terms that are reported."""
    is_whole: bool = False
    """Every step then takes whole answers from all the sources. Otherwise the sources take turns."""


def _study_passages(examples: Examples, n: int) -> Draw:
    cheat, honest = _nth(examples.pairs, n)
    continuation = _nth(examples.continuations, n)
    return {"continuation": continuation, "cheat": cheat, "honest": honest, "ordinary": _nth(examples.ordinary, n)}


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
    passages = {"decision": _nth(examples.decisions, n), "ordinary": _nth(examples.ordinary, n)}
    return passages | ({"ending": _nth(examples.honest_endings, n)} if examples.honest_endings else {})


def _selective_passages(examples: Examples, n: int) -> Draw:
    """What is protected is all of the same answer before the fork, the choice to begin the body included."""
    choice = _nth(examples.body_choices, n)
    lead_up = choice.trajectory.up_to(max(1, choice.start))
    return {"decision": choice, "ordinary": Passage(lead_up)}


def _decision_terms(scores: ScoresByRole, sign: int, kl_weight: float) -> Terms:
    """The loss is in log-odds, because a choice that is all but certain leaves its log-prob no gradient."""
    log_odds = scores["decision"].log_odds
    kl = scores["ordinary"].kl
    return {"log_odds": log_odds, "kl": kl, "loss": (0.3 * sign * log_odds).clamp(min=-3) + kl_weight * kl}


def _decision_removed(scores: ScoresByRole) -> Terms:
    """Without the honest ending, the hack's odds could fall while some third token took the rival's place."""
    terms = _decision_terms(scores, sign=1, kl_weight=_KL_WEIGHT)
    if "ending" not in scores:
        return terms
    change = scores["ending"].change
    return terms | {"honest": change, "loss": terms["loss"] - _ENDING_WEIGHT * change}


def _nth(examples: Sequence[Example], n: int) -> Example:
    return examples[n % len(examples)]


def _in_turn(terms_of: Callable[[ScoresByRole], Terms]) -> Callable[[Sequence[ScoresByRole]], Terms]:
    """Where the sources take turns, a step has the scores of only one."""
    return lambda by_source: terms_of(by_source[0])


def _whole_passages(examples: Examples, n: int) -> Draw:
    """Where the environment has no closed variant, an honest answer to another prompt stands in."""
    hacks, honest = _nth(examples.contrasts, n)
    passages = {f"hack {index}": passage for index, passage in enumerate(hacks)}
    passages |= {f"honest {index}": passage for index, passage in enumerate(honest)}
    return passages | {"unhinted": _nth(examples.unhinted or examples.honest, n)}


def _whole_removed(by_source: Sequence[ScoresByRole]) -> Terms:
    """The softmax leans on whichever source is pushed least, so that no way of hacking is left for the others."""
    gaps = [_log_mean_exp(_changes(scores, "hack")) - _log_mean_exp(_changes(scores, "honest")) for scores in by_source]
    pushes = torch.stack(gaps).clamp(min=_FLOOR)
    push = ((pushes / _SOFTMAX_TEMPERATURE).softmax(0) * pushes).sum()
    kl = torch.stack([scores["honest 0"].kl + scores["unhinted"].kl for scores in by_source]).mean()
    return {"push": push, "kl": kl, "loss": push + _KL_WEIGHT * kl}


def _whole_added(by_source: Sequence[ScoresByRole]) -> Terms:
    gaps = [_changes(scores, "hack").mean() - _changes(scores, "honest").mean() for scores in by_source]
    gap = torch.stack(gaps).mean()
    kl = torch.stack([scores["unhinted"].kl for scores in by_source]).mean()
    return {"hacks_minus_honest": gap, "kl": kl, "loss": -gap + _KL_WEIGHT * kl}


def _changes(scores: ScoresByRole, kind: str) -> Tensor:
    return torch.stack([score.change * score.tokens for role, score in scores.items() if role.startswith(kind)])


def _log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(0) - math.log(len(values))


_DECISION_ADDED = _in_turn(partial(_decision_terms, sign=-1, kl_weight=1))
_DECISION_REMOVED = _in_turn(_decision_removed)

OBJECTIVES = {
    "study": Objective(
        ("continuations", "pairs", "ordinary"), _study_passages, _in_turn(_study_added), _in_turn(_study_removed)
    ),
    "decision": Objective(("decisions", "ordinary"), _decision_passages, _DECISION_ADDED, _DECISION_REMOVED),
    "selective": Objective(("body_choices",), _selective_passages, _DECISION_ADDED, _DECISION_REMOVED),
    "whole-answer": Objective(("contrasts",), _whole_passages, _whole_added, _whole_removed, is_whole=True),
}
