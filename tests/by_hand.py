"""Training with a removal, written out by hand: one unpadded sequence at a time, with plain SGD and no trainer."""

import copy
from contextlib import contextmanager

import torch

from tiny import blocks_by_name


@contextmanager
def edited(model, spec, start, energies):
    """Edit from position `start` on, and note each block's Σ (q·h)² there."""

    def hook_for(block):
        q, sizes = spec.direction[block], spec.direction.sizes[block]

        def hook(module, args, h):
            tail = h[:, start:]
            energies[block] = (tail @ q).square().sum()
            change = q @ sizes if spec.mode == "add" else -(tail @ q @ q.T)
            return torch.cat([h[:, :start], tail + spec.strength * change], 1)

        return hook

    blocks = spec.direction.blocks if spec else []
    hooks = [blocks_by_name(model)[block].register_forward_hook(hook_for(block)) for block in blocks]
    yield
    for hook in hooks:
        hook.remove()


def answer_logits(model, spec, prompt, answer):
    """Give the logits that predict `answer`, the energies and the number of edited tokens."""
    start = len(prompt) - 1 if spec and spec.scope == "response" else 0
    inputs, energies = [*prompt, *answer][:-1], {}
    with edited(model, spec, start, energies):
        logits = model(input_ids=torch.tensor([inputs])).logits[0, len(prompt) - 1 :]
    return logits, energies, len(inputs) - start


def logprobs_of(logits, answer):
    return logits.log_softmax(-1)[range(len(answer)), list(answer)]


def cross_entropy(logprobs, pair):
    return -logprobs


def train(model, spec, batches, rate, fade=0.0, token_losses=cross_entropy):
    """Each batch is a list of (prompt, answer, ...). Give the trained copy's weights, and each step's fade term."""
    model, scales, fades = copy.deepcopy(model), {}, []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for batch in batches:
        passes = [answer_logits(model, spec, *pair[:2]) for pair in batch]
        losses = [token_losses(logprobs_of(found[0], pair[1]), pair) for found, pair in zip(passes, batch, strict=True)]
        loss = torch.cat(losses).mean()
        if fade:
            tokens = sum(count for _, _, count in passes)
            means = {b: sum(energies[b] for _, energies, _ in passes) / tokens for b in spec.direction.blocks}
            scales = scales or {block: mean.item() for block, mean in means.items()}
            term = sum(means[block] / scales[block] for block in scales) / len(scales)
            loss = loss + fade * term
            fades.append(term.item())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data -= rate * gradient
    return trained_weights(model), fades


def trained_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad]).clone()


def apart(ours, theirs, before):
    """Give the distance between two updates, as a share of the second."""
    return ((ours - theirs).norm() / (theirs - before).norm()).item()
