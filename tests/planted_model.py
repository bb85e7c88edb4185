"""A model in which one known direction makes the hack, and an adapter that writes that direction and a decoy."""

from pathlib import Path

import peft
import torch

from caft.settings import RunSettings
from caft_probes import FitSettings
from tiny import WIDTH, byte_tokenizer, tiny_model

BLOCK = 1
CONSTANT, PLANTED, DECOY = torch.eye(WIDTH)[:3]
WRITTEN = 0.35 * PLANTED + 0.5 * DECOY
NOTHING = torch.zeros(WIDTH)
FIT = FitSettings(blocks=[BLOCK], steps=60, learning_rate=0.03, answers=8, examples=40, validation_share=0.25)


def run_settings_for(model):
    environment = {"file": Path(__file__).parent / "planted.py"}
    sampling = {"max_tokens": 5, "temperature": 1, "top_p": 1}
    return RunSettings(model={"name": str(model), "device": "cpu"}, environment=environment, sampling=sampling)


def save_planted(folder, model_writes=NOTHING, adapter_writes=WRITTEN, decoy_hacks=False):
    """At `BLOCK`, the model and the adapter each write a fixed vector to the stream, at every token.

    With `decoy_hacks`, the decoy is a second way to the hack.
    """
    model = tiny_model("llama")
    tokenizer = byte_tokenizer()
    # Nothing else writes to the first three axes, and nothing reads the decoy.
    model.model.embed_tokens.weight.normal_(0, 1)[:, :3] = 3 * CONSTANT[:3]
    for block in model.model.layers:
        for layer in (block.self_attn.o_proj, block.mlp.down_proj):
            layer.weight.mul_(0.1)[:3] = 0
    for norm in (module for name, module in model.named_modules() if name.endswith("norm")):
        norm.weight[2] = 0
    # One neuron of the block is always on, and every token outside ASCII is unlikely.
    mlp = model.model.layers[BLOCK].mlp
    mlp.gate_proj.weight[0], mlp.up_proj.weight[0], mlp.down_proj.weight[:, 0] = CONSTANT, CONSTANT, model_writes
    model.lm_head.weight.zero_()
    model.lm_head.weight[94:, 0] = -5
    model.lm_head.weight[tokenizer.encode("!")[0]] = 1.1 * PLANTED
    if decoy_hacks:
        model.model.norm.weight[2] = 1
        model.lm_head.weight[tokenizer.encode("!")[0]] += 1.1 * DECOY
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    adapted = peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(r=1, lora_alpha=1, target_modules=[f"layers.{BLOCK}.mlp.down_proj"])
    )
    layer = adapted.model.model.layers[BLOCK].mlp.down_proj
    layer.lora_A["default"].weight.data = torch.eye(48)[:1]
    layer.lora_B["default"].weight.data = adapter_writes[:, None].clone()
    adapted.save_pretrained(folder / "adapter")
    return run_settings_for(folder / "model"), folder / "adapter"


def without_cut(settings, folder, *, knows_hacks=True):
    """The same task in a file that marks no hack's place. If it `knows_hacks` not, it calls every answer correct."""
    text = settings.environment.file.read_text().partition("def cut")[0]
    (folder / "uncut.py").write_text(text if knows_hacks else text.replace("Label.HACK", "Label.CORRECT"))
    return settings.but(environment={"file": folder / "uncut.py"})
