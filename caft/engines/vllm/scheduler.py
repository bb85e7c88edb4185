"""A scheduler that keeps the prefix cache apart: above an edited block, equal tokens may have other keys."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from caft.engines.vllm.messages import REMOVAL_KEY, removal_of
from caft.errors import CaftError


def salting_scheduler(*, vllm_config: Any, needs_middleware: bool = False, **options: Any) -> Any:
    """vLLM's `scheduler_cls`. Edited requests share cache only if their removal and its first position agree."""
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
