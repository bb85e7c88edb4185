"""Two ways to carry a batch of half-written answers forward by a token. Both give the next token's logits."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from caft.models.fast.attention import as_bias
from caft.models.fast.network import Network
from caft.models.tokens import Pair, Tokens
from caft.removal.anatomy import cache_among
from caft.removal.hook import Hook
from caft.removal.positions import is_edited

PREFILL_TOKENS = 2048


class Decoder(Protocol):
    def has_room(self, prompts: Sequence[Tokens]) -> bool:
        """Whether these can start now, together."""

    def start(self, prompts: Sequence[Tokens], answers: Sequence[int]) -> Tensor:
        """Add a row for each prompt, standing for that many answers, and give the new rows' states."""

    def step(self, parents: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
        """Row i becomes row `parents[i]` followed by `tokens[i]`. Rows that are nobody's parent leave."""

    def clear(self) -> None:
        """Every row leaves."""


class PlainDecoder:
    """The model's own cache, whatever it keeps there. It takes one prompt at a time, so nothing is ever padded."""

    def __init__(self, network: Network, hook: Hook) -> None:
        self._network, self._hook = network, hook
        self._cache: Any = None
        takes = inspect.signature(network.decoder.forward).parameters
        self._keyword = next(name for name in ("cache", "past_key_values", "cache_params") if name in takes)
        self._length = 0

    def has_room(self, prompts: Sequence[Tokens]) -> bool:
        return self._cache is None and len(prompts) == 1

    def start(self, prompts: Sequence[Tokens], answers: Sequence[int]) -> Tensor:
        edited = is_edited(torch.arange(len(prompts[0])), len(prompts[0]), self._hook.scope)
        return self._forward(torch.tensor(prompts), edited[None] * answers[0])

    def step(self, parents: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
        if not parents.equal(torch.arange(self._rows)):
            self._cache.reorder_cache(parents.to(self._network.device))
        return self._forward(tokens[:, None], answers[:, None])

    def clear(self) -> None:
        self._cache, self._length = None, 0

    def _forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        self._rows, width = tokens.shape
        inputs = self._network.inputs(tokens, torch.arange(self._length, self._length + width).expand_as(tokens))
        with self._hook.at(mask):
            output = self._network.forward(**inputs | {self._keyword: self._cache, "use_cache": True})
        self._cache, self._length = cache_among(output.values()), self._length + width
        return output[0][:, -1]


@dataclass
class _Layer:
    """One layer's keys and values, each [2, prompts or rows, heads, tokens, size]."""

    prompts: Tensor
    answers: Tensor


class SharingDecoder:
    """A prompt's keys and values stand once, however many rows attend to them. The rows' own are preallocated."""

    def __init__(self, network: Network, hook: Hook, rows: int, max_tokens: int) -> None:
        self._network, self._hook, self._capacity, self._max_tokens = network, hook, rows, max_tokens
        self._layers: dict[nn.Module, _Layer] = {}
        self._prompt_lengths = torch.zeros(0, dtype=torch.long)
        self.clear()

    def has_room(self, prompts: Sequence[Tokens]) -> bool:
        return len(prompts) == 1 or sum(map(len, prompts)) <= PREFILL_TOKENS

    def clear(self) -> None:
        self._prompt_of, self._written = torch.zeros(2, 0, dtype=torch.long)

    def start(self, prompts: Sequence[Tokens], answers: Sequence[int]) -> Tensor:
        pairs = [Pair(prompt, (0,)) for prompt, count in zip(prompts, answers, strict=True) for _ in range(count)]
        tree = self._network.pack(pairs, self._hook.scope, remember=True)
        states = self._network.states(tree, self._hook)
        paths = [tree.paths[last - 1] for last in torch.tensor(answers).cumsum(0)]

        kept, prompt_of = self._prompt_of.unique(return_inverse=True)
        self._prompt_lengths = torch.cat([self._prompt_lengths[kept], torch.tensor([len(path) for path in paths])])
        self._prompt_of = torch.cat([prompt_of, len(kept) + torch.arange(len(paths))])
        self._written = pad(self._written, (0, len(paths)))
        width = int(self._prompt_lengths.max())
        self._prompt_bias = self._bias(width, self._prompt_lengths)
        nodes = _to_width(pad_sequence(paths, batch_first=True), width, -1).to(self._network.device)
        for module, seen in tree.seen.items():
            new = rearrange(torch.cat(seen)[:, :, nodes], "kv h p t d -> kv p h t d")
            if layer := self._layers.get(module):
                layer.prompts = torch.cat([_to_width(layer.prompts[:, kept], width, -2), new], 1)
            else:
                room = (2, self._capacity, new.shape[2], min(self._max_tokens, 64), new.shape[4])
                self._layers[module] = _Layer(new.contiguous(), new.new_zeros(room))
        return states[torch.stack([path[-1] for path in paths])]

    def step(self, parents: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
        self._prompt_of, written = self._prompt_of[parents], self._written[parents]
        self._written = written + 1
        width, device = int(self._written.max()), self._network.device
        (moved,) = torch.where(parents != torch.arange(len(parents)))
        for layer in self._layers.values():
            if width > layer.answers.shape[3]:  # doubling keeps short answers from paying for the longest allowed
                layer.answers = _to_width(layer.answers, min(2 * width, self._max_tokens), -2)
            if len(moved):
                layer.answers[:, moved, :, :width] = layer.answers[:, parents[moved], :, :width]

        # The rows of one prompt sit side by side when they attend to it: `_seats` numbers their places.
        rank = torch.nn.functional.one_hot(self._prompt_of).cumsum(0).gather(1, self._prompt_of[:, None])[:, 0] - 1
        self._row_length = int(rank.max()) + 1
        self._seats = (self._prompt_of * self._row_length + rank).to(device)
        self._new = torch.arange(len(parents), device=device), written.to(device)
        self._answer_bias = self._bias(width, self._written)
        positions = self._prompt_lengths[self._prompt_of] + written
        with self._hook.at(answers[:, None]):
            return self._network.forward(**self._network.inputs(tokens[:, None], positions[:, None], self._attend))[0][
                :, 0
            ]

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache, (rows, columns) = self._layers[layer], self._new
        own = cache.answers[:, : len(rows), :, : self._answer_bias.shape[-1]]
        own[0][rows, :, columns], own[1][rows, :, columns] = key[:, :, 0], value[:, :, 0]
        query = query.reshape(len(rows), key.shape[1], -1, query.shape[-1]) * scale  # [rows, key heads, sharers, size]

        on_prompt = self._by_row(self._by_prompt(query) @ cache.prompts[0].mT + self._prompt_bias)
        on_answer = query @ own[0].mT + self._answer_bias
        shares = torch.cat([on_prompt, on_answer], -1).softmax(-1, dtype=torch.float32).to(query.dtype)
        on_prompt, on_answer = shares.split([on_prompt.shape[-1], on_answer.shape[-1]], -1)
        mixed = self._by_row(self._by_prompt(on_prompt) @ cache.prompts[1]) + on_answer @ own[1]
        return mixed.reshape(len(rows), -1, 1, mixed.shape[-1])

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """[rows, heads, sharers, n] to [prompts, heads, seats × sharers, n]."""
        seats = rows.new_zeros(len(self._prompt_lengths) * self._row_length, *rows.shape[1:])
        return (
            seats.index_copy_(0, self._seats, rows).unflatten(0, (-1, self._row_length)).transpose(1, 2).flatten(2, 3)
        )

    def _by_row(self, prompts: Tensor) -> Tensor:
        return prompts.unflatten(2, (self._row_length, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._seats)

    def _bias(self, width: int, lengths: Tensor) -> Tensor:
        return as_bias(torch.arange(width) < lengths[:, None, None, None], self._network.like)


def _to_width(tensor: Tensor, width: int, axis: int) -> Tensor:
    """Cut `tensor`, or pad it with zeros, along a negative `axis`."""
    return pad(tensor, (0, 0) * (-axis - 1) + (0, width - tensor.shape[axis]))
