"""verl's FSDP engine with the removal, for caft's own runs and for someone else's job.

Its classes override internal methods of verl's, which is why verl's version is pinned.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from verl.models.transformers import monkey_patch
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.utils.padding import response_from_nested

from caft.engines.verl.edit import ShardedEdit, sharded, whole
from caft.errors import CaftError, RunError
from caft.models.adapters import add_adapter
from caft.models.lora import Lora, as_at_the_start, freeze_below, stack_on
from caft.models.tokens import trial_tokens
from caft.patching import patched
from caft.removal.hook import Hook
from caft.removal.positions import Scope, is_edited
from caft.removal.receipts import check_receipt
from caft.removal.spec import RemovalSpec
from caft.training.engine import Reading
from caft.training.losses import ByBlock, LossTerms
from caft.training.optimiser import LearnerState
from caft.training.projections import Position, at_position, projecting

_TRIAL_TOKENS = 12
_ROUNDINGS = 4
"""A gap counts as a leak when it is this many times what rounding alone gives."""
VENDOR = "caft"
"""verl takes this engine when VERL_ENGINE_VENDOR says so, and otherwise its own, without a word."""
JOB_VENDOR = "caft-job"


class PackingEngine(FSDPEngineWithLMHead):
    """verl lays a micro-batch's sequences end to end in one row. This proves as it starts that none sees another."""

    def initialize(self) -> None:
        # Wherever TRL is installed, verl would import a critic's class from it, which TRL no longer has.
        with patched(monkey_patch, is_trl_available=lambda: False):
            super().initialize()
        keep_states_apart(self.module)
        if self.use_remove_padding:
            self.check_packing()

    def prepare_model_inputs(self, micro_batch: Any) -> Any:
        """verl's fused kernel reads the head's weight without calling the head, so FSDP would leave it in shards."""
        head = self.module.get_output_embeddings()
        is_frozen = not head.weight.requires_grad
        if self.model_config.use_fused_kernels and is_frozen and isinstance(head, FSDPModule):
            head.unshard()
        return super().prepare_model_inputs(micro_batch)

    def edited_positions(self, micro_batch: Any, scope: Scope) -> Tensor:
        lengths, prompts = (each[:, None] for each in lengths_in(micro_batch))
        positions = torch.arange(int(lengths.max()), device=lengths.device)
        predicts = positions < lengths - 1  # verl runs the last token too, though it predicts nothing.
        mask = is_edited(positions, prompts, scope) & predicts
        return mask[positions < lengths][None] if self.use_remove_padding else mask

    def check_packing(self) -> None:
        """A leak would be the same in the old, reference and update passes, so no receipt or KL could show it."""
        tokens = trial_tokens(self.module.config.get_text_config().vocab_size, 3 * _TRIAL_TOKENS)
        text, other, another = torch.tensor(tokens).view(3, -1).tolist()
        alone = self.packed_logprobs([text])[0]
        leading = self.packed_logprobs([text, other])[0]
        following = self.packed_logprobs([other, text])[1]
        following_another = self.packed_logprobs([another, text])[1]

        rounding = _ROUNDINGS * _gap(leading, alone)
        # A sequence that lies elsewhere in the row is rounded otherwise. One that only has a new neighbour is not.
        allowed_by_place = 1e-4 if self._autocast_dtype == torch.float32 else 0.1
        by_place, by_neighbour = _gap(following, alone), _gap(following, following_another)
        if not (by_place <= rounding + allowed_by_place and by_neighbour <= rounding + 1e-4):
            raise RunError(
                f"in verl, a sequence's log-probs change by {max(by_place, by_neighbour):.3g} a token when it is "
                "packed behind another: add actor_rollout_ref.model.use_remove_padding=False to verl's overrides"
            )

    @torch.no_grad()
    def packed_logprobs(self, sequences: Sequence[Sequence[int]]) -> list[Tensor]:
        """Give the log-probs of each sequence's tokens after its first."""
        tensors = {"input_ids": jagged(sequences), "position_ids": jagged(range(len(each)) for each in sequences)}
        options = {"temperature": 1.0, "use_fused_kernels": self.model_config.use_fused_kernels}
        with self.eval_mode():
            _, output = FSDPEngineWithLMHead.forward_step(self, get_tensordict(tensors, options), None, True)
        return [row[:-1].float() for row in output["model_output"]["log_probs"].unbind()]


def lengths_in(micro_batch: Any) -> tuple[Tensor, Tensor]:
    """Give the length of each whole sequence, and of its prompt. verl's legacy trainer leaves the prompts padded."""
    wholes, prompts = micro_batch["input_ids"].offsets().diff(), micro_batch["prompts"]
    if prompts.is_nested:
        return wholes, prompts.offsets().diff()
    return wholes, micro_batch["attention_mask"][:, : prompts.shape[1]].sum(1)


def keep_states_apart(model: nn.Module) -> None:
    """Have verl run Qwen3.5's recurrence on each sequence apart, where the kernel cannot do that itself.

    verl hands the sequences' bounds to any kernel that would take them. transformers' own takes every keyword, and
    reads none, so without this each sequence would start from the state that the one before it left.
    """
    for layer in model.modules():
        rule = getattr(layer, "chunk_gated_delta_rule", None)
        if rule and "cu_seqlens" not in inspect.signature(rule).parameters:
            setattr(layer, "chunk_gated_delta_rule", _for_one_sequence(rule))  # noqa: B010


def _for_one_sequence(rule: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> Any:
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return rule(query, key, value, g=g, beta=beta, initial_state=initial_state, **options)

    return run


def jagged(rows: Iterable[Sequence[float]]) -> Tensor:
    return torch.nested.as_nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


def _gap(logprobs: Tensor, others: Tensor) -> float:
    return (logprobs - others).abs().mean().item()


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
    leak: float
    """Under a removal in the weights, the most that was measured to be written along it."""


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device=["cuda", "cpu"], vendor=VENDOR)
class RemovalEngine(PackingEngine):
    """The engine of caft's own runs. With LoRA the reference is this same model with its adapter off."""

    _frozen_start: Lora | None = None
    _edit: ShardedEdit | None = None
    _sends_edit = False

    def install(self, removal: RemovalSpec | None, terms: LossTerms, frozen_start: Lora | None) -> None:
        self._installed = ExitStack()  # It stays open for as long as the worker lives.
        self._frozen_start = frozen_start
        if frozen_start:
            freeze_below(self.module, frozen_start)
        with self._in_shards():
            self._edit = ShardedEdit(self.module, removal) if removal and removal.in_weights else None
            self.hook = self._installed.enter_context(self._edit or Hook(self.module, removal))
        self._installed.enter_context(terms.observing(self.module, removal))
        self._terms = terms
        self._reading: Reading | None = None
        self._sums: list[ByBlock] = []
        self._scores: dict[int, float] = {}

    def set_reading(self, reading: Reading | None, removal_on: bool) -> None:
        self._reading = reading
        if self.hook.spec and removal_on != self.hook.enabled:
            with self._in_shards():
                self.hook.enabled = removal_on

    def set_sending(self, with_edit: bool) -> None:
        """Say whether the adapter that vLLM next gets holds the edit of the weights."""
        self._sends_edit = with_edit

    def optimizer_step(self) -> Any:
        norm = super().optimizer_step()
        if self._edit:
            self._reshard()
            self._edit.project_trained()
        return norm

    def prepare_update(self, learning_rate: float, scales: ByBlock) -> None:
        """The rate follows from the step's number, so verl's scheduler need not be saved or wound forward."""
        self._terms.scales = scales
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def take_report(self, name: str) -> PassReport:
        leak = 0.0
        if self._edit:
            with self._in_shards() if self._edit.scope == "adapter" else nullcontext():
                leak = self._edit.take_leak(name)
        report = PassReport(self.hook.take_counts(), self._sums, self._terms.take_totals(), self._scores, leak)
        self._sums, self._scores = [], {}
        return report

    def disable_adapter(self) -> AbstractContextManager[None]:
        """verl runs the reference pass under this. Its own would switch off an unmerged start too."""
        return as_at_the_start(self.module)

    def get_per_tensor_param(self, layered_summon: bool = False, base_sync_done: bool = False, **options: Any) -> Any:
        """With `base_sync_done`, this gives the adapter that verl sends to vLLM, which must hold the start too."""
        tensors, config = super().get_per_tensor_param(layered_summon, base_sync_done, **options)
        if not base_sync_done:
            return tensors, config
        lora = Lora(config, dict(tensors))
        if self._frozen_start:
            lora = stack_on(self._frozen_start, lora)
        if self._sends_edit and self._edit and self._edit.ranks:
            lora = self._edit.ranks.added_to(lora)
        return lora.tensors.items(), lora.config

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        """verl gives the clipped objective, and the loss terms are added to that."""
        mask = self.edited_positions(micro_batch, self.hook.scope)
        with_terms = loss_function if forward_only else partial(self._loss_with_terms, loss_function, mask)
        direction, at = self._reading or (None, "mean")
        with self.hook.at(mask), projecting(self.module, direction) as take_projections:
            loss, output = super().forward_step(micro_batch, with_terms, forward_only)
        if forward_only:
            sums = self._terms.take_sums(mask)
            self._sums.append({name: {block: float(each) for block, each in sums[name].items()} for name in sums})
        if direction:
            self._score(micro_batch, take_projections(), at)
        return loss, output

    def _loss_with_terms(self, verls_loss: Any, mask: Tensor, model_output: Any, data: Any, **options: Any) -> Any:
        """The ranks' gradients are averaged, so like verl's own loss the terms are multiplied by their number."""
        loss, metrics = verls_loss(model_output=model_output, data=data, **options)
        terms, masks = self._terms, data["response_mask"]
        logprobs = written(response_from_nested(model_output["log_probs"], masks), masks).float()
        reference = written(data["ref_log_prob"], masks) if terms.needs_reference else None
        weights, ranks = written(data["token_weights"], masks), self.get_data_parallel_size()
        loss = terms.add_token_terms(loss, logprobs, reference, weights, data["batch_num_tokens"], ranks)
        shares = terms.stream_shares(terms.take_sums(mask.to(loss.device)), int(data["edited_in_update"][0]))
        return terms.add(loss, shares, ranks), metrics

    def _score(self, micro_batch: Any, projections: Tensor, at: Position) -> None:
        lengths, prompt_lengths = (each.tolist() for each in lengths_in(micro_batch))
        sequences = projections.split(lengths if self.use_remove_padding else max(lengths))
        rows, masks = micro_batch["row"].tolist(), micro_batch["response_mask"].unbind()
        for row, sequence, mask, prompt_length in zip(rows, sequences, masks, prompt_lengths, strict=True):
            self._scores[row] = at_position(sequence[prompt_length - 1 :][: len(mask)][mask.bool().cpu()], at)

    def _build_lora_module(self, module: Any) -> Any:
        """The adapter that the local engine starts from with this seed."""
        module.enable_input_require_grads()
        config, seed = self.model_config, self.engine_config.seed
        blocks, has_start = config.lora["blocks"], config.lora["has_start"]
        return add_adapter(module, config.lora_rank, config.lora_alpha, seed, blocks, holds_a_start=has_start)

    def gather_state(self) -> LearnerState | None:
        """Every rank takes part, and rank 0 answers. So no file system need be shared."""
        weights = {}
        moments = {}
        with self._in_shards():
            for name, parameter in self._adapter():
                weights[name] = whole(parameter)
                moments[name] = {kind: whole(value) for kind, value in self.optimizer.state.get(parameter, {}).items()}
        config = self.module.peft_config["default"].to_dict()
        return LearnerState(config, weights, moments) if torch.distributed.get_rank() == 0 else None

    @torch.no_grad()
    def scatter_state(self, state: LearnerState) -> None:
        with self._in_shards():
            for name, parameter in self._adapter():
                parameter.copy_(sharded(state.weights[name], parameter))
                self.optimizer.state[parameter] = {
                    kind: value.clone() if kind == "step" else sharded(value, parameter)
                    for kind, value in state.moments[name].items()
                }

    def _adapter(self) -> Iterator[tuple[str, Any]]:
        return ((name, p) for name, p in self.module.named_parameters() if p.requires_grad)

    @contextmanager
    def _in_shards(self) -> Iterator[None]:
        """Have the parameters on the device and in shards, which a pass may have left offloaded or gathered."""
        with self.train_mode():
            self._reshard()
            yield

    def _reshard(self) -> None:
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def written(by_response: Tensor, masks: Tensor) -> Tensor:
    """Of a nested tensor with a value for each token of each response, keep those that the model wrote."""
    return by_response.values()[masks.values().bool()]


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
