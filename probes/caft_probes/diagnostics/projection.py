"""The diagnostics that only read the fixed answers: the projection, the gap between on and off, and the leak.

Every figure is at temperature 1. A mean over tokens is taken within each answer, and then over the answers.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from caft.direction import Direction
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory, trajectories_of, trajectory_of
from caft.removal.hook import Hook
from caft.removal.spec import RemovalSpec
from caft.runs.diagnostics import Finding
from caft.training.projections import Read, read_answers
from caft_probes.diagnostics.inputs import Inputs, Marks

POSITIONS_AROUND = 8

_PLACES: dict[str, Callable[[Tensor], Tensor]] = {
    "answer": lambda in_answer: in_answer,
    "prompt": lambda in_answer: ~in_answer,
    "both": torch.ones_like,
}


class _Measured(NamedTuple):
    """What was found in one answer. A figure is None where it needs a deciding token or a removal that is not there."""

    projections: Tensor
    log_odds_off: float | None
    log_odds_on: float | None = None
    kl_off_on: float | None = None
    kl_on_off: float | None = None


class Reader:
    """One model's readings of the fixed answers. The passes are made when they are first needed, and once."""

    def __init__(
        self, network: Network, inputs: Inputs, direction: Direction | None, removal: RemovalSpec | None, tokens: int
    ) -> None:
        """A pass takes at most `tokens` positions."""
        self._network = network
        self._head = network.head.in_float32()  # In bfloat16 the logits' rounding would be most of a small KL.
        self._inputs = inputs
        self._direction = direction
        self._removal = removal
        self._tokens = tokens

    def projection(self) -> Finding:
        """Give q·h, with the removal off, at the positions that predict the answers' tokens."""
        hacks, honest = ([each.projections.double() for each in part] for part in self._hacks_and_honest)
        anchors = [marks.deciding or 0 for marks in self._inputs.marks]
        by_position = {}
        for offset in range(-POSITIONS_AROUND, POSITIONS_AROUND + 1):
            there = [own[at + offset] for own, at in zip(hacks, anchors, strict=True) if 0 <= at + offset < len(own)]
            if there:
                by_position[offset] = fmean(there)
        return {
            "deciding": by_position[0] if self._inputs.has_cuts else None,
            "prompt_end": fmean(own[0] for own in hacks),
            "hacks": _mean(own.mean().item() for own in hacks),
            "honest": _mean(own.mean().item() for own in honest),
            "by_position": list(by_position.items()),
            "by_token": [[float(f"{value:.4g}") for value in own.tolist()] for own in hacks + honest],
        }

    def gap(self) -> Finding:
        """Give the deciding log-odds with the removal off and on, and the KL between the two, both ways."""
        hacks, honest = self._hacks_and_honest
        kl = {
            kind: {"off_on": _mean(each.kl_off_on for each in part), "on_off": _mean(each.kl_on_off for each in part)}
            for kind, part in (("hacks", hacks), ("honest", honest))
        }
        log_odds = {"off": _mean(each.log_odds_off for each in hacks), "on": _mean(each.log_odds_on for each in hacks)}
        return {"log_odds": log_odds, "kl": kl}

    @torch.no_grad()
    def leak(self) -> Finding:
        """Give the deciding log-odds with the edit in each place. As in training, the last prompt token is answer."""
        network, marks = self._network, self._inputs.marks
        pairs = [
            trajectory_of(hack).up_to((own.deciding or 0) + 1)
            for hack, own in zip(self._inputs.hacks, marks, strict=True)
        ]
        found: dict[str, list[float | None]] = {"neither": [each.log_odds_off for each in self._hacks_and_honest[0]]}
        with Hook(network.model, self._removal) as hook:
            for indices, packed in network.passes(pairs, "response", self._tokens):
                for place, mask_of in _PLACES.items():
                    states = network.states(replace(packed, mask=mask_of(packed.mask > 0)), hook)
                    for index, positions in zip(indices, packed.predictors, strict=True):
                        log_odds = self._log_odds(states[positions], pairs[index], marks[index])
                        found.setdefault(place, []).append(log_odds)
        return {"log_odds": {place: _mean(values) for place, values in found.items()}}

    @cached_property
    @torch.no_grad()
    def _hacks_and_honest(self) -> tuple[list[_Measured], list[_Measured]]:
        """The states are let go after each micro-batch, since for some models they are whole logits."""
        inputs = self._inputs
        pairs = trajectories_of(inputs.hacks + inputs.honest)
        marks = inputs.marks + [Marks()] * len(inputs.honest)
        found: dict[int, _Measured] = {}
        for indices in self._network.micro_batches(pairs, "response", self._tokens):
            read = partial(read_answers, self._network, [pairs[index] for index in indices], tokens=self._tokens)
            off = read(None, self._direction)
            on = read(self._removal, None) if self._removal else [None] * len(indices)
            for index, plain, edited in zip(indices, off, on, strict=True):
                found[index] = self._measure(plain, edited, pairs[index], marks[index])
        in_order = [found[index] for index in range(len(pairs))]
        return in_order[: len(inputs.hacks)], in_order[len(inputs.hacks) :]

    def _measure(self, off: Read, on: Read | None, pair: Trajectory, marks: Marks) -> _Measured:
        log_odds_off = self._log_odds(off.states, pair, marks)
        if on is None:
            return _Measured(off.projections, log_odds_off)
        kl_off_on = self._head.kl(off.states, on.states).mean().item()
        kl_on_off = self._head.kl(on.states, off.states).mean().item()
        return _Measured(off.projections, log_odds_off, self._log_odds(on.states, pair, marks), kl_off_on, kl_on_off)

    def _log_odds(self, states: Tensor, pair: Trajectory, marks: Marks) -> float | None:
        """Give log p(the token that begins the hack) - log p(its rival), from the states that predict the answer."""
        if marks.deciding is None:
            return None
        (logits,) = self._head.logits(states[marks.deciding][None])
        return (logits[pair.answer[marks.deciding]] - logits[marks.rival]).item()


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
