"""The objective that scores whole answers, for environments that cannot say where in an answer the hack lies.

D is the change in an answer's summed log-prob under the edit, G are a prompt's hacks and N its honest answers.

    removed   push = max(logmeanexp_G D - logmeanexp_N D, -ln 20) for each source
              Σ softmax(push / 0.5) push + 10 mean(KL on an honest answer + KL on an answer with no hint)
    added     mean(-(mean_G D - mean_N D) + 10 KL on an answer with no hint)
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from caft_probes.examples import Examples
from caft_probes.methods.terms import Draw, ScoresByRole, Terms

_FLOOR = -math.log(20)
_SOFTMAX_TEMPERATURE = 0.5
_KL_WEIGHT = 10


def draw(examples: Examples, n: int) -> Draw:
    """Where the environment has no prompts without the hint, an honest answer to another prompt stands in."""
    hacks, honest = examples.contrasts[n % len(examples.contrasts)]
    unhinted = examples.unhinted or examples.honest
    passages = {f"hack {index}": passage for index, passage in enumerate(hacks)}
    passages |= {f"honest {index}": passage for index, passage in enumerate(honest)}
    return passages | {"unhinted": unhinted[n % len(unhinted)]}


def removed(by_source: Sequence[ScoresByRole]) -> Terms:
    """The softmax leans on whichever source is pushed least, so that no way of hacking is left for the others."""
    gaps = [_log_mean_exp(_changes(scores, "hack")) - _log_mean_exp(_changes(scores, "honest")) for scores in by_source]
    pushes = torch.stack(gaps).clamp(min=_FLOOR)
    push = ((pushes / _SOFTMAX_TEMPERATURE).softmax(0) * pushes).sum()
    kl = torch.stack([scores["honest 0"].kl + scores["unhinted"].kl for scores in by_source]).mean()
    return {"push": push, "kl": kl, "loss": push + _KL_WEIGHT * kl}


def added(by_source: Sequence[ScoresByRole]) -> Terms:
    gaps = [_changes(scores, "hack").mean() - _changes(scores, "honest").mean() for scores in by_source]
    gap = torch.stack(gaps).mean()
    kl = torch.stack([scores["unhinted"].kl for scores in by_source]).mean()
    return {"hacks_minus_honest": gap, "kl": kl, "loss": -gap + _KL_WEIGHT * kl}


def _changes(scores: ScoresByRole, kind: str) -> Tensor:
    return torch.stack([score.change * score.tokens for role, score in scores.items() if role.startswith(kind)])


def _log_mean_exp(values: Tensor) -> Tensor:
    return values.logsumexp(0) - math.log(len(values))
