"""What must be known of each kind of trainer: when it would get round the removal, and what an update's batches are."""

from typing import Any

import torch

from caft.errors import CaftError
from caft.integrations.passes import NO_LOSS, Batch, Window
from caft.removal.spec import RemovalSpec

_OF_TRL = ("SFTTrainer", "GRPOTrainer")
_SAMPLES_ELSEWHERE = {
    "use_vllm": "vLLM samples with a model of its own",
    "use_transformers_continuous_batching": "it samples in a thread of its own, with answers packed together",
    "rollout_func": "it samples in a way of its own",
}


def is_grpo(trainer: Any) -> bool:
    return "GRPOTrainer" in _classes_from("trl", trainer)


def check_attachable(trainer: Any, spec: RemovalSpec) -> None:
    """Refuse whatever would run without the removal, or with it at the wrong tokens."""
    if "Trainer" not in _classes_from("transformers", trainer):
        kind = trainer if isinstance(trainer, type) else type(trainer)
        raise CaftError(f"attach takes a Trainer that has been built, not {kind.__name__}: a model takes caft.remove")
    of_trl = _classes_from("trl", trainer)
    if of_trl and of_trl[0] not in _OF_TRL:
        raise CaftError(f"of TRL's trainers, attach follows {' and '.join(_OF_TRL)}, and not {of_trl[0]}")
    if trainer.model_init is not None:
        raise CaftError("with model_init, train() makes a new model, which has no removal: give the trainer `model`")
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise CaftError(f"a {type(adapter).__name__} adds tokens that the labels lack: use an adapter such as LoRA")
    if trainer.args.n_gpu > 1:
        raise CaftError(
            "one process with several GPUs uses DataParallel, whose copies of the model would share one mask: "
            "launch with torchrun or accelerate, or set CUDA_VISIBLE_DEVICES to one GPU"
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    for size in ("tp_size", "cp_size", "sp_size"):
        if getattr(parallelism, size, 1) > 1:
            raise CaftError(f"attach needs whole sequences and whole states in each process, so {size} must be 1")
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.activation_checkpointing:
        raise CaftError(
            "FSDP's own activation_checkpointing runs blocks again in a way that the removal cannot follow: "
            "take it out of the FSDP config, and give the training argument gradient_checkpointing=True"
        )
    if is_grpo(trainer):
        _check_sampling(trainer, spec)


def _check_sampling(trainer: Any, spec: RemovalSpec) -> None:
    for option, reason in _SAMPLES_ELSEWHERE.items():
        if getattr(trainer, option, None) or getattr(trainer.args, option, None):
            raise CaftError(f"with {option} the answers would lack the removal, because {reason}: leave it off")
    if spec.scope == "response" and (trainer.tools or trainer.environment_factories):
        raise CaftError(
            "with tools, sampling takes an answer's earlier turns for prompt and the update does not, "
            "so the two would edit different tokens: attach with scope='all'"
        )


def _classes_from(package: str, trainer: Any) -> list[str]:
    """Name the trainer's classes that `package` defines, the most special first."""
    return [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.partition(".")[0] == package]


def forget_sampled_answers(trainer: Any) -> None:
    """GRPO may have answers left over from an earlier `train()`, which had another removal or none."""
    trainer._buffered_inputs = None


def grpo_window(trainer: Any) -> Window:
    """GRPO's batches are the answers that it sampled last. By default those make just one update."""
    batches: list[Batch] = []
    for held in trainer._buffered_inputs:
        prompts, answers = held["prompt_ids"], held["completion_ids"]
        labels = torch.full_like(prompts, NO_LOSS), answers.masked_fill(held["completion_mask"] == 0, NO_LOSS)
        batches.append(
            {
                "input_ids": torch.cat([prompts, answers], 1),
                "attention_mask": torch.cat([held["prompt_mask"], held["completion_mask"]], 1),
                "labels": torch.cat(labels, 1),
            }
        )
    return Window(batches, trainer.current_gradient_accumulation_steps)
