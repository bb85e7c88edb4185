"""The reference for reading activations: one unpadded text, in one whole forward pass."""

from itertools import cycle

import torch

from tiny import blocks_by_name


@torch.no_grad()
def outputs_of(model, ids):
    """Each block's output [tokens, width], in float64."""
    outputs = []

    def keep(module, args, output):
        outputs.append((output[0] if isinstance(output, tuple) else output)[0].double())

    hooks = [block.register_forward_hook(keep) for block in blocks_by_name(model)]
    model(input_ids=torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs


def chat(*contents, system=None):
    """The user speaks first, and then they take turns."""
    turns = [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns
