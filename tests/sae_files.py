"""SAEs with random weights, built to the layouts of the tools that are not installed."""

import json

import numpy as np
import safetensors.torch
import torch

from tiny import WIDTH

LATENTS, K = 48, 6


def parts(latents=LATENTS, width=WIDTH):
    """Both matrices are [latents, width]."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"encoder": (latents, width), "decoder": (latents, width), "b_enc": (latents,), "b_dec": (width,)}
    drawn = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return drawn | {name: torch.rand(latents, generator=generator) for name in ("threshold", "r_mag", "b_mag")}


def write(file, tensors, config_name=None, config=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    if file.suffix == ".safetensors":
        safetensors.torch.save_file(tensors, file)
    elif file.suffix == ".npz":
        np.savez(file, **{name: tensor.numpy() for name, tensor in tensors.items()})
    else:
        torch.save(tensors, file)
    if config_name:
        file.with_name(config_name).write_text(json.dumps(config))
    return file


def old_saelens(root, p, extra=None, **changes):
    """This is the layout from before version 6, with everything at the top of cfg.json."""
    tensors = {"W_enc": p["encoder"].T, "W_dec": p["decoder"], "b_enc": p["b_enc"], "b_dec": p["b_dec"]}
    latents, width = p["decoder"].shape
    config = {"d_in": width, "d_sae": latents, "dtype": "float32", "hook_point": "blocks.2.hook_resid_pre"}
    return write(root / "sae_weights.safetensors", tensors | (extra or {}), "cfg.json", config | changes)


def sparsify(root, p, folder="layers.1", **changes):
    tensors = {"encoder.weight": p["encoder"], "encoder.bias": p["b_enc"], "W_dec": p["decoder"], "b_dec": p["b_dec"]}
    latents, width = p["decoder"].shape
    config = {"d_in": width, "num_latents": latents, "k": K}
    return write(root / folder / "sae.safetensors", tensors, "cfg.json", config | changes)


def gemma_scope(root, p, folder="gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_71"):
    tensors = {"W_enc": p["encoder"].T, "W_dec": p["decoder"]} | {n: p[n] for n in ("b_enc", "b_dec", "threshold")}
    return write(root / folder / "params.npz", tensors)


def gemma_scope_2(root, p, folder="resid_post/layer_1_width_16k_l0_small", site="model.layers.1.output", **changes):
    tensors = {"w_enc": p["encoder"].T, "w_dec": p["decoder"]} | {n: p[n] for n in ("b_enc", "b_dec", "threshold")}
    config = {"architecture": "jump_relu", "hf_hook_point_in": site, "hf_hook_point_out": site} | changes
    return write(root / folder / "params.safetensors", tensors, site and "config.json", config)


def dictionary_learning(root, p, kind="BatchTopKSAE", io="out", threshold=0.4, **changes):
    layers = {"encoder.weight": p["encoder"], "decoder.weight": p["decoder"].T}
    biased = layers | {"encoder.bias": p["b_enc"]}
    matrices = {"W_enc": p["encoder"].T, "W_dec": p["decoder"], "b_enc": p["b_enc"], "b_dec": p["b_dec"]}
    sparse = {"b_dec": p["b_dec"], "k": torch.tensor(K), "threshold": torch.tensor(threshold)}
    gates = {"decoder_bias": p["b_dec"], "gate_bias": p["b_enc"], "r_mag": p["r_mag"], "mag_bias": p["b_mag"]}
    tensors = {
        "AutoEncoder": biased | {"bias": p["b_dec"]},
        "AutoEncoderNew": biased | {"decoder.bias": p["b_dec"]},
        "GatedAutoEncoder": layers | gates,
        "AutoEncoderTopK": biased | sparse,
        "BatchTopKSAE": biased | sparse,
        "MatryoshkaBatchTopKSAE": matrices | sparse,
        "JumpReluAutoEncoder": matrices | {"threshold": p["threshold"]},
    }[kind]
    latents, width = p["decoder"].shape
    trainer = {"dict_class": kind, "activation_dim": width, "dict_size": latents, "k": K, "lm_name": "tiny"}
    trainer |= {"layer": 1, "submodule_name": "resid_post_layer_1"} | changes
    config = {"trainer": trainer, "buffer": {"io": io, "ctx_len": 64}}
    return write(root / "trainer_0" / "ae.pt", tensors, "config.json", config)


def qwen_scope(root, p, folder=f"SAE-Res-Qwen3-1.7B-Base-W32K-L0_{K}", block=1):
    tensors = {"W_enc": p["encoder"], "W_dec": p["decoder"].T, "b_enc": p["b_enc"], "b_dec": p["b_dec"]}
    return write(root / folder / f"layer{block}.sae.pt", tensors)
