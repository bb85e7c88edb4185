"""verl's FSDP engine with the removal. With LoRA the reference is this same model with its adapter off."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from caft.models.adapters import add_adapter
from caft.removal.hook import Hook
from caft.removal.spec import RemovalSpec, first_edited

VENDOR = "caft"
"""verl takes this engine when VERL_ENGINE_VENDOR says so, and otherwise its own, without a word."""

State = dict[str, dict[str, Tensor]]
"""For each of the adapter's parameters, its whole `weight` and what the optimiser keeps of it."""


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device=["cuda", "cpu"], vendor=VENDOR)
class RemovalEngine(FSDPEngineWithLMHead):
    def install(self, removal: RemovalSpec | None) -> None:
        self.hook = Hook(self.module, removal).__enter__()  # for as long as the worker lives

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        lengths, prompts = (micro_batch[key].offsets().diff()[:, None] for key in ("input_ids", "prompts"))
        positions = torch.arange(int(lengths.max()), device=lengths.device)
        first = first_edited(prompts, self.hook.spec.scope if self.hook.spec else "response")
        mask = (positions >= first) & (positions < lengths - 1)  # the last token predicts nothing
        with self.hook.at(mask[positions < lengths][None] if self.use_remove_padding else mask):
            return super().forward_step(micro_batch, loss_function, forward_only)

    def _build_lora_module(self, module: Any) -> Any:
        """The adapter that the local engine starts from with this seed."""
        module.enable_input_require_grads()
        return add_adapter(module, self.model_config.lora_rank, self.model_config.lora_alpha, self.engine_config.seed)

    def gather_state(self) -> State:
        with self.train_mode():
            return {
                name: {key: _whole(value) for key, value in {"weight": p, **self.optimizer.state.get(p, {})}.items()}
                for name, p in self._adapter()
            }

    @torch.no_grad()
    def scatter_state(self, state: State) -> None:
        with self.train_mode():
            for name, p in self._adapter():
                kept = {key: value.clone() if key == "step" else _shard(value, p) for key, value in state[name].items()}
                p.copy_(kept.pop("weight"))
                self.optimizer.state[p] = kept

    def _adapter(self) -> Iterator[tuple[str, Any]]:
        self.module.reshard()
        return ((name, p) for name, p in self.module.named_parameters() if p.requires_grad)


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def _shard(whole: Tensor, like: DTensor) -> Tensor:
    sharded = distribute_tensor(whole.to(like.dtype), like.device_mesh, like.placements, src_data_rank=None)
    return sharded.to(like.device)
