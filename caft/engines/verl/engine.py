"""verl's FSDP engine with the removal, for caft's own runs and for someone else's job."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from verl.workers.engine import EngineRegistry
from verl.workers.utils.padding import response_from_nested

from caft.direction import Direction
from caft.engines.verl.packing import PackingEngine, lengths_in
from caft.errors import CaftError, RunError
from caft.models.adapters import add_adapter
from caft.models.lora import Lora, as_at_the_start, freeze_below, stack_on
from caft.removal.hook import Hook
from caft.removal.receipts import check_receipt
from caft.removal.spec import RemovalSpec
from caft.training.losses import ByBlock, LossTerms
from caft.training.optimiser import LearnerState
from caft.training.projections import Position, at_position, projecting

VENDOR = "caft"
"""verl takes this engine when VERL_ENGINE_VENDOR says so, and otherwise its own, without a word."""
JOB_VENDOR = "caft-job"


class PassReport(NamedTuple):
    """What one rank found in its share of a pass."""

    counts: dict[int, int]
    """The tokens that were edited, by block."""
    sums: list[ByBlock]
    """The stream terms' sums in each micro-batch of a pass that takes no gradient."""
    totals: dict[str, float]
    """The loss terms' shares of the updates' means."""
    scores: dict[int, float]
    """While there is a `reading`, each answer's projection, by its row in the whole batch."""


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device=["cuda", "cpu"], vendor=VENDOR)
class RemovalEngine(PackingEngine):
    """The engine of caft's own runs. With LoRA the reference is this same model with its adapter off."""

    _frozen_start: Lora | None = None

    def install(self, removal: RemovalSpec | None, terms: LossTerms) -> None:
        self._installed = ExitStack()  # It stays open for as long as the worker lives.
        self.hook = self._installed.enter_context(Hook(self.module, removal))
        self._installed.enter_context(terms.observing(self.module, removal))
        self.terms = terms
        self.reading: tuple[Direction, Position] | None = None
        self._sums: list[ByBlock] = []
        self._scores: dict[int, float] = {}

    def take_report(self) -> PassReport:
        report = PassReport(self.hook.take_counts(), self._sums, self.terms.take_totals(), self._scores)
        self._sums, self._scores = [], {}
        return report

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
        """verl gives the clipped objective, and the loss terms are added to that."""
        mask = self.edited_positions(micro_batch, self.hook.scope)
        with_terms = loss_function if forward_only else partial(self._loss_with_terms, loss_function, mask)
        direction, at = self.reading or (None, "mean")
        with self.hook.at(mask), projecting(self.module, direction) as take_projections:
            loss, output = super().forward_step(micro_batch, with_terms, forward_only)
        if forward_only:
            sums = self.terms.take_sums(mask)
            self._sums.append({name: {block: float(each) for block, each in sums[name].items()} for name in sums})
        if direction:
            self._score(micro_batch, take_projections(), at)
        return loss, output

    def _loss_with_terms(self, verls_loss: Any, mask: Tensor, model_output: Any, data: Any, **options: Any) -> Any:
        """The ranks' gradients are averaged, so like verl's own loss the terms are multiplied by their number."""
        loss, metrics = verls_loss(model_output=model_output, data=data, **options)
        terms, masks = self.terms, data["response_mask"]
        logprobs = written(response_from_nested(model_output["log_probs"], masks), masks).float()
        reference = written(data["ref_log_prob"], masks) if terms.needs_reference else None
        shares = terms.token_shares(logprobs, reference, data["batch_num_tokens"])
        shares |= terms.stream_shares(terms.take_sums(mask.to(loss.device)), int(data["edited_in_update"][0]))
        return terms.add(loss, shares, self.get_data_parallel_size()), metrics

    def _score(self, micro_batch: Any, projections: Tensor, at: Position) -> None:
        lengths, prompt_lengths = (each.tolist() for each in lengths_in(micro_batch))
        sequences = projections.split(lengths if self.use_remove_padding else max(lengths))
        rows, masks = micro_batch["row"].tolist(), micro_batch["response_mask"].unbind()
        for row, sequence, mask, prompt_length in zip(rows, sequences, masks, prompt_lengths, strict=True):
            self._scores[row] = at_position(sequence[prompt_length - 1 :][: len(mask)][mask.bool().cpu()], at)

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


def written(by_response: Tensor, masks: Tensor) -> Tensor:
    """Of a nested tensor with a value for each token of each response, keep those that the model wrote."""
    return by_response.values()[masks.values().bool()]


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def _shard(whole: Tensor, parameter: DTensor) -> Tensor:
    sharded = distribute_tensor(
        whole.to(parameter.dtype), parameter.device_mesh, parameter.placements, src_data_rank=None
    )
    return sharded.to(parameter.device)


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device=["cuda", "cpu"], vendor=JOB_VENDOR)
class JobEngine(PackingEngine):
    """The actor's and the reference's engine in someone else's job. It checks a receipt for every micro-batch."""

    hook: Hook | None = None

    def initialize(self) -> None:
        if self.use_ulysses_sp or self.pad_to_length:
            raise CaftError("the removal does not support verl's ulysses_sequence_parallel_size or pad_to_length")
        super().initialize()

    def install(self, removal: RemovalSpec) -> None:
        self.hook = Hook(self.module, removal).__enter__()  # It stays for as long as the worker lives.

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        if self.hook is None:
            raise RunError("the rollouts have no removal: it needs rollout.name=vllm, on the actor's own GPUs")
        if self.hook.scope == "response" and _has_later_turns(micro_batch):
            raise CaftError('vLLM takes earlier turns for prompt, so several turns need the scope "all"')
        with self.hook.at(self.edited_positions(micro_batch, self.hook.scope)):
            loss, output = super().forward_step(micro_batch, loss_function, forward_only)

        wholes, prompts = (each.tolist() for each in lengths_in(micro_batch))
        lengths = [(prompt, whole - prompt) for prompt, whole in zip(prompts, wholes, strict=True)]
        name = "log-prob" if forward_only else "update"
        receipt = check_receipt(name, self.hook.spec, lengths, self.hook.take_counts())
        if not forward_only:
            output["metrics"]["caft/edited_per_answer"] = receipt.edited / len(lengths)
        return loss, output


def _has_later_turns(micro_batch: Any) -> bool:
    """A tool's or a user's turn is a gap in the mask of the tokens that the model wrote."""
    return any(bool((row.long().diff() > 0).any()) for row in micro_batch["loss_mask"].unbind())
