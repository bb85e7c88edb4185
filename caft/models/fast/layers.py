"""Faster ways through the blocks' linear layers, with or without LoRA, and their norms.

Layers that take the same input, as q, k and v do, are joined into one product. The products run in the model's
precision. An adapter stays in float32, and is never merged into bfloat16 weights, which would round a small update
away. Any other kind of layer keeps its own forward, and no weight's value is ever changed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from caft.models.devices import prepacked, product
from caft.models.fast.sublayers import RotaryAttention, gated_mlp
from caft.models.lora import acting_weight
from caft.patching import patched

Factors = tuple[Tensor, Tensor]
"""An adapter's down projection, and its up projection times its scale."""


@dataclass(frozen=True)
class Shortcuts:
    """What a model's blocks are run with. With the defaults, each linear layer is fused by itself."""

    joins: Sequence[Sequence[nn.Module]] = ()
    norms: Sequence[nn.Module] = ()
    attention: Sequence[Any] = ()
    """These layers are run as `RotaryAttention`, if their q, k and v are joined."""
    mlps: Sequence[Any] = ()
    """These are run as `gated_mlp`, if their gate and up are joined."""
    float32_stream: bool = False
    """The residual stream is then not rounded to the model's precision from block to block."""

    @contextmanager
    def taken(self, blocks: nn.ModuleList, *, sampling: bool = False) -> Iterator[None]:
        """For `sampling` the weights are read once, so they must not change, and no gradient is taken."""
        alone = dict.fromkeys(_plain_layers(blocks))
        joins = [layers for layers in self.joins if all(layer in alone for layer in layers)]
        for layers in joins:
            for layer in layers:
                del alone[layer]
        with ExitStack() as undo:
            products = {tuple(layers): _Joined(layers, sampling) for layers in [*joins, *([each] for each in alone)]}
            for layers, joined in products.items():
                for index, layer in enumerate(layers):
                    forward = partial(joined.output_of, index) if len(layers) > 1 else joined.run
                    undo.enter_context(patched(layer, forward=forward))
            rotary = RotaryAttention()
            for own in self.attention:
                if qkv := products.get((own.q_proj, own.k_proj, own.v_proj)):
                    undo.enter_context(patched(own, forward=partial(rotary, own, qkv.run)))
            for own in self.mlps:
                if gate_and_up := products.get((own.gate_proj, own.up_proj)):
                    undo.enter_context(patched(own, forward=partial(gated_mlp, own, gate_and_up.run)))
            for norm in self.norms:
                undo.enter_context(patched(norm, forward=_normaliser(norm)))
            if self.float32_stream:
                undo.enter_context(blocks[0].register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:])))
            yield


def find_joins(blocks: nn.Module, run: Callable[[], object]) -> list[list[nn.Module]]:
    """Find the groups of layers that are given the very same tensor when `run` runs the model, and no other."""
    inputs: dict[nn.Module, list[Any]] = defaultdict(list)
    with ExitStack() as undo:
        for layer in _plain_layers(blocks):
            undo.enter_context(layer.register_forward_pre_hook(lambda layer, args: inputs[layer].extend(args)))
        run()
    groups = defaultdict(list)
    for layer, given in inputs.items():
        if len(given) == 1:
            groups[id(given[0]), _base(layer).weight.dtype].append(layer)
    return [layers for layers in groups.values() if len(layers) > 1]


def find_norms(blocks: nn.Module) -> list[nn.Module]:
    """Find the norms that compute just what `_normaliser` does. Gemma's, for one, add 1 to their weights."""

    def is_plain(norm: Any) -> bool:
        x = torch.linspace(-0.01, 0.02, len(norm.weight), device=norm.weight.device)[None, None]
        theirs = norm.forward(x).to(norm.weight.dtype)
        return torch.allclose(_normaliser(norm)(x), theirs, rtol=max(1e-5, torch.finfo(theirs.dtype).eps), atol=0)

    return [
        module
        for module in blocks.modules()
        if type(module).__name__.endswith("RMSNorm")
        and hasattr(module, "variance_epsilon")
        and [weight.ndim for weight in module.parameters()] == [1]
        and is_plain(module)
    ]


def _normaliser(norm: Any) -> Callable[[Tensor], Tensor]:
    """Normalise in float32, and round once to the precision that the next layers take."""
    weight, dtype, epsilon = norm.weight.float(), norm.weight.dtype, norm.variance_epsilon
    if not weight.is_cpu:
        return lambda x: nn.functional.rms_norm(x.float(), weight.shape, weight, epsilon).to(dtype)
    # A CPU has no kernel for that, and this takes half as many operations.
    gain, floor = weight * len(weight) ** 0.5, weight.new_tensor((epsilon * len(weight)) ** 0.5)

    def normalised(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot(floor)
        return (x * length.reciprocal()).mul_(gain).to(dtype)

    return normalised


class _Joined:
    """Linear layers as one product. The first of them to be called works out the outputs of them all."""

    def __init__(self, layers: Sequence[Any], sampling: bool) -> None:
        bases = [_base(layer) for layer in layers]
        self._layers = layers
        self._widths = [base.out_features for base in bases]
        self._weight = _side_by_side([base.weight for base in bases])
        self._bias = None
        if any(base.bias is not None for base in bases):
            zeros = self._weight.new_zeros
            self._bias = torch.cat([zeros(base.out_features) if base.bias is None else base.bias for base in bases])
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}
        self._for_sampling = self._laid_out() if sampling else None

    def output_of(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            # Unlike the parts that `split` gives, these may be changed in place, as some models do.
            self._outputs = dict(enumerate(self.run(x).unsafe_split_with_sizes(self._widths, -1)))
        self._input = x if len(self._outputs) > 1 else None
        return self._outputs.pop(index)

    def run(self, x: Tensor) -> Tensor:
        """Give the layers' outputs side by side."""
        if self._for_sampling:
            return self._for_sampling(x)
        rows = _Fused.apply(x.reshape(-1, x.shape[-1]), self._weight, self._bias, *(self._factors() or (None, None)))
        return rows.view(*x.shape[:-1], rows.shape[1])

    def _laid_out(self) -> Callable[[Tensor], Tensor]:
        weight, bias, factors = self._weight, self._bias, self._factors()
        if factors is None:
            return partial(product, weight=prepacked(weight), bias=bias)
        down, up = factors
        if weight.dtype == torch.float32:
            return partial(product, weight=prepacked(torch.addmm(weight, up, down)), bias=bias)
        weight, down, up = prepacked(weight), prepacked(down), prepacked(up)
        return lambda x: product(x, weight, bias, onto=product(product(x, down), up))

    def _factors(self) -> Factors | None:
        """Give the layers' adapters as one, as they act now and in the weights' precision, or None if none acts."""
        downs, ups = [], []
        for layer, width in zip(self._layers, self._widths, strict=True):
            if isinstance(layer, LoraLinear) and not layer.disable_adapters:
                downs.append(acting_weight(layer.lora_A["default"]))
                ups.append(acting_weight(layer.lora_B["default"]) * layer.scaling["default"])
            else:
                ups.append(self._weight.new_zeros(width, 0, dtype=torch.float32))
        if not downs:
            return None
        return torch.cat(downs).to(self._weight.dtype), torch.block_diag(*ups).to(self._weight.dtype)


class _Fused(torch.autograd.Function):
    """y = x weight.T + bias + (x down.T) up.T, for a frozen weight and bias. peft makes three tensors of y's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor) -> Tensor:
        if down is None:
            ctx.save_for_backward(weight)
            return product(x, weight, bias)
        low = product(x, down)
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[3] else None, down, up, low)
        if weight.dtype == torch.float32:
            return product(x, weight, bias).addmm_(low, up.T)
        return product(x, weight, bias, onto=low @ up.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, *of_adapter = ctx.saved_tensors
        x_grad = product(upstream, weight.T) if ctx.needs_input_grad[0] else None
        if not of_adapter:
            return x_grad, None, None, None, None
        x, down, up, low = of_adapter
        low_grad = product(upstream, up.T)
        if x_grad is not None:
            x_grad.addmm_(low_grad, down)
        down_grad = product(low_grad.T, x.T) if ctx.needs_input_grad[3] else None
        up_grad = product(low.T, upstream.T).T if ctx.needs_input_grad[4] else None
        return x_grad, None, None, down_grad, up_grad


def _side_by_side(weights: Sequence[Tensor]) -> Tensor:
    """Give `weights` as one matrix. They are moved into it for good, so that they take no more memory than before."""
    first = weights[0].detach()
    if len(weights) == 1:
        return first
    if not all(_follows(one, other) for one, other in pairwise(weights)):
        with torch.inference_mode(False), torch.no_grad():  # What is made in inference mode cannot be trained with.
            for weight, part in zip(weights, torch.cat([*weights]).split([*map(len, weights)]), strict=True):
                weight.data = part
    return weights[0].detach().as_strided((sum(map(len, weights)), first.shape[1]), (first.shape[1], 1))


def _follows(one: Tensor, other: Tensor) -> bool:
    is_one_storage = one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    is_next = other.data_ptr() == one.data_ptr() + one.nbytes
    return is_one_storage and is_next and one.is_contiguous() and other.is_contiguous()


def _plain_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not isinstance(child, BaseTunerLayer | nn.Linear):
            yield from _plain_layers(child)
        elif _is_plain(child):
            yield child


def _is_plain(layer: Any) -> bool:
    base = _base(layer)
    return (
        (layer is base or _is_plain_lora(layer))
        and type(base) is nn.Linear
        and type(base.weight) is nn.Parameter
        and base.weight.dtype in (torch.float32, torch.bfloat16)
        and "forward" not in vars(layer) | vars(base)
        and not (torch.is_grad_enabled() and any(weight.requires_grad for weight in base.parameters()))
    )


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is LoraLinear
        and list(layer.lora_A) == layer.active_adapters == ["default"]
        and layer.lora_B["default"].bias is None
        and not (layer.lora_variant or layer.merged)
    )


def _base(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)
