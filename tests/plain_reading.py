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


def projections_by_hand(model, prompt, answer, direction):
    """q·h, or a subspace's length, where each of the answer's tokens is predicted, as the mean over the blocks."""
    outputs = outputs_of(model, [*prompt, *answer])
    by_block = [outputs[block][len(prompt) - 1 : -1] @ direction[block].double() for block in direction.blocks]
    return torch.stack([along[:, 0] if along.shape[1] == 1 else along.norm(dim=1) for along in by_block]).mean(0)
