"""verl's FSDP engine in this process, with no Ray. verl patches transformers' classes, so it is run as a program."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import safetensors.torch
import torch
import transformers as tf
from engine_models import load_reference, save_model
from torch.overrides import TorchFunctionMode
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import get_tensordict
from verl_settings import tiny_run

from caft.engines.verl import engine as engine_module
from caft.engines.verl.config import verl_config
from caft.engines.verl.engine import RemovalEngine
from caft.errors import RunError
from caft.settings import RunSettings
from caft_experiments.runner.memory import Sizes, verl_update_bytes
from peaks import NARROW, RECURRENT, peak_bytes
from tiny import byte_tokenizer

FIRST, SECOND = list(range(40, 110)), list(range(3, 33))


def join_a_group_of_one():
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29517", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo")


def start_engine(values):
    settings = RunSettings(**values)
    config = verl_config(settings, settings.model.name, 0, []).actor_rollout_ref
    actor = omega_conf_to_dataclass(config.actor)
    engine = RemovalEngine(omega_conf_to_dataclass(config.model), actor.engine, actor.optim, actor.checkpoint)
    engine.initialize()
    return engine


def with_slow_decay(folder):
    """At random rates, a recurrent state would be forgotten within a few tokens."""
    file = save_model(folder, "qwen3.5") / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    slow = {name: torch.full_like(tensor, -6) for name, tensor in tensors.items() if name.endswith("A_log")}
    safetensors.torch.save_file(tensors | slow, file, {"format": "pt"})
    return folder


class CountingSoftmaxes(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += function.__name__ == "log_softmax"
        return function(*args, **kwargs or {})


def softmaxes(values):
    engine = start_engine(values)
    with CountingSoftmaxes() as counter:
        engine.packed_logprobs([FIRST, SECOND])
    return counter.calls


def estimates_over_peaks(folder):
    narrow = {"qwen3": tf.Qwen3ForCausalLM(tf.Qwen3Config(**NARROW))}
    hybrid = tf.AutoConfig.from_pretrained(folder / "hybrid")
    text = NARROW | RECURRENT | {"rope_parameters": hybrid.text_config.rope_parameters}
    narrow["hybrid"] = tf.Qwen3_5ForConditionalGeneration(
        tf.Qwen3_5Config(text_config=text, vision_config=hybrid.vision_config.to_dict() | {"out_hidden_size": 128})
    )
    for name, model in narrow.items():
        model.save_pretrained(folder / "narrow" / name)
        byte_tokenizer().save_pretrained(folder / "narrow" / name)
        for checkpointing in (False, True):
            values = tiny_run(folder / "narrow" / name, dtype="bfloat16")
            values["training"] |= {"micro_batch_tokens": 1024, "gradient_checkpointing": checkpointing}
            estimate = verl_update_bytes(Sizes.of(model.config, "bfloat16"), RunSettings(**values))
            yield estimate / peak_bytes(lambda values=values: forward_and_backward(start_engine(values)))


def forward_and_backward(engine):
    gc.collect()  # Or what the engine's start left behind would count, for as long as the collector happened to wait.
    rows = engine_module.jagged([range(512)] * 2)
    batch = get_tensordict({"input_ids": rows, "position_ids": rows}, {"temperature": 1.0, "use_fused_kernels": True})
    with engine.train_mode():
        loss, _ = engine_module.PackingEngine.forward_step(
            engine, batch, lambda model_output, **_: (model_output["log_probs"].values().sum(), {}), False
        )
        loss.backward()


def refusal(values):
    try:
        start_engine(values)
    except RunError as error:
        return str(error)


def measure(folder):
    hybrid, plain = with_slow_decay(folder / "hybrid"), save_model(folder / "plain", "qwen3")
    with torch.no_grad():  # This comes before verl has patched any class.
        logits = load_reference(hybrid)(input_ids=torch.tensor([SECOND])).logits[0, :-1]
    alone = logits.log_softmax(-1)[range(len(logits)), SECOND[1:]]

    def gap():
        return (start_engine(tiny_run(hybrid)).packed_logprobs([FIRST, SECOND])[1] - alone).abs().max().item()

    figures = {"mended": gap()}
    with patch.object(engine_module, "keep_states_apart", lambda model: None):
        figures["refusals"] = [refusal(tiny_run(hybrid, dtype=dtype)) for dtype in ("float32", "bfloat16")]
        with patch.object(engine_module.PackingEngine, "check_packing", lambda self: None):
            figures["stock"] = gap()
    unfused = ["actor_rollout_ref.model.use_fused_kernels=False"]
    counts = [softmaxes(tiny_run(plain, dtype="bfloat16", overrides=overrides)) for overrides in (unfused, [])]
    return figures | {"softmaxes": counts, "memory": list(estimates_over_peaks(folder))}


if __name__ == "__main__":
    join_a_group_of_one()
    Path(sys.argv[1], "figures.json").write_text(json.dumps(measure(Path(sys.argv[1]))))
