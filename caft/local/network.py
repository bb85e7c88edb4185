"""A model as the sampler, the update and the fits run it: by the fast path if that proves right, else the plain one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from caft.anatomy import find_decoder, language_model, text_config
from caft.hook import Removal
from caft.local import attention
from caft.local.head import Head
from caft.local.tree import Pair, Tree, grow, split
from caft.removal import first_edited


class Network:
    def __init__(self, model: Any, *, fast: bool = True) -> None:
        self.model = model
        self.decoder, self.blocks = find_decoder(model)
        self.like: Tensor = language_model(model).get_input_embeddings().weight.detach()
        """A tensor of the model's type, on its device."""
        self.device = self.like.device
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

    def forward(self, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """The states that the head takes, [rows, tokens, width], and the model's whole output."""
        module = language_model(self.model) if self.head.weight is None else self.decoder
        output = module(input_ids=tokens.to(self.device), **{"use_cache": False} | inputs)
        return output[0], output

    def forward_with(self, attend: attention.Attend, tokens: Tensor, positions: Tensor) -> Tensor:
        no_mask = self.like.new_zeros(1, 1, 1, 1)  # transformers builds no mask of its own when given a 4-D one
        return self.forward(tokens, position_ids=positions.to(self.device), attention_mask=no_mask, caft_attend=attend)[0]

    def forward_tree(self, tree: Tree, removal: Removal, attend: attention.Attend | None = None) -> Tensor:
        with removal.at(tree.edits[None]):
            attend = attend or attention.TreeAttention(tree, self.like)
            return self.forward_with(attend, tree.tokens[None], tree.positions[None])[0]

    def predictors(self, pairs: Sequence[Pair], removal: Removal) -> tuple[Tensor, Tensor]:
        """The distinct states that predict the answers' tokens, and for each token in turn, the row of its state."""
        if self.shares(max(len(pair.inputs) for pair in pairs)):
            tree = grow(pairs, removal.scope)
            states, paths = self.forward_tree(tree, removal), tree.paths
        else:
            states, paths = self._forward_padded(pairs, removal)
        wanted = torch.cat([path[len(pair.prompt) - 1 :] for pair, path in zip(pairs, paths, strict=True)])
        distinct, rows = wanted.to(self.device).unique(return_inverse=True)
        return states[distinct], rows

    def logprobs(self, pairs: Sequence[Pair], removal: Removal, temperature: float = 1.0) -> Tensor:
        """The log-prob of every answer token, answer after answer."""
        tokens = torch.tensor([token for pair in pairs for token in pair.answer], device=self.device)
        return self.head.logprobs(*self.predictors(pairs, removal), tokens, temperature)

    def micro_batches(self, pairs: Sequence[Pair], removal: Removal, tokens: int) -> list[list[int]]:
        shared = self.shares(max((len(pair.inputs) for pair in pairs), default=0))
        return split(pairs, removal.scope, tokens, shared=shared)

    def _forward_padded(self, pairs: Sequence[Pair], removal: Removal) -> tuple[Tensor, list[Tensor]]:
        """Padding on the right needs no attention mask: nothing that counts comes after it."""
        tokens = pad_sequence([torch.tensor(pair.inputs) for pair in pairs], batch_first=True)
        mask = torch.zeros_like(tokens, dtype=torch.bool)
        for row, pair in enumerate(pairs):
            mask[row, first_edited(len(pair.prompt), removal.scope) : len(pair.inputs)] = True
        with removal.at(mask):
            states = self.forward(tokens)[0].flatten(0, 1)
        return states, [row * tokens.shape[1] + torch.arange(len(pair.inputs)) for row, pair in enumerate(pairs)]

    def _linear_head(self) -> Head | None:
        """The model's head, unless it caps, scales or adapts its logits."""
        model = language_model(self.model)
        layer = model.get_output_embeddings()
        if type(layer) is not nn.Linear or getattr(text_config(model), "final_logit_softcapping", None):
            return None
        tokens = torch.arange(1, 4, device=self.device)[None]
        ours = layer(self.decoder(input_ids=tokens, use_cache=False)[0])
        return Head(layer.weight, layer.bias) if self._agree(ours, self.forward(tokens)[0]) else None

    def _sharing_is_exact(self) -> bool:
        """Try it: every block must mix tokens through the attention interface, and through nothing else."""
        config = self.decoder.config
        if config._attn_implementation not in ("sdpa", "caft") or getattr(config, "attn_logit_softcapping", None):
            return False
        attention.install(config)
        pairs = [Pair((1, 2), (3, 4, 5)), Pair((1, 2), (6, 7, 8))]
        tree, nothing = grow(pairs, "response"), Removal(self.model, None)
        attend = attention.TreeAttention(tree, self.like, remember=True)
        try:
            packed = self.forward_tree(tree, nothing, attend)[torch.cat(tree.paths)]
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False  # the model cannot take packed input at all
        return len(attend.seen) == len(self.blocks) and self._agree(packed, self._forward_padded(pairs, nothing)[0])

    def _agree(self, ours: Tensor, theirs: Tensor) -> bool:
        tolerance = 1e-4 if self.like.dtype == torch.float32 else 5e-2
        return bool((ours - theirs).float().norm() <= tolerance * theirs.float().norm())
