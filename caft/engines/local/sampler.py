"""The local engine's sampler.

A row of the batch is a branch: all the answers to one prompt that have written the same tokens so far. It forks when
they choose differently, and leaves when they finish. Waiting prompts take the places that come free.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from random import Random

import torch

from caft.engines.local.choice import choose
from caft.engines.local.decoders import Decoder, PlainDecoder, SharingDecoder
from caft.models.fast.lora import merged
from caft.models.fast.network import Network
from caft.removal.hook import Hook
from caft.removal.receipts import Receipt, check_receipt
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Request, Sample


@dataclass
class _Draft:
    request: int
    rng: Random
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


Branch = list[_Draft]


class LocalSampler:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._head = network.head.for_sampling()

    @torch.inference_mode()
    def sample(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        stop_ids: Collection[int],
        removal: RemovalSpec | None,
        done: Callable[[int, list[Sample]], None],
    ) -> Receipt:
        groups = [[_Draft(index, Random(seed)) for seed in request.seeds] for index, request in enumerate(requests)]
        unfinished = [len(group) for group in groups]

        def finish(draft: _Draft) -> None:
            unfinished[draft.request] -= 1
            if not unfinished[draft.request]:
                group = groups[draft.request]
                done(draft.request, [Sample((*d.tokens,), (*d.logprobs,), d.tokens[-1] not in stop_ids) for d in group])

        with merged(self.network.blocks), Hook(self.network.model, removal) as hook:
            self._write(requests, groups, settings, stop_ids, hook, finish)
        lengths = [(len(requests[draft.request].prompt), len(draft.tokens)) for group in groups for draft in group]
        return check_receipt("rollout", removal, lengths, hook.take_counts())

    def _write(
        self,
        requests: Sequence[Request],
        groups: list[Branch],
        settings: SamplingSettings,
        stop_ids: Collection[int],
        hook: Hook,
        finish: Callable[[_Draft], None],
    ) -> None:
        size = min(settings.batch, sum(map(len, groups)))
        waiting = deque(group[start : start + size] for group in groups for start in range(0, len(group), size))
        longest = max((len(request.prompt) for request in requests), default=0) + settings.max_tokens
        decoder: Decoder = (
            SharingDecoder(self.network, hook, size, settings.max_tokens)
            if self.network.shares(longest)
            else PlainDecoder(self.network, hook)
        )
        branches: list[Branch] = []
        states: list[torch.Tensor] = []
        while waiting or branches:
            while new := _admit(waiting, size - sum(map(len, branches)), size, requests, decoder):
                states.append(decoder.start([requests[b[0].request].prompt for b in new], [len(b) for b in new]))
                branches += new

            rows = [row for row, branch in enumerate(branches) for _ in branch]
            drafts = [draft for branch in branches for draft in branch]
            logits = self._head.logits(torch.cat(states))
            chosen = choose(logits, rows, [draft.rng for draft in drafts], settings.temperature, settings.top_p)

            forks: dict[tuple[int, int], Branch] = {}
            for row, draft, token, logprob in zip(rows, drafts, *chosen, strict=True):
                draft.tokens.append(token)
                draft.logprobs.append(logprob)
                if token in stop_ids or len(draft.tokens) == settings.max_tokens:
                    finish(draft)
                else:
                    forks.setdefault((row, token), []).append(draft)

            seating = _seat(list(forks))
            branches, states = [forks[fork] for fork in seating], []
            if branches:
                parents, tokens = torch.tensor(seating).T
                states.append(decoder.step(parents, tokens, torch.tensor([len(branch) for branch in branches])))
            else:
                decoder.clear()


def _admit(waiting: deque[Branch], free: int, size: int, requests: Sequence[Request], decoder: Decoder) -> list[Branch]:
    """The waiting groups that start now. A prompt pass has a fixed cost, so they wait for a quarter of the batch."""
    admitted: list[Branch] = []
    if free >= size / 4:
        while waiting and len(waiting[0]) <= free:
            if not decoder.has_room([requests[branch[0].request].prompt for branch in [*admitted, waiting[0]]]):
                break
            free -= len(waiting[0])
            admitted.append(waiting.popleft())
    return admitted


def _seat(forks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (parent row, token) so that as many as can stay in their parent's row, where their cache is already."""
    staying = {fork[0]: fork for fork in forks if fork[0] < len(forks)}
    moving = (fork for fork in forks if staying.get(fork[0]) != fork)
    return [staying.get(row) or next(moving) for row in range(len(forks))]
