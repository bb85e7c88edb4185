"""The actor's and the reference's engine in someone else's verl job. It checks a receipt for every micro-batch."""

from typing import Any

from verl.workers.engine import EngineRegistry

from caft.engines.verl.packing import PackingEngine, lengths_in
from caft.errors import CaftError, RunError
from caft.removal.hook import Hook
from caft.removal.receipts import check_receipt
from caft.removal.spec import RemovalSpec

VENDOR = "caft-job"


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device=["cuda", "cpu"], vendor=VENDOR)
class JobEngine(PackingEngine):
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
