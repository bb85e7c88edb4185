"""Finding the layers that write to the residual stream, by a trial on a copy of the model that has no weights.

In the trial every linear layer gives noise of its own. What a block then adds to the stream must be a weighted sum of
its layers' outputs, and the layers that have a weight in that sum are its writers.
"""

import copy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caft.errors import CaftError
from caft.removal.anatomy import find_decoder, is_recurrent, language_model, stream_of

QUANTISED = "its weights are quantised, as in 4 bits, which would round the edit away"
_TOKENS = 16
_TOLERANCE = 0.02
_NAMES: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
"""For each model's blocks that have been tried, the writers' names within them."""


def writers_of(model: nn.Module) -> list[nn.Module]:
    """Give the layers whose outputs the blocks add to the stream, each in its adapter's wrapper if it has one.

    A model whose blocks write in any other way is refused. It need have no weights.
    """
    blocks = find_decoder(model)[1]
    if blocks not in _NAMES:
        _NAMES[blocks] = _try_writers(language_model(model))
    return [blocks.get_submodule(name) for name in _NAMES[blocks]]


def refusal(model: nn.Module, reason: str) -> CaftError:
    name = type(language_model(model)).__name__
    return CaftError(f'{name} cannot take a removal in its weights: {reason}. Use the scope "response" or "all"')


@torch.no_grad()
def _try_writers(model: Any) -> list[str]:
    if any("experts" in name for name, _ in find_decoder(model)[1].named_modules()):
        raise refusal(model, "it is a mixture of experts, whose writers no plain adapter reaches")
    outputs: dict[nn.Module, Tensor] = {}
    added: dict[nn.Module, Tensor] = {}
    decoder, blocks, like = _noisy_copy(model, outputs)

    def note(block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        before = args[0] if args else kwargs["hidden_states"]
        added[block] = stream_of(output).float() - before.float()
        stream_of(output).copy_(before)  # A stream that grew from block to block would round the next one's sum.

    for block in blocks:
        block.register_forward_hook(note, with_kwargs=True)
    try:
        decoder(input_ids=torch.ones(1, _TOKENS, dtype=torch.long, device=like.device), use_cache=False)
    except Exception as error:  # A model's own code fails in every way on a trial that it was not made for.
        raise refusal(model, f"its blocks could not be tried for what they write ({error})") from error

    names = []
    for number, block in enumerate(blocks):
        total = added.get(block, torch.zeros(0)).cpu()
        own = {name: outputs[layer] for name, layer in block.named_modules() if layer in outputs}
        writers = _summands(total, {name: each for name, each in own.items() if each.numel() == total.numel()})
        if not writers:
            raise refusal(
                model,
                f"its block {number} does not add its layers' outputs to the stream as they are. "
                "A norm after each sublayer, as in Gemma 3 and OLMo 2, would turn them back toward the direction",
            )
        names += [f"{number}.{name}" for name in writers]
    return names


def _noisy_copy(model: Any, outputs: dict[nn.Module, Tensor]) -> tuple[Any, nn.ModuleList, Tensor]:
    """Give the copy's decoder, its blocks, and a tensor with its dtype and device. Its noise is left in `outputs`."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        decoder, blocks = find_decoder(type(model)(config).eval())
    needs_gpu = is_recurrent(config) and torch.cuda.is_available()  # Its kernels may run nowhere else.
    like = torch.zeros((), dtype=torch.bfloat16, device="cuda") if needs_gpu else torch.zeros((), device="cpu")
    generator = torch.Generator().manual_seed(0)

    def noise(layer: nn.Module, shape: list[int]) -> Tensor:
        sizes = 1 + 7 * torch.rand(*shape[:-1], 1, generator=generator)  # They differ by token, which a norm undoes.
        outputs[layer] = sizes * torch.randn(shape, generator=generator)
        return outputs[layer].to(like, copy=True)

    def of_linear(layer: Any, x: Tensor) -> Tensor:
        return noise(layer, [*x.shape[:-1], layer.nf if isinstance(layer, Conv1D) else layer.out_features])

    def of_embedding(layer: Any, *_: Any, **__: Any) -> Tensor:
        return noise(layer, [1, _TOKENS, layer.embedding_dim])

    for module in decoder.modules():
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding):
            vars(module)["forward"] = partial(of_embedding if isinstance(module, nn.Embedding) else of_linear, module)
            continue
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            ones = torch.ones_like(tensor, dtype=like.dtype if tensor.is_floating_point() else None, device=like.device)
            setattr(module, name, nn.Parameter(ones, False) if isinstance(tensor, nn.Parameter) else ones)
    return decoder, blocks, like


def _summands(total: Tensor, parts: dict[str, Tensor]) -> list[str]:
    """Name those of `parts` that `total` is a weighted sum of. There are none if it is no such sum."""
    if not parts or not total.isfinite().all():
        return []
    columns, total = torch.stack([part.flatten() for part in parts.values()], 1).double(), total.flatten().double()
    weights = torch.linalg.solve(columns.T @ columns, columns.T @ total)
    if (columns @ weights - total).norm() > _TOLERANCE * total.norm():
        return []
    return [name for name, weight in zip(parts, weights.abs(), strict=True) if weight > 1e-3]
