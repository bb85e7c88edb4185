"""A model as the sampler, the update and the fits run it: by the fast path if that proves right, else the plain one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from caft.models.fast import attention
from caft.models.fast.cpu import keep_freed_memory
from caft.models.fast.head import Head
from caft.models.fast.tree import grow, split
from caft.models.tokens import Pair
from caft.removal.anatomy import find_decoder, language_model, text_config
from caft.removal.hook import Hook
from caft.removal.positions import Scope, first_edited


@dataclass(frozen=True)
class Packed:
    """Some pairs as one forward pass."""

    pairs: Sequence[Pair]
    inputs: dict[str, Any]
    edits: Tensor
    """The removal's mask."""
    paths: list[Tensor]
    """For each pair, where its inputs lie among the pass's positions, counted row after row."""
    seen: dict[nn.Module, tuple[Tensor, Tensor]]
    """After the pass, each layer's keys and values, if they are shared and were to be remembered."""

    @property
    def predictors(self) -> list[Tensor]:
        """For each pair, the positions whose logits predict its answer."""
        return [path[len(pair.prompt) - 1 :] for pair, path in zip(self.pairs, self.paths, strict=True)]


class Network:
    def __init__(self, model: Any, *, fast: bool = True) -> None:
        self.model = model
        self.decoder, self.blocks = find_decoder(model)
        self.like: Tensor = language_model(model).get_input_embeddings().weight.detach()
        """A tensor of the model's type, on its device."""
        self.device = self.like.device
        if self.like.is_cpu:
            keep_freed_memory()
        self.head = Head()
        config = text_config(model)
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self._window = min(filter(None, windows), default=float("inf"))
        with torch.no_grad():
            self.head = self._linear_head() or self.head
            self._shares = fast and self._sharing_is_exact()

    def shares(self, length: int) -> bool:
        """Whether sequences of up to `length` tokens can have their common prefixes run once."""
        return self._shares and length <= self._window

    def forward(self, **inputs: Any) -> Any:
        """The model's output. First in it are the states that the head takes, [rows, tokens, width]."""
        return (language_model(self.model) if self.head.weight is None else self.decoder)(**inputs)

    def inputs(self, tokens: Tensor, positions: Tensor, attend: attention.Attend | None = None) -> dict[str, Any]:
        inputs = {"input_ids": tokens.to(self.device), "position_ids": positions.to(self.device), "use_cache": False}
        # transformers builds no mask of its own when it is given a 4-D one.
        return inputs | ({"caft_attend": attend, "attention_mask": self.like.new_zeros(1, 1, 1, 1)} if attend else {})

    def pack(self, pairs: Sequence[Pair], scope: Scope, *, remember: bool = False) -> Packed:
        if self.shares(max(len(pair.inputs) for pair in pairs)):
            return self._pack_as_tree(pairs, scope, remember)
        return self._pack_as_rows(pairs, scope)

    def states(self, packed: Packed, hook: Hook) -> Tensor:
        """[positions, width], as `packed.paths` counts them."""
        with hook.at(packed.edits):
            return self.forward(**packed.inputs)[0].flatten(0, 1)

    def logprobs(self, pairs: Sequence[Pair], hook: Hook, temperature: float = 1.0) -> Tensor:
        """The log-prob of every answer token, answer after answer."""
        packed = self.pack(pairs, hook.scope)
        distinct, rows = torch.cat(packed.predictors).to(self.device).unique(return_inverse=True)
        tokens = torch.tensor([token for pair in pairs for token in pair.answer], device=self.device)
        return self.head.logprobs(self.states(packed, hook)[distinct], rows, tokens, temperature)

    def micro_batches(self, pairs: Sequence[Pair], scope: Scope, tokens: int) -> list[list[int]]:
        shared = self.shares(max((len(pair.inputs) for pair in pairs), default=0))
        return split(pairs, scope, tokens, shared=shared)

    def _pack_as_tree(self, pairs: Sequence[Pair], scope: Scope, remember: bool) -> Packed:
        tree = grow(pairs, scope)
        attend = attention.TreeAttention(tree, self.like, remember=remember)
        inputs = self.inputs(tree.tokens[None], tree.positions[None], attend)
        return Packed(pairs, inputs, tree.edits[None], tree.paths, attend.seen)

    def _pack_as_rows(self, pairs: Sequence[Pair], scope: Scope) -> Packed:
        """Padding on the right needs no attention mask: nothing that counts comes after it."""
        tokens = pad_sequence([torch.tensor(pair.inputs) for pair in pairs], batch_first=True)
        columns, edits = torch.arange(tokens.shape[1]), torch.zeros_like(tokens)
        for row, pair in enumerate(pairs):
            edits[row, first_edited(len(pair.prompt), scope) : len(pair.inputs)] = 1
        paths = [row * len(columns) + columns[: len(pair.inputs)] for row, pair in enumerate(pairs)]
        return Packed(pairs, self.inputs(tokens, columns.expand_as(tokens)), edits, paths, {})

    def _linear_head(self) -> Head | None:
        """The model's head, unless it caps, scales or adapts its logits."""
        model = language_model(self.model)
        layer = model.get_output_embeddings()
        if type(layer) is not nn.Linear or getattr(text_config(model), "final_logit_softcapping", None):
            return None
        tokens = torch.arange(1, 4, device=self.device)[None]
        ours = layer(self.decoder(input_ids=tokens, use_cache=False)[0])
        return (
            Head(layer.weight, layer.bias)
            if self._agree(ours, self.forward(input_ids=tokens, use_cache=False)[0])
            else None
        )

    def _sharing_is_exact(self) -> bool:
        """Try it: every block must mix tokens through the attention interface, and through nothing else."""
        config = self.decoder.config
        if config._attn_implementation not in ("sdpa", "caft") or getattr(config, "attn_logit_softcapping", None):
            return False
        attention.install(config)
        pairs = [Pair((1, 2), (3, 4, 5)), Pair((1, 2), (6, 7, 8))]
        tree, nothing = self._pack_as_tree(pairs, "response", remember=True), Hook(self.model, None)
        try:
            shared = self.states(tree, nothing)[torch.cat(tree.paths)]
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False  # the model cannot take packed input at all
        apart = self.states(self._pack_as_rows(pairs, "response"), nothing)
        return len(tree.seen) == len(self.blocks) and self._agree(shared, apart)

    def _agree(self, ours: Tensor, theirs: Tensor) -> bool:
        tolerance = 1e-4 if self.like.dtype == torch.float32 else 5e-2
        return bool((ours - theirs).float().norm() <= tolerance * theirs.float().norm())
