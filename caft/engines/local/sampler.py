"""The local engine's sampler.

A row of the batch is a branch: all the answers to one prompt that have written the same tokens so far. It forks when
they choose differently, and leaves when they finish. Waiting prompts take the rows that come free.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from math import gcd
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from caft.engines.local.decoders import Decoder, Past, PlainDecoder, SharingDecoder, decodes_right
from caft.errors import CaftError, CaftWarning
from caft.models.fast.head import as_weights
from caft.models.fast.network import Network
from caft.removal.anatomy import check_takes_a_removal
from caft.removal.applying import hook_for
from caft.removal.hook import Hook
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Receiver, Request, Round, Sample, Sampler


@dataclass
class _Draft:
    """An answer that is being written."""

    index: int
    request: Request
    rng: Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    past: Past | None = None

    def as_sample(self) -> Sample:
        truncated = self.tokens[-1] not in self.request.stop_ids
        return Sample(tuple(self.tokens), tuple(self.logprobs), truncated, self.past)

    def lengths_run(self) -> tuple[int, int]:
        """The lengths for a receipt. Tokens that came from the cache were counted in the round that ran them."""
        if past := self.request.cache:
            return 1, len(self.request.tokens) - past.length + len(self.tokens) - 1
        return self.request.lengths(len(self.tokens))


class _Fork(NamedTuple):
    """A row of the next step: its parent row, followed by one token."""

    parent: int
    token: int


Branch = list[_Draft]


class LocalSampler(Sampler):
    def __init__(self, network: Network) -> None:
        self.network = network
        self._head = network.head.for_sampling()
        self._warned_of_slow_path = False
        self._tried_blocks: set[int] = set()

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, removal: RemovalSpec | None, done: Receiver
    ) -> Receipt:
        longest = max((len(request.tokens) for request in requests), default=0) + settings.max_tokens
        answers = sum(len(request.seeds) for request in requests)
        with self._sampling(settings, removal, longest, answers, remember=False) as sample:
            return sample(requests, done)

    def rounds(
        self, settings: SamplingSettings, removal: RemovalSpec | None, longest: int, episodes: int
    ) -> AbstractContextManager[Round]:
        return self._sampling(settings, removal, longest, episodes, remember=True)

    def episodes_at_once(self, settings: SamplingSettings) -> int:
        return settings.batch

    @contextmanager
    def _sampling(
        self, settings: SamplingSettings, removal: RemovalSpec | None, longest: int, answers: int, remember: bool
    ) -> Iterator[Round]:
        with ExitStack() as undo:
            with torch.inference_mode():
                hook = hook_for(self.network.model, removal)
                if removal and not self._tried_blocks.issuperset(removal.direction.blocks):
                    check_takes_a_removal(self.network.model, removal.direction.blocks)
                    self._tried_blocks.update(removal.direction.blocks)
                size = min(settings.batch, answers)
                # The decoder's trial must have no hook.
                decoder = self._open_decoder(longest, hook, size, settings.max_tokens, remember)
                undo.enter_context(hook)
                undo.enter_context(self.network.fused(sampling=True))
            yield partial(self._sample_round, settings, hook, decoder, size)

    @torch.inference_mode()
    def _sample_round(
        self,
        settings: SamplingSettings,
        hook: Hook,
        decoder: Decoder,
        size: int,
        requests: Sequence[Request],
        done: Receiver,
    ) -> Receipt:
        groups = [[_Draft(n, request, Random(seed)) for seed in request.seeds] for n, request in enumerate(requests)]
        unfinished = [len(group) for group in groups]

        def finish(draft: _Draft) -> None:
            unfinished[draft.index] -= 1
            if not unfinished[draft.index]:
                done(draft.index, [member.as_sample() for member in groups[draft.index]])

        self._write(groups, settings, decoder, size, finish)
        return hook.receipt("rollout", [draft.lengths_run() for group in groups for draft in group])

    def _write(
        self,
        groups: list[Branch],
        settings: SamplingSettings,
        decoder: Decoder,
        size: int,
        finish: Callable[[_Draft], None],
    ) -> None:
        waiting = deque(group[start : start + size] for group in groups for start in range(0, len(group), size))
        branches: list[Branch] = []
        states: list[torch.Tensor] = []
        while waiting or branches:
            while admitted := _admit(waiting, size - sum(map(len, branches)), size, decoder):
                states.append(
                    decoder.start([branch[0].request for branch in admitted], [len(branch) for branch in admitted])
                )
                branches += admitted

            rows = [row for row, branch in enumerate(branches) for _ in branch]
            drafts = [draft for branch in branches for draft in branch]
            rngs = [draft.rng for draft in drafts]
            logits = self._head.logits(torch.cat(states))
            tokens, logprobs = choose(logits, rows, rngs, settings.temperature, settings.top_p)

            forks: dict[_Fork, Branch] = {}
            past_of = cache(decoder.past_of)
            for row, draft, token, logprob in zip(rows, drafts, tokens, logprobs, strict=True):
                draft.tokens.append(token)
                draft.logprobs.append(logprob)
                limit = draft.request.max_tokens or settings.max_tokens
                if token in draft.request.stop_ids or len(draft.tokens) == limit:
                    draft.past = past_of(row)
                    finish(draft)
                else:
                    forks.setdefault(_Fork(row, token), []).append(draft)

            next_rows = _assign_rows(list(forks))
            branches = [forks[fork] for fork in next_rows]
            if branches:
                parents, next_tokens = torch.tensor(next_rows).T
                states = [decoder.step(parents, next_tokens, torch.tensor([len(branch) for branch in branches]))]
            else:
                states = []
                decoder.clear()

    def _open_decoder(self, longest: int, hook: Hook, rows: int, max_tokens: int, remember: bool) -> Decoder:
        obstacle = self.network.obstacle_to_sharing(longest)
        if self.network.shares(longest):
            if self._sharing_works:
                return SharingDecoder(self.network, hook, rows, max_tokens, remember)
            obstacle = "its blocks cannot go on from keys and values that are kept for them"
        if not self._own_cache_works:
            raise CaftError(
                f"caft cannot sample from {self.network.name}: in a trial, answers that went on from its own cache "
                "did not get the logits of a whole pass"
            )
        if obstacle and not self._warned_of_slow_path:
            self._warned_of_slow_path = True
            warnings.warn(
                f"this model takes the slow path, because {obstacle}. The results are as exact, but answers are "
                "sampled for one prompt at a time, and training runs a prompt again for each of its answers",
                CaftWarning,
                stacklevel=2,
            )
        return PlainDecoder(self.network, hook)

    @cached_property
    def _sharing_works(self) -> bool:
        return decodes_right(SharingDecoder(self.network, Hook(self.network.model, None), 2, 4), self.network)

    @cached_property
    def _own_cache_works(self) -> bool:
        return decodes_right(PlainDecoder(self.network, Hook(self.network.model, None)), self.network)


def _admit(waiting: deque[Branch], free: int, size: int, decoder: Decoder) -> list[Branch]:
    """Take from `waiting` the groups that start now.

    A pass over prompts has a fixed cost, so none starts until a quarter of the batch is free.
    """
    admitted: list[Branch] = []
    if free >= size / 4:
        while waiting and len(waiting[0]) <= free:
            if not decoder.has_room([branch[0].request for branch in (*admitted, waiting[0])]):
                break
            free -= len(waiting[0])
            admitted.append(waiting.popleft())
    return admitted


def _assign_rows(forks: list[_Fork]) -> list[_Fork]:
    """Order `forks` so that as many as possible stay in their parent's row, where their cache is already."""
    staying = {fork.parent: fork for fork in forks if fork.parent < len(forks)}
    moving = (fork for fork in forks if staying.get(fork.parent) != fork)
    return [staying.get(row) or next(moving) for row in range(len(forks))]


def choose(
    logits: Tensor, rows: Sequence[int], rngs: Sequence[Random], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Draw a token for each rng from its row of `logits`, and give its log-prob before top-p. `logits` is overwritten.

    Each answer has its own random numbers, so it is the same whatever else is in the batch.
    Top-p needs no sort. A token lies in the nucleus when the likelier tokens sum to less than `top_p`, so draw from the
    whole distribution, and draw again where that fails.
    """
    row_of = torch.tensor(rows, device=logits.device)
    if temperature == 0:
        tokens = logits.argmax(1)[row_of]
        return tokens.tolist(), logits.log_softmax(1)[row_of, tokens].tolist()
    weights = as_weights(logits.sub_(logits.amax(1, keepdim=True)), temperature)
    spans = weights.unflatten(1, (-1, gcd(weights.shape[1], 256)))  # A running total over every token is slow.
    cumulative = pad(spans.sum(2).cumsum(1), (1, 0))
    totals = cumulative[:, -1]
    tokens = torch.empty_like(row_of)
    pending = torch.arange(len(rows), device=logits.device)
    while len(pending):
        row = row_of[pending]
        uniforms = torch.tensor([rngs[index].random() for index in pending.tolist()], device=logits.device)
        thresholds = uniforms.clamp(min=1e-30) * totals[row]
        span = _first_past(cumulative[row, 1:], thresholds)
        within = _first_past(spans[row, span].cumsum(1), thresholds - cumulative[row, span])
        tokens[pending] = span * spans.shape[2] + within
        if top_p == 1:
            break
        # A token that outweighs the whole tail cannot lie in it.
        pending = pending[weights[row, tokens[pending]] <= (1 - top_p) * totals[row]]
        row = row_of[pending]
        candidates = weights[row]
        likelier_mass = candidates.masked_fill_(candidates <= weights[row, tokens[pending], None], 0).sum(1)
        pending = pending[likelier_mass >= top_p * totals[row]]
    return tokens.tolist(), (weights[row_of, tokens] / totals[row_of]).log().tolist()


def _first_past(cumulative: Tensor, thresholds: Tensor) -> Tensor:
    """Find where each row's running total first passes its threshold, which rounding may have put past the end."""
    thresholds = torch.minimum(thresholds, cumulative[:, -1] * (1 - 2**-22))
    return (cumulative[:, :-1] <= thresholds[:, None]).sum(1)
