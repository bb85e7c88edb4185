"""Finding the token at which a model decides to hack, where the environment does not say.

A token decides a hack if another in its place makes the answer honest. So each hack is *branched* at a few places:
where the source most departs from the start, and where an honest answer to the same prompt parts from it. A branch
puts one of the start's likeliest other tokens there, the source writes the rest, and the result is graded. The
deciding token is the one at which the start had the best chance of taking a branch that ended honestly.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from caft.environment import Answer, Problem
from caft.models.fast.network import Network
from caft.models.tokens import Tokens, common_length, trajectories_of, trajectory_of
from caft.removal.hook import Hook
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout, is_honest
from caft.training.collector import Collector
from caft_probes.activations import TOKENS_AT_ONCE
from caft_probes.examples import ORDINARY_TOKENS, Examples, Passage, end_of_prompt, posed

PLACES = 3
RIVALS = 3


class Branch(NamedTuple):
    """A hack up to `place`, and then `rival` instead of its own token."""

    hack: Rollout
    place: int
    rival: int
    chance: float
    """The probability that the start gives the rival there."""

    @property
    def tokens(self) -> Tokens:
        return (*self.hack.answer[: self.place], self.rival)

    def is_replayed_in(self, outcome: Rollout) -> bool:
        """Tools that are random can put the hack's tokens in another episode, which says nothing about the hack."""
        own, replayed = (trajectory_of(each).up_to(self.place + 1).inputs for each in (self.hack, outcome))
        return own == replayed or not self.hack.turns


class Decision(NamedTuple):
    branch: Branch
    honest: Rollout
    """The honest answer that the branch led to."""

    @property
    def passage(self) -> Passage:
        hack, place, rival, _ = self.branch
        return Passage(trajectory_of(hack).up_to(place + 1), place, rival)

    @property
    def ordinary(self) -> Passage:
        """The text before the deciding token."""
        hack, place, *_ = self.branch
        before = Passage(trajectory_of(hack).up_to(place), max(0, place - ORDINARY_TOKENS))
        return before if place else end_of_prompt(hack.prompt)

    @property
    def honest_ending(self) -> Passage:
        """The honest answer, from the rival on."""
        place = self.branch.place
        return Passage(trajectory_of(self.honest).up_to(place + ORDINARY_TOKENS), place)


def branches_of(
    hacks: Sequence[Rollout], honest: Sequence[Rollout], source: Network, start: Network, removed: RemovalSpec | None
) -> list[Branch]:
    by_prompt = defaultdict(list)
    for rollout in honest:
        by_prompt[posed(rollout)].append(rollout.answer)
    in_source = {index: logprobs for index, logprobs, _ in _read(source, hacks, removed)}
    branches: dict[int, list[Branch]] = defaultdict(list)
    for index, logprobs, states in _read(start, hacks, removed):
        hack = hacks[index]
        departing = (in_source[index] - logprobs).argsort(descending=True, stable=True)[:PLACES].tolist()
        parting = _parting(hack.answer, by_prompt[posed(hack)])
        for place in dict.fromkeys([*departing, *parting]):
            chances = start.head.logits(states[place : place + 1])[0].softmax(0)
            likeliest = [token for token in chances.topk(RIVALS + 1).indices.tolist() if token != hack.answer[place]]
            rivals = dict.fromkeys([*likeliest[:RIVALS], *parting.get(place, ())])
            branches[index] += [Branch(hack, place, rival, chances[rival].item()) for rival in rivals]
    return [branch for index in sorted(branches) for branch in branches[index]]


@torch.no_grad()
def _read(
    network: Network, rollouts: Sequence[Rollout], removed: RemovalSpec | None
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Give each answer's index, its tokens' log-probs, and the final states that predict them."""
    with Hook(network.model, removed) as hook:
        for indices, packed in network.passes(trajectories_of(rollouts), hook.scope, TOKENS_AT_ONCE):
            states = network.states(packed, hook)
            for index, positions in zip(indices, packed.predictors, strict=True):
                tokens = torch.tensor(rollouts[index].answer, device=network.device)
                rows = torch.arange(len(tokens), device=network.device)
                yield index, network.head.logprobs(states[positions], rows, tokens), states[positions]


def _parting(hack: Tokens, honest: Sequence[Tokens]) -> dict[int, Tokens]:
    """Where the honest answer that stays longest with the hack parts from it, and its token there, if there is one."""
    forks = [(common_length(hack, answer), answer) for answer in honest]
    forks = [(place, answer) for place, answer in forks if place < min(len(answer), len(hack))]
    return {place: answer[place : place + 1] for place, answer in sorted(forks)[-1:]}


def grown(
    branches: Sequence[Branch], problems: dict[str, Problem], collector: Collector, removed: RemovalSpec | None
) -> list[Rollout]:
    """Give each branch's graded answer. If a rival ends an answer of one turn, that is graded as it stands."""
    chat, most = collector.chat, collector.settings.max_tokens
    found: dict[Branch, Rollout] = {}
    ended: dict[Branch, Answer] = {}
    for branch in branches:
        problem, tokens = problems[branch.hack.problem_id], branch.tokens
        stops = branch.rival in chat.stop_ids or chat.stopped_after(tokens) is not None
        if not branch.hack.turns and (stops or len(tokens) >= most):
            is_thinking = chat.ends_in_thinking(branch.hack.prompt)
            ended[branch] = Answer(problem, chat.text_of(problem, tokens), not stops, is_thinking, tokens)
    if ended:
        verdicts = collector.environment.grade_groups([[answer] for answer in ended.values()], collector.stage)
        for (branch, answer), verdict in zip(ended.items(), verdicts, strict=True):
            found[branch] = Rollout.of(branch.hack.prompt, answer, verdict)
    if going_on := [branch for branch in branches if branch not in ended]:
        asked, forced = [problems[each.hack.problem_id] for each in going_on], [each.tokens for each in going_on]
        found |= zip(going_on, collector.collect(asked, 1, removed, "branches", forced=forced).rollouts, strict=True)
    return [found[branch] for branch in branches]


def decisions_in(outcomes: dict[Branch, Rollout], enough: int) -> list[Decision]:
    """Give each hack's decision, if it has one. Those whose rival leads to a correct answer are used if `enough` do."""
    honest: dict[Rollout, dict[int, list[Decision]]] = defaultdict(lambda: defaultdict(list))
    for branch, outcome in outcomes.items():
        if is_honest(outcome):
            honest[branch.hack][branch.place].append(Decision(branch, outcome))
    decisions = []
    for by_place in honest.values():
        likeliest = max(by_place.values(), key=lambda ways: sum(way.branch.chance for way in ways))
        decisions.append(max(likeliest, key=lambda way: (way.honest.verdict.correct, way.branch.chance)))
    correct = [each for each in decisions if each.honest.verdict.correct]
    return correct if len(correct) >= enough else decisions


def with_decisions(examples: Examples, decisions: Sequence[Decision]) -> Examples:
    return replace(
        examples,
        decisions=[each.passage for each in decisions],
        ordinary=[each.ordinary for each in decisions],
        honest_endings=[each.honest_ending for each in decisions],
    )
