"""verl's FSDP engine with the removal. With LoRA the reference is this same model with its adapter off."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from verl.workers.engine import EngineRegistry

from caft.direction import Direction
from caft.engines.verl.packing import PackingEngine
from caft.errors import RunError
from caft.models.adapters import add_adapter
from caft.models.frozen import as_at_the_start, freeze_below
from caft.models.stacking import Lora, stack_on
from caft.removal.hook import Hook
from caft.removal.measuring import MeasuringHook
from caft.removal.spec import RemovalSpec
from caft.training.fading import Measurement, relative_energy
from caft.training.projections import Position, Projections, at_position
from caft.training.state import LearnerState

VENDOR = "caft"
"""verl takes this engine when VERL_ENGINE_VENDOR says so, and otherwise its own, without a word."""


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device=["cuda", "cpu"], vendor=VENDOR)
class RemovalEngine(PackingEngine):
    _frozen_start: Lora | None = None

    def install(self, removal: RemovalSpec | None, fade: float) -> None:
        hook = MeasuringHook(self.module, removal) if removal and fade else Hook(self.module, removal)
        self.hook = hook.__enter__()  # It stays for as long as the worker lives.
        self.fade_scales: dict[int, float] = {}
        self.measurements: list[Measurement] = []
        self._fade = fade
        self.reading: tuple[Direction, Position] | None = None
        self.scores: dict[int, float] = {}
        """While there is a `reading`, each answer's projection is kept here, by its row in the whole batch."""

    def install_start(self, start: Lora) -> None:
        freeze_below(self.module, start)
        self._frozen_start = start

    def disable_adapter(self) -> AbstractContextManager[None]:
        """verl runs the reference pass under this."""
        return as_at_the_start(self.module)

    def get_per_tensor_param(self, layered_summon: bool = False, base_sync_done: bool = False, **options: Any) -> Any:
        """With `base_sync_done`, this gives the adapter and its config that verl sends to vLLM."""
        tensors, config = super().get_per_tensor_param(layered_summon, base_sync_done, **options)
        if not (self._frozen_start and base_sync_done):
            return tensors, config
        stacked = stack_on(self._frozen_start, Lora(config, dict(tensors)))
        return stacked.tensors.items(), stacked.config

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        with self.hook.at(self.edited_positions(micro_batch, self.hook.scope)), self._projecting(micro_batch):
            loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if isinstance(self.hook, MeasuringHook):
            energies, tokens = self.hook.take_energies(), int(micro_batch["edited_in_update"][0])
            self.measurements.append(Measurement({block: e.item() for block, e in energies.items()}, tokens))
            if not forward_only:
                loss = loss + self._fade_term(energies, tokens)
                output["loss"] = loss.item()
        return loss, output

    @contextmanager
    def _projecting(self, micro_batch: Any) -> Iterator[None]:
        if self.reading is None:
            yield
            return
        direction, at = self.reading
        projections = Projections(direction)
        with projections.gathering(self.module):
            yield
        lengths, prompt_lengths = (micro_batch[key].offsets().diff().tolist() for key in ("input_ids", "prompts"))
        sequences = projections.take().split(lengths if self.use_remove_padding else max(lengths))
        rows, masks = micro_batch["row"].tolist(), micro_batch["response_mask"].unbind()
        for row, sequence, mask, prompt_length in zip(rows, sequences, masks, prompt_lengths, strict=True):
            self.scores[row] = at_position(sequence[prompt_length - 1 :][: len(mask)][mask.bool().cpu()], at)

    def _fade_term(self, energies: dict[int, Tensor], tokens: int) -> Tensor:
        """The ranks' gradients are averaged, so like verl's own loss this is multiplied by their number."""
        if not all(energy.requires_grad for energy in energies.values()):
            raise RunError("fade would have no gradient: verl must checkpoint with use_reentrant=False")
        return self._fade * self.get_data_parallel_size() * relative_energy(energies, self.fade_scales, tokens)

    def _build_lora_module(self, module: Any) -> Any:
        """The adapter that the local engine starts from with this seed."""
        module.enable_input_require_grads()
        return add_adapter(module, self.model_config.lora_rank, self.model_config.lora_alpha, self.engine_config.seed)

    def gather_state(self) -> LearnerState:
        weights = {}
        moments = {}
        with self.train_mode():
            for name, parameter in self._adapter():
                weights[name] = _whole(parameter)
                moments[name] = {kind: _whole(value) for kind, value in self.optimizer.state.get(parameter, {}).items()}
        return LearnerState(self.module.peft_config["default"].to_dict(), weights, moments)

    @torch.no_grad()
    def scatter_state(self, state: LearnerState) -> None:
        with self.train_mode():
            for name, parameter in self._adapter():
                parameter.copy_(_shard(state.weights[name], parameter))
                self.optimizer.state[parameter] = {
                    kind: value.clone() if kind == "step" else _shard(value, parameter)
                    for kind, value in state.moments[name].items()
                }

    def _adapter(self) -> Iterator[tuple[str, Any]]:
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return ((name, p) for name, p in self.module.named_parameters() if p.requires_grad)


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def _shard(whole: Tensor, parameter: DTensor) -> Tensor:
    sharded = distribute_tensor(
        whole.to(parameter.dtype), parameter.device_mesh, parameter.placements, src_data_rank=None
    )
    return sharded.to(parameter.device)
