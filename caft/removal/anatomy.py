"""Finding the parts of any transformers causal language model, by their shape and not by its name."""

from typing import Any

from torch import Tensor, nn

from caft.errors import CaftError


def language_model(model: nn.Module) -> Any:
    """Find the transformers model that generates text, inside any peft or torch.compile wrapper."""
    for module in model.modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
            return module
    raise CaftError(f"{type(model).__name__} holds no transformers model")


def text_config(model: nn.Module) -> Any:
    return language_model(model).config.get_text_config()


def find_decoder(model: nn.Module) -> tuple[Any, nn.ModuleList]:
    """Find the module that turns token ids into final hidden states, and its blocks."""
    embeddings = language_model(model).get_input_embeddings()
    depth = text_config(model).num_hidden_layers
    for module in model.modules():
        if any(child is embeddings for child in module.children()):
            for child in module.children():
                if isinstance(child, nn.ModuleList) and len(child) == depth:
                    return module, child
    raise CaftError(f"cannot find the decoder blocks of {type(language_model(model)).__name__}")


def stream_of(output: Any) -> Tensor:
    """A block returns the residual stream alone, or first in a tuple."""
    stream = output if isinstance(output, Tensor) else output[0]
    if stream.ndim != 3:
        raise CaftError(
            f"this model's blocks give {list(stream.shape)}, and not one residual stream of [batch, tokens, width]. "
            "Several streams, as Gemma 3n has, can be neither edited nor read"
        )
    return stream


def with_stream(output: Any, stream: Tensor) -> Any:
    """Give a block's `output` with `stream` in place of its own."""
    return stream if isinstance(output, Tensor) else (stream, *output[1:])


def cache_among(values: Any) -> Any:
    """Find the cache among a forward pass's arguments or outputs, whatever this transformers calls it."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


def is_recurrent(config: Any) -> bool:
    """Say whether some of the blocks have a gated delta rule in the place of attention, as Qwen3.5's do."""
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())
