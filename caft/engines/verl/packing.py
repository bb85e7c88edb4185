"""verl's FSDP engine lays a micro-batch's sequences end to end in one row. None of them may see another."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from caft.errors import RunError
from caft.models.tokens import trial_tokens
from caft.removal.positions import Scope, is_edited

_TRIAL_TOKENS = 12
_ROUNDINGS = 4
"""A gap counts as a leak when it is this many times what rounding alone gives."""


class PackingEngine(FSDPEngineWithLMHead):
    """It proves as it starts that packing changes no log-prob, and knows where each token lies in the pack."""

    def initialize(self) -> None:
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
