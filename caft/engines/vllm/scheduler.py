"""vLLM's scheduler with a prefix cache for each edit, and the ledger of which removal each scheduled token takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from caft.engines.vllm.messages import REMOVAL_KEY, removal_of
from caft.errors import CaftError
from caft.removal.positions import Scope


def salting_scheduler(*, vllm_config: Any, needs_middleware: bool = False, **options: Any) -> Any:
    """vLLM's `scheduler_cls`. Edited requests share cache only if their removal and its first position agree.

    Above an edited block, equal tokens may have other keys. So each request's `cache_salt` and hashes are replaced.
    """
    scopes = vllm_config.additional_config["caft"]["scopes"]
    base: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler

    class SaltingScheduler(base):
        def add_request(self, request: Any) -> None:
            if needs_middleware and REMOVAL_KEY not in (request.sampling_params.extra_args or {}):
                raise CaftError("the removal also needs --middleware, without which its field would be ignored")
            number, edited_from = removal_of(request.sampling_params, request.num_prompt_tokens, scopes)
            request.cache_salt = repr((request.cache_salt, number, edited_from))
            request.block_hashes.clear()
            request.update_block_hashes()
            super().add_request(request)

    return SaltingScheduler(vllm_config=vllm_config, **options)


@dataclass
class _Request:
    removal_number: int
    first_edited: int
    computed: int = 0
    """This many positions have their keys and values, so the next batch goes on from here."""
    counted: int = 0
    """This many positions have been counted. After preemption it is more than `computed`."""


class Ledger:
    def __init__(self, scopes: Sequence[Scope]) -> None:
        self._scopes = scopes
        self.positions = 0
        """This counts the positions that were run or read from the prefix cache, each once for its request."""
        self._requests: dict[str, _Request] = {}
        self._scheduled: dict[str, int] = {}

    def follow(self, plan: Any) -> None:
        """Take in a `SchedulerOutput`. After preemption a request may come as new a second time."""
        for name in plan.finished_req_ids:
            self._requests.pop(name, None)
        for new in plan.scheduled_new_reqs:
            request = _Request(*removal_of(new.sampling_params, len(new.prompt_token_ids), self._scopes))
            self._requests.setdefault(new.req_id, request).computed = new.num_computed_tokens
        known = plan.scheduled_cached_reqs
        for name, computed in zip(known.req_ids, known.num_computed_tokens, strict=True):
            self._requests[name].computed = computed
        self._scheduled = plan.num_scheduled_tokens

    def tokens(self, order: Sequence[str]) -> np.ndarray:
        """Give each token's removal and its weight in the count, as [tokens, 2], for requests in this `order`.

        A token that is run again after preemption weighs nothing. A request's first token also stands for the edited
        ones before it that came from the prefix cache.
        """
        requests = [self._requests[name] for name in order]
        sizes = np.array([self._scheduled[name] for name in order])
        removal_numbers = np.array([request.removal_number for request in requests])
        edited_from = np.array([request.first_edited for request in requests])
        computed = np.array([request.computed for request in requests])
        counted = np.array([request.counted for request in requests])

        # The batch has a row for each token, request after request.
        first_rows = sizes.cumsum() - sizes
        request_of_row = np.arange(len(requests)).repeat(sizes)
        rows_into_request = np.arange(sizes.sum()) - first_rows[request_of_row]
        positions = computed[request_of_row] + rows_into_request

        is_edited = positions >= edited_from[request_of_row]
        numbers = np.where(is_edited, removal_numbers[request_of_row], 0)

        is_new = positions >= counted[request_of_row]
        weights = np.where(is_new, 1, 0)
        first_uncounted_edit = np.maximum(counted, edited_from)
        edits_from_cache = np.maximum(computed - first_uncounted_edit, 0)
        weights[first_rows] += edits_from_cache

        now_counted = np.maximum(computed + sizes, counted)
        for request, count in zip(requests, now_counted.tolist(), strict=True):
            self.positions += count - request.counted
            request.counted = count
        return np.stack([numbers, weights], axis=1)
