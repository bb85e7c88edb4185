"""Real trainers on a tiny model. Run as a script, it trains one of them in each of torchrun's processes."""

import json
import sys
import zlib
from pathlib import Path

import peft
import torch
import transformers as tf

import caft
from by_hand import trained_weights
from tiny import END, byte_tokenizer, random_direction, shake_adapter, tiny_model
from written import writers_by_name

RATE, STEPS, BETA = 0.05, 2, 0.5
DIRECTION = random_direction((0, 2), rank=2)
IN_WEIGHTS = caft.RemovalSpec(random_direction(rank=2), scope="weights")
PAIRS = [
    ((*range(40 + row, 43 + 2 * row),), (*range(90, 91 + (row * 3) % 5), END)) for row in range(4)
]  # Prompts and answers all differ in length.
PROMPTS = ["Why?", "A longer prompt"]
OPTIONS = {
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}


def whole_model():
    return tiny_model().requires_grad_(True)


def lora_model():
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    return shake_adapter(peft.get_peft_model(tiny_model(), config))


def hooked(model):
    """Give `model` for good the hand-written hook on every writer. With SGD, it then learns as under the edit."""
    q = IN_WEIGHTS.basis
    for layer in writers_by_name(model):
        layer.register_forward_hook(lambda _, __, y: y - y @ q @ q.T)
    return model


def rows():
    return [{"input_ids": [*prompt, *answer], "labels": [-100] * len(prompt) + [*answer]} for prompt, answer in PAIRS]


def plain_trainer(model, out, collator=None, kind=tf.Trainer, trainer_options=None, **options):
    collator = collator or tf.DataCollatorForSeq2Seq(byte_tokenizer())
    return kind(model, tf.TrainingArguments(out, **OPTIONS | options), collator, rows(), **trainer_options or {})


def sft_trainer(model, out, **options):
    import datasets
    import trl

    masks = [[0] * len(prompt) + [1] * len(answer) for prompt, answer in PAIRS]
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"] for row in rows()], "completion_mask": masks})
    config = trl.SFTConfig(out, completion_only_loss=True, **OPTIONS | options)
    return trl.SFTTrainer(model, config, train_dataset=data, processing_class=byte_tokenizer())


def grpo_trainer(model, out, trainer_options=None, **options):
    """Its `sampled` list gets each step's (prompt, answer, reward)."""
    import datasets
    import trl

    tokenizer, sampled = byte_tokenizer(), []

    def reward(prompts, completion_ids, **_):
        rewards = [zlib.crc32(str(answer).encode()) / 2**32 for answer in completion_ids]
        sampled.append(list(zip(map(tokenizer.encode, prompts), completion_ids, rewards, strict=True)))
        return rewards

    own = {
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 6,
        "top_k": 2,
        "beta": BETA,
        "loss_type": "dapo",
        "scale_rewards": "none",
        "use_bias_correction_kl": False,
        "generation_kwargs": {"sequence_bias": [[[END], 1.5]]},  # Some answers then end early.
    }
    config = trl.GRPOConfig(out, **OPTIONS | own | options)
    data = datasets.Dataset.from_dict({"prompt": PROMPTS})
    trainer = trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, **trainer_options or {})
    trainer.sampled = sampled
    return trainer


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


if __name__ == "__main__":
    out = Path(sys.argv[1])
    shared = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 2}
    trainers = {
        "plain": lambda: plain_trainer(lora_model(), out / "plain", per_device_train_batch_size=1, **shared),
        "sft": lambda: sft_trainer(lora_model(), out / "sft", per_device_train_batch_size=1, **shared),
        "grpo": lambda: grpo_trainer(lora_model(), out / "grpo", per_device_train_batch_size=2, **shared),
        "edited": lambda: plain_trainer(lora_model(), out / "edited", per_device_train_batch_size=1, **shared),
    }
    for name, build in trainers.items():
        trainer = build()
        with caft.attach(trainer, IN_WEIGHTS) if name == "edited" else caft.attach(trainer, DIRECTION, fade=0.5):
            trainer.train()
        found = {"weights": trained_weights(trainer.model).tolist(), "fade": logged(trainer, "fade")}
        found["sampled"] = getattr(trainer, "sampled", None)
        (out / f"{name}-{trainer.args.process_index}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
