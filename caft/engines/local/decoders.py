"""Two ways to carry a batch of half-written answers forward by a token. Both give the states that the head takes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from caft.models.fast.attention import as_bias, origin_of
from caft.models.fast.network import Network
from caft.models.tokens import Tokens, Trajectory
from caft.removal.anatomy import cache_among
from caft.removal.hook import Hook
from caft.removal.positions import is_edited
from caft.training.engine import Request

PREFILL_TOKENS = 2048
FIRST_CACHE_TOKENS = 64
WIDTH_IN_STEPS_OF = 8
"""A CPU compiles a product anew for each shape, so the keys that a step attends to are padded to one of few widths."""


KeysAndValues = dict[nn.Module, Tensor]
"""Some consecutive tokens' keys and values in each layer, as [2, heads, tokens, size]."""


class Past(NamedTuple):
    """The keys and values of the first `length` tokens of an episode. Episodes share the parts that they have alike."""

    length: int = 0
    parts: tuple[KeysAndValues, ...] = ()


class Decoder(Protocol):
    def has_room(self, requests: Sequence[Request]) -> bool:
        """Say whether these requests can start now, together."""

    def start(self, requests: Sequence[Request], answers: Sequence[int]) -> Tensor:
        """Add a row for each request, standing for that many answers, and give the new rows' states."""

    def step(self, parents: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
        """Row i becomes row `parents[i]` followed by `tokens[i]`. Rows that are nobody's parent leave."""

    def clear(self) -> None:
        """Every row leaves."""

    def past_of(self, row: int) -> Past | None:
        """What a later request needs to go on from this row, if the decoder keeps that."""


class PlainDecoder:
    """This uses the model's own cache, whatever that holds. It takes one prompt at a time, so nothing is padded."""

    def __init__(self, network: Network, hook: Hook) -> None:
        self._network = network
        self._hook = hook
        parameters = inspect.signature(network.decoder.forward).parameters
        own_names = [name for name in ("cache", "cache_params") if name in parameters]
        self._cache_keyword = own_names[0] if own_names else "past_key_values"
        self._cache: Any = None
        self._rows = 0
        self._length = 0

    def has_room(self, requests: Sequence[Request]) -> bool:
        return self._cache is None and len(requests) == 1

    def start(self, requests: Sequence[Request], answers: Sequence[int]) -> Tensor:
        (request,) = requests
        edited = is_edited(torch.arange(len(request.tokens)), len(request.prompt), self._hook.scope)
        return self._forward(torch.tensor([request.tokens]), edited[None] * answers[0])

    def step(self, parents: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
        if not parents.equal(torch.arange(self._rows)):
            self._cache.reorder_cache(parents.to(self._network.device))
        return self._forward(tokens[:, None], answers[:, None])

    def clear(self) -> None:
        self._cache = None
        self._rows = 0
        self._length = 0

    def past_of(self, row: int) -> None:
        """A model's own cache cannot be taken apart by rows, so a later turn runs the earlier ones again."""

    def _forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        self._rows, width = tokens.shape
        inputs = self._network.inputs(tokens, torch.arange(self._length, self._length + width).expand_as(tokens))
        with self._hook.at(mask):
            output = self._network.forward(**inputs | {self._cache_keyword: self._cache, "use_cache": True})
        self._cache = cache_among(output.values())
        self._length += width
        return output[0][:, -1]


@dataclass
class _LayerCache:
    """One layer's keys and values. Each tensor is [2, prompts or rows, heads, tokens, size]."""

    prompts: Tensor
    answers: Tensor
    origin: Tensor
    """This has been taken from every key."""


_Keep = Callable[[nn.Module, Tensor], None]


class SharingDecoder:
    """A prompt's keys and values are stored once, however many rows attend to them. The rows' own are preallocated."""

    def __init__(self, network: Network, hook: Hook, rows: int, max_tokens: int, remember: bool = False) -> None:
        """With `remember`, each row has a `Past`, which only this decoder can go on from."""
        self._remember = remember
        self._pasts: list[Past] = []
        """There is one for each prompt, with `remember`."""
        self._network = network
        self._hook = hook
        self._max_rows = rows
        self._max_tokens = max_tokens
        self._caches: dict[nn.Module, _LayerCache] = {}
        self._prompt_lengths = torch.zeros(0, dtype=torch.long)
        self._prompt_bias = self._padding_bias(0, self._prompt_lengths)
        self._prompt_of_row = torch.zeros(0, dtype=torch.long)
        self._answer_lengths = torch.zeros(0, dtype=torch.long)

    def has_room(self, requests: Sequence[Request]) -> bool:
        return len(requests) == 1 or sum(len(_new_tokens(request)) for request in requests) <= PREFILL_TOKENS

    def clear(self) -> None:
        self._prompt_of_row = self._prompt_of_row[:0]
        self._answer_lengths = self._answer_lengths[:0]

    def start(self, requests: Sequence[Request], answers: Sequence[int]) -> Tensor:
        # Prompts that no row uses any longer are dropped, and the new ones follow those that are kept.
        kept, prompt_of_row = self._prompt_of_row.unique(return_inverse=True)
        lengths = torch.tensor([len(request.tokens) for request in requests])
        self._prompt_lengths = torch.cat([self._prompt_lengths[kept], lengths])
        self._prompt_of_row = torch.cat([prompt_of_row, len(kept) + torch.arange(len(requests))])
        self._answer_lengths = pad(self._answer_lengths, (0, len(requests)))
        width = _padded_width(self._prompt_lengths)
        self._prompt_bias = self._padding_bias(width, self._prompt_lengths)
        latest: list[KeysAndValues] = [{} for _ in requests]
        pasts: list[Past] = [request.cache or Past() for request in requests]

        def keep(layer: nn.Module, new: Tensor) -> None:
            """`new` is [2, requests, heads, width, size]."""
            cache = self._caches[layer]
            if len(kept):
                cache.prompts = torch.cat([_to_width(cache.prompts[:, kept], width, -2), new], 1).contiguous()
            else:
                cache.prompts = new
            for index, part in enumerate(latest if self._remember else ()):
                part[layer] = new[:, index, :, pasts[index].length : len(requests[index].tokens)].clone()

        run = self._run_after_pasts if any(past.length for past in pasts) else self._run_whole
        states = run(requests, answers, width, keep)
        if self._remember:
            self._pasts = [self._pasts[index] for index in kept.tolist()]
            for request, past, part in zip(requests, pasts, latest, strict=True):
                self._pasts.append(Past(len(request.tokens), (*past.parts, part)))
        return states

    def _run_whole(self, requests: Sequence[Request], answers: Sequence[int], width: int, keep: _Keep) -> Tensor:
        # A prompt is packed once for each of its answers, so that the hook counts its tokens for each.
        begun = [Trajectory.of(request.prompt, (*request.prefix, 0)) for request in requests]
        trajectories = [trajectory for trajectory, count in zip(begun, answers, strict=True) for _ in range(count)]
        packed = self._network.pack(trajectories, self._hook.scope, remember=True)
        states = self._network.states(packed, self._hook)
        paths = [packed.paths[end - 1] for end in torch.tensor(answers).cumsum(0)]
        nodes = _to_width(pad_sequence(paths, batch_first=True), width, -1).to(self._network.device)
        for layer, (key, value) in packed.keys_and_values.items():
            if layer not in self._caches:
                _, heads, _, size = key.shape
                empty = key.new_zeros(2, self._max_rows, heads, min(self._max_tokens, FIRST_CACHE_TOKENS), size)
                self._caches[layer] = _LayerCache(empty[:, :0], empty, origin_of(key))
            both = torch.cat([key - self._caches[layer].origin, value])
            keep(layer, rearrange(both[:, :, nodes], "kv h p t d -> kv p h t d").contiguous())
        return states[torch.stack([path[-1] for path in paths])]

    def _run_after_pasts(self, requests: Sequence[Request], answers: Sequence[int], width: int, keep: _Keep) -> Tensor:
        """Run only the tokens that are not in a request's `Past`, all laid end to end in one row."""
        pasts = [request.cache or Past() for request in requests]
        spans = [torch.arange(past.length, len(request.tokens)) for past, request in zip(pasts, requests, strict=True)]
        edited = [
            is_edited(span, len(request.prompt), self._hook.scope) * count
            for span, request, count in zip(spans, requests, answers, strict=True)
        ]
        tokens = torch.tensor([token for request in requests for token in _new_tokens(request)])
        attend = _AfterPasts(self._caches, pasts, spans, width, keep, self._network)
        with self._hook.at(torch.cat(edited)[None]):
            states = self._network.forward(**self._network.inputs(tokens[None], torch.cat(spans)[None], attend))[0]
        return states[0, torch.tensor([len(span) for span in spans]).cumsum(0) - 1]

    def past_of(self, row: int) -> Past | None:
        if not self._remember:
            return None
        past, length = self._pasts[int(self._prompt_of_row[row])], int(self._answer_lengths[row])
        answer = {layer: cache.answers[:, row, :, :length].clone() for layer, cache in self._caches.items()}
        return Past(past.length + length, (*past.parts, answer))

    def step(self, parents: Tensor, tokens: Tensor, answers: Tensor) -> Tensor:
        columns = self._answer_lengths[parents]
        self._answer_lengths = columns + 1
        self._prompt_of_row = self._prompt_of_row[parents]
        width = min(_padded_width(self._answer_lengths), self._max_tokens)
        self._inherit_caches(parents, width)

        answer_bias = self._padding_bias(width, self._answer_lengths)
        attend = _StepAttention(self._caches, self._prompt_of_row, columns, self._prompt_bias, answer_bias)
        positions = self._prompt_lengths[self._prompt_of_row] + columns
        inputs = self._network.inputs(tokens[:, None], positions[:, None], attend)
        with self._hook.at(answers[:, None]):
            return self._network.forward(**inputs)[0][:, 0]

    def _inherit_caches(self, parents: Tensor, width: int) -> None:
        """Give each row its parent's keys and values, with room for `width` tokens."""
        (moved,) = torch.where(parents != torch.arange(len(parents)))
        moved, origins = torch.stack([moved, parents[moved]]).to(self._network.device)  # Or each layer would wait.
        for cache in self._caches.values():
            if width > cache.answers.shape[3]:  # Doubling keeps short answers from paying for the longest allowed.
                cache.answers = _to_width(cache.answers, min(2 * width, self._max_tokens), -2).contiguous()
            if len(moved):
                cache.answers[:, moved, :, :width] = cache.answers[:, origins, :, :width]

    def _padding_bias(self, width: int, lengths: Tensor) -> Tensor:
        visible = torch.arange(width) < lengths[:, None, None, None]
        return as_bias(visible, self._network.dtype, self._network.device)


class _AfterPasts:
    """The attention of new tokens that are laid end to end, each span of which sees its own `Past` and itself."""

    def __init__(
        self,
        caches: dict[nn.Module, _LayerCache],
        pasts: Sequence[Past],
        spans: Sequence[Tensor],
        width: int,
        keep: _Keep,
        network: Network,
    ) -> None:
        """`spans` has the positions of each request's new tokens."""
        self._caches, self._pasts, self._width, self._keep = caches, pasts, width, keep
        self._lengths = [len(span) for span in spans]
        positions = pad_sequence(list(spans), batch_first=True, padding_value=-1)
        self._is_real = (positions >= 0).to(network.device)
        visible = torch.arange(width) <= positions.clamp(min=0)[:, None, :, None]
        self._bias = as_bias(visible, network.dtype, network.device)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        _, heads, _, size = key.shape
        both = key.new_zeros(2, len(self._pasts), heads, self._width, size)
        news = torch.cat([key - self._caches[layer].origin, value]).split(self._lengths, 2)
        for index, (past, new) in enumerate(zip(self._pasts, news, strict=True)):
            whole = torch.cat([*(part[layer] for part in past.parts), new], 2)
            both[:, index, :, : whole.shape[2]] = whole
        self._keep(layer, both)
        queries = query.new_zeros(*self._is_real.shape, query.shape[1], size)
        queries[self._is_real] = query[0].transpose(0, 1)
        queries, keys, values = queries.transpose(1, 2), both[0], both[1]
        mixed = scaled_dot_product_attention(queries, keys, values, self._bias, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2)[self._is_real].transpose(0, 1)[None]


class _Layout(NamedTuple):
    """What every layer of a step shares, if it has the same number of key heads."""

    to_slots: Tensor
    to_rows: Tensor
    """These indices turn [rows × heads] into [prompts × heads × slots], and back."""
    places: Tensor
    """The new keys and values go here, among the cache's [rows × heads × tokens]."""
    bias: Tensor


class _StepAttention:
    """The attention of one step, in which each row's new token sees its prompt and the row's answer so far.

    The rows of one prompt attend to it in one product. For that, every prompt has the same number of slots, and each
    row takes one of its prompt's. A `group` below is the query heads that share a key head.
    """

    def __init__(
        self,
        caches: dict[nn.Module, _LayerCache],
        prompt_of_row: Tensor,
        columns: Tensor,
        prompt_bias: Tensor,
        answer_bias: Tensor,
    ) -> None:
        """`columns` says where in each row's cache the new token's key and value go."""
        self._caches = caches
        self._prompt_of_row, self._columns = prompt_of_row, columns
        self._width = answer_bias.shape[-1]
        self._bias = torch.cat([prompt_bias[prompt_of_row], answer_bias], -1)
        self._layouts: dict[int, _Layout] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        cache = self._caches[layer]
        rows, heads, _, size = key.shape
        to_slots, to_rows, places, bias = self._layouts.get(heads) or self._lay_out(cache)
        new = torch.cat([key - cache.origin, value])
        cache.answers.view(2, -1, size).index_copy_(1, places, new.reshape(2, -1, size))
        prompt_keys, prompt_values = cache.prompts.flatten(1, 2).unbind()
        answer_keys, answer_values = cache.answers.flatten(1, 2)[:, : rows * heads, : self._width].unbind()
        query = query.reshape(rows * heads, -1, size)  # [rows × key heads, group, size]
        group = query.shape[1]

        def with_prompts(by_row: Tensor, matrices: Tensor) -> Tensor:
            by_slot = by_row.index_select(0, to_slots).view(matrices.shape[0], -1, matrices.shape[1])
            return by_slot.bmm(matrices).view(-1, group, matrices.shape[2]).index_select(0, to_rows)

        # In bfloat16, a CPU would copy the transposed keys.
        answer_scores = answer_keys.bmm(query.mT).mT if key.itemsize == 2 else query.bmm(answer_keys.mT)
        scores = torch.cat([with_prompts(query, prompt_keys.mT), answer_scores], -1)
        weights = torch.add(bias, scores, alpha=scale, out=scores).softmax(-1)
        prompt_weights, answer_weights = weights.split_with_sizes([prompt_keys.shape[1], self._width], -1)
        mixed = with_prompts(prompt_weights, prompt_values).add_(answer_weights.bmm(answer_values))
        return mixed.view(rows, -1, 1, size)

    def _lay_out(self, cache: _LayerCache) -> _Layout:
        _, prompts, heads, _, _ = cache.prompts.shape
        prompt = self._prompt_of_row[:, None]
        slot = one_hot(self._prompt_of_row).cumsum(0).gather(1, prompt) - 1
        slots = int(slot.max()) + 1
        to_rows = ((prompt * heads + torch.arange(heads)) * slots + slot).flatten()
        to_slots = to_rows.new_zeros(prompts * heads * slots)  # What an empty slot gives is never read.
        to_slots[to_rows] = in_order = torch.arange(len(to_rows))
        places = in_order * cache.answers.shape[3] + self._columns.repeat_interleave(heads)
        bias = self._bias[:, 0].repeat_interleave(heads, 0)
        self._layouts[heads] = _Layout(*(part.to(bias.device) for part in (to_slots, to_rows, places, bias)))
        return self._layouts[heads]


def decodes_right(decoder: Decoder, network: Network) -> bool:
    """Try a prompt that forks, and whose rows then change places, against whole passes. The decoder has no removal."""
    text = network.trial_tokens(9)
    prompt, left, right = text[:3], text[3:6], text[6:]
    packed = network.pack([Trajectory.of(prompt, left), Trajectory.of(prompt, right)], "response")
    expected = network.states(packed, Hook(network.model, None))[torch.stack([path[-1] for path in packed.paths])]
    ones = torch.ones(2, dtype=torch.long)
    try:
        decoder.start([Request(prompt, ())], [2])
        decoder.step(torch.tensor([0, 0]), torch.tensor([right[0], left[0]]), ones)
        return network.agree(decoder.step(torch.tensor([1, 0]), torch.tensor([left[1], right[1]]), ones), expected)
    except Exception:  # A model's own code fails in every way on a cache that it was not made for.
        return False


def _new_tokens(request: Request) -> Tokens:
    return request.tokens[(request.cache or Past()).length :]


def _padded_width(lengths: Tensor) -> int:
    longest = int(lengths.max())
    return longest + -longest % WIDTH_IN_STEPS_OF


def _to_width(tensor: Tensor, width: int, axis: int) -> Tensor:
    """Cut `tensor`, or pad it with zeros, along a negative `axis`."""
    return pad(tensor, (0, 0) * (-axis - 1) + (0, width - tensor.shape[axis]))
