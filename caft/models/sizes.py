"""How many bytes a model's passes hold, worked out from its config. The tests hold these against measured peaks."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from torch import nn

from caft.removal.anatomy import find_decoder

_FLOAT = 4
_CHUNK = 64
"""The torch form of the gated delta rule takes this many tokens at a time."""


@dataclass(frozen=True)
class Sizes:
    shape: Any
    """The config of the text model."""
    number: int
    """The bytes of one weight or activation."""
    weights: int
    block_weights: int
    adapted_widths: int
    """The sum of the input and output widths of every layer that takes an adapter."""

    @classmethod
    def of(cls, config: Any, dtype: str) -> Self:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        blocks = find_decoder(model)[1]
        widths = sum(
            layer.in_features + layer.out_features for layer in blocks.modules() if isinstance(layer, nn.Linear)
        )
        in_blocks = sum(weight.numel() for weight in blocks.parameters())
        return cls(config.get_text_config(), getattr(torch, dtype).itemsize, model.num_parameters(), in_blocks, widths)

    @property
    def model(self) -> int:
        return self.number * self.weights

    @property
    def head(self) -> int:
        """Count the head's weights."""
        return int(self.shape.vocab_size * self.shape.hidden_size)

    @property
    def attending_blocks(self) -> int:
        return self._recurrent_blocks.count(False)

    def adapter(self, rank: int) -> int:
        """An adapter is trained in float32, beside its gradient and Adam's two moments."""
        return 4 * _FLOAT * rank * self.adapted_widths

    def cache(self, sequences: int, tokens: int) -> int:
        """Give the bytes of the keys and values, and of any recurrent states, that sampling keeps."""
        recurrent = sum(self._recurrent_blocks)
        attention = self.attending_blocks * 2 * self._keys * self.number * tokens
        states = recurrent and recurrent * self._values * self.shape.linear_key_head_dim * _FLOAT
        return int(sequences * (attention + states))

    def activations(self, tokens: int, logits: int, *, checkpointing: bool, kernels: bool, first_block: int = 0) -> int:
        """Give the peak of a forward and a backward pass, whose head holds `logits` bytes in between.

        With `kernels`, recurrent blocks have their own.
        """
        by_block = [self._kept(is_recurrent, kernels) for is_recurrent in self._recurrent_blocks[first_block:]]
        largest = max(by_block, default=0)
        inputs = len(by_block) * self.number * self.shape.hidden_size
        kept = inputs if checkpointing else sum(by_block)
        # The backward pass holds some of one block's gradients, and with checkpointing all that the block kept.
        in_backward = largest / 4 + (largest if checkpointing else 0)
        return int(tokens * kept + max(tokens * in_backward, logits))

    def _kept(self, is_recurrent: bool, kernels: bool) -> float:
        """Give the bytes that one block keeps for each token."""
        width = self.shape.hidden_size
        norms = 2 * (_FLOAT + self.number) * width
        inner = getattr(self.shape, "intermediate_size", None) or 4 * width
        mlp = 4 * self.number * inner
        if not is_recurrent:
            mixer = (_FLOAT + 2 * self.number) * (self._queries + self._keys)
        elif kernels:
            mixer = 16 * self.number * self._values
        else:
            # In the transformers that verl pins, a loop keeps a copy of a chunk's triangle at each turn.
            triangles = _FLOAT * self.shape.linear_num_value_heads * (_CHUNK**2 / 3 + 4 * _CHUNK)
            mixer = (10 * self.number + 15 * _FLOAT) * self._values + triangles
        return float(norms + mlp + mixer)

    @property
    def _recurrent_blocks(self) -> list[bool]:
        kinds = getattr(self.shape, "layer_types", None) or [""] * self.shape.num_hidden_layers
        return [kind == "linear_attention" and hasattr(self.shape, "linear_num_value_heads") for kind in kinds]

    @property
    def _queries(self) -> int:
        heads = getattr(self.shape, "num_attention_heads", 1)
        return int(heads * (getattr(self.shape, "head_dim", None) or self.shape.hidden_size // heads))

    @property
    def _keys(self) -> int:
        heads = getattr(self.shape, "num_attention_heads", 1)
        return int(self._queries * (getattr(self.shape, "num_key_value_heads", None) or heads) // heads)

    @property
    def _values(self) -> int:
        return int(self.shape.linear_num_value_heads * self.shape.linear_value_head_dim)
