"""Which removal each token of vLLM's next batch takes, worked out from what the scheduler sends its workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caft.engines.vllm.messages import removal_number
from caft.removal.positions import Scope, first_edited


@dataclass
class _Request:
    number: int
    first: int
    """The first position to edit."""
    start: int = 0
    """The first position in the next batch."""
    reached: int = 0
    """How many positions have been counted."""


class Ledger:
    def __init__(self) -> None:
        self.scopes: dict[int, Scope] = {0: "response"}
        self.positions = 0
        """Run or read from the prefix cache, each counted once for its request."""
        self._requests: dict[str, _Request] = {}
        self._scheduled: dict[str, int] = {}

    def follow(self, plan: Any) -> None:
        """Take in a `SchedulerOutput`. After preemption a request may come as new a second time."""
        for name in plan.finished_req_ids:
            self._requests.pop(name, None)
        for new in plan.scheduled_new_reqs:
            number = removal_number(new.sampling_params)
            request = _Request(number, first_edited(len(new.prompt_token_ids), self.scopes[number]))
            self._requests.setdefault(new.req_id, request).start = new.num_computed_tokens
        known = plan.scheduled_cached_reqs
        for name, computed in zip(known.req_ids, known.num_computed_tokens, strict=True):
            self._requests[name].start = computed
        self._scheduled = plan.num_scheduled_tokens

    def tokens(self, order: Sequence[str]) -> np.ndarray:
        """[tokens, 2] for a batch of requests in this `order`: each token's removal, and its weight in the count.

        A token that is run again after preemption weighs nothing. A request's first token also stands for the edited
        ones before it that came from the prefix cache.
        """
        requests = [self._requests[name] for name in order]
        counts = np.array([self._scheduled[name] for name in order])
        number, first, start, reached = np.array([(r.number, r.first, r.start, r.reached) for r in requests]).T
        offsets = counts.cumsum() - counts
        positions = np.arange(counts.sum()) + (start - offsets).repeat(counts)
        numbers = number.repeat(counts) * (positions >= first.repeat(counts))
        weights = (positions >= reached.repeat(counts)).astype(np.int64)
        weights[offsets] += np.maximum(start - np.maximum(reached, first), 0)
        for request, end in zip(requests, np.maximum(start + counts, reached).tolist(), strict=True):
            self.positions += end - request.reached
            request.reached = end
        return np.stack([numbers, weights], axis=1)
