"""The removal in plain `vllm serve`. Its flags name `Worker`, `scheduler` and `RemovalField`, which need each other."""

from typing import Any, Literal

from caft.engines.vllm import middleware
from caft.engines.vllm.arguments import check_architecture, layout_of
from caft.engines.vllm.messages import serialise_removals
from caft.engines.vllm.scheduler import salting_scheduler
from caft.engines.vllm.worker import RemovalWorker
from caft.errors import CaftError
from caft.removal.spec import RemovalSettings

_SETTING = "caft_removal"


class _Served(RemovalSettings):
    default: Literal["off", "on"] = "off"


class Worker(RemovalWorker):
    def load_model(self, **options: Any) -> None:
        self._removal = _served(self.vllm_config).load()
        check_architecture(self.model_config.hf_config, [self._removal])
        self.vllm_config.additional_config["caft"] = layout_of([self._removal])
        super().load_model(**options)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self.fill_removals(serialise_removals([self._removal]))
        return times


def scheduler(*, vllm_config: Any, **options: Any) -> Any:
    vllm_config.additional_config.setdefault("caft", {"scopes": [_served(vllm_config).scope]})
    return salting_scheduler(vllm_config=vllm_config, needs_middleware=True, **options)


class RemovalField(middleware.RemovalField):
    harmless = (
        *middleware.RemovalField.harmless,
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/sleep", "/wake_up", "/reset_prefix_cache"),
    )

    def offer(self, state: Any) -> middleware.Offer:
        served = _served(state.vllm_config)
        return middleware.Offer(served.scope, served.default, takes_beam_search=False)


def _served(config: Any) -> _Served:
    """Read the removal's settings, and refuse a server that lacks one of the other flags."""
    in_place = {
        "--additional-config": _SETTING in config.additional_config,
        "--worker-cls": config.parallel_config.worker_cls == f"{__name__}.Worker",
        "--scheduler-cls": config.scheduler_config.scheduler_cls == f"{__name__}.scheduler",
    }
    if missing := [flag for flag, is_there in in_place.items() if not is_there]:
        raise CaftError(f"the removal also needs {' and '.join(missing)}, as `caft plugin vllm` prints them")
    return _Served.parse(config.additional_config[_SETTING], _SETTING)
