"""Weights in 4 bits, through bitsandbytes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from caft.patching import patched
from caft.settings.extras import require
from caft.settings.run import SCHEMES, FourBits

_MAY_REPACK = "support_avx512bf16_for_cpu"
"""On some CPUs a layer with this flag repacks its weight for good, at its first pass that takes no gradient.

From then on it rounds its input to bfloat16, and passes no gradient to the layers below.
"""


def four_bit_options(scheme: FourBits, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The arguments of `from_pretrained` for a model that is held by `scheme`, and computes in `dtype`."""
    require("bitsandbytes")
    kind, double = SCHEMES[scheme]
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": device}}


def four_bit_layers(model: nn.Module) -> list[nn.Module]:
    """They are told by their weights' class, so that bitsandbytes need not be installed to find that there are none."""
    return [layer for layer in model.modules() if type(getattr(layer, "weight", None)).__name__ == "Params4bit"]


def scheme_of(model: nn.Module) -> FourBits:
    """Give the value of `load_in_4bit` with which caft would round the weights as they are rounded in `model`."""
    weights: list[Any] = [layer.weight for layer in four_bit_layers(model)]
    found = (weights[0].quant_type, bool(weights[0].compress_statistics)) if weights else None
    return next((scheme for scheme, options in SCHEMES.items() if options == found), False)


def forbid_repacking(model: nn.Module) -> None:
    """Keep the 4-bit layers trainable, and the same in every pass."""
    for layer in four_bit_layers(model):
        setattr(layer, _MAY_REPACK, False)


@contextmanager
def without_repacking(model: nn.Module) -> Iterator[None]:
    """As `forbid_repacking`, for a model that must be left as it was."""
    with ExitStack() as undo:
        for layer in four_bit_layers(model):
            undo.enter_context(patched(layer, **{_MAY_REPACK: False}))
        yield
