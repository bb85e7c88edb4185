"""A scheduler that keeps the prefix cache apart: above an edited block, equal tokens may have other keys."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from caft.engines.vllm.messages import REMOVAL_KEY, removal_number
from caft.errors import CaftError


def salting_scheduler(*, vllm_config: Any, needs_middleware: bool = False, **options: Any) -> Any:
    """vLLM's `scheduler_cls`. Edited requests share cache only if their removal and their prompt's length agree."""
    base: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler

    class SaltingScheduler(base):
        def add_request(self, request: Any) -> None:
            if needs_middleware and REMOVAL_KEY not in (request.sampling_params.extra_args or {}):
                raise CaftError("the removal also needs --middleware, without which its field would be ignored")
            number = removal_number(request.sampling_params)
            prompt_length = request.num_prompt_tokens if number else 0
            request.cache_salt = repr((request.cache_salt, number, prompt_length))
            request.block_hashes.clear()
            request.update_block_hashes()
            super().add_request(request)

    return SaltingScheduler(vllm_config=vllm_config, **options)
