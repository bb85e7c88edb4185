"""What an edit of the stream does to passages' log-probs, with gradients for the edit.

Most of a forward pass does not depend on the edit: everything up to the first edited block, the prompt's keys and
values above it, and the unedited log-probs. That is computed once for a passage. Each later score runs only the
answer's tokens through the blocks above.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from caft.models.fast.attention import as_bias, attend
from caft.models.fast.head import Head
from caft.models.fast.network import Network
from caft.models.tokens import Tokens
from caft.patching import patched
from caft.removal.anatomy import stream_of, with_stream
from caft.removal.formula import Edit
from caft.removal.hook import Hook
from caft.removal.positions import first_edited, is_edited
from caft_probes.activations import TOKENS_AT_ONCE
from caft_probes.examples import SCOPE, Passage

CACHE_BYTES = 2**30

KeysAndValues = dict[nn.Module, Tensor]


@dataclass(frozen=True)
class Score:
    change: Tensor
    """In the mean log-prob of the scored tokens."""
    kl: Tensor
    """KL(unedited || edited) over the whole vocabulary, the mean over the scored positions."""
    log_odds: Tensor
    """Of the last token against its rival, with the edit; 0 if it has none."""


class _Unedited(NamedTuple):
    """At the scored positions: the final states, the tokens' log-probs, and their gradients."""

    states: Tensor
    logprobs: Tensor
    slopes: Tensor


@dataclass(frozen=True)
class _Fixed:
    stream: Tensor
    """Leaving the first edited block: from the last prompt token on if `prompt` is known, else from the first."""
    prompt: KeysAndValues
    unedited: _Unedited


class Scorer:
    def __init__(self, network: Network, first_block: int) -> None:
        self._network, self._first = network, first_block
        self._cache: dict[Passage, _Fixed] = {}
        self._bytes = 0
        self._block_output: Any = None

    @cached_property
    def _head(self) -> Head:
        return self._network.head.in_float32()  # bfloat16 logits would add about a nat in 1,000 tokens

    def expect(self, passages: Iterable[Passage]) -> None:
        """Do the fixed work for many passages together, so that they share prompts, as far as memory allows."""
        for lot in self._new_lots(passages):
            if self._bytes < CACHE_BYTES:
                self._fixed(lot)

    def score(self, passages: Sequence[Passage], edits: Mapping[int, Edit]) -> list[Score]:
        fixed = self._fixed(passages)
        states, unedited = self._states(passages, fixed, edits), [part.unedited for part in fixed]
        if self._network.dtype != torch.float32:  # then a pass of another shape rounds as much as an edit moves
            with torch.no_grad():
                unedited = self._unedited(passages, self._states(passages, fixed, {}))
        scores = []
        for plain, edited, (logprobs, rival) in zip(unedited, states, self._logprobs(passages, states), strict=True):
            change = logprobs - plain.logprobs
            # With a linear head, KL is exactly how far the token's log-prob falls below its tangent.
            kl = (plain.slopes * (edited - plain.states)).sum(1) - change
            scores.append(Score(change.mean(), kl.mean(), logprobs[-1] - rival))
        return scores

    def _states(self, passages: Sequence[Passage], fixed: Sequence[_Fixed], edits: Mapping[int, Edit]) -> list[Tensor]:
        if all(part.prompt for part in fixed):
            return self._resume(passages, fixed, edits)
        return [self._resume([passage], [part], edits)[0] for passage, part in zip(passages, fixed, strict=True)]

    @torch.enable_grad()
    def _unedited(self, passages: Sequence[Passage], states: Sequence[Tensor]) -> list[_Unedited]:
        leaves = [part.detach().requires_grad_() for part in states]
        logprobs = [logprobs for logprobs, _ in self._logprobs(passages, leaves)]
        slopes = torch.autograd.grad(torch.cat(logprobs).sum(), leaves)
        return [_Unedited(h, logp.detach(), slope) for h, logp, slope in zip(states, logprobs, slopes, strict=True)]

    def _logprobs(self, passages: Sequence[Passage], states: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each passage, the log-probs of its scored tokens and of its rival."""
        rows: list[int] = []
        tokens: list[int] = []
        for pair, start, rival in passages:
            first, scored = rows[-1] + 1 if rows else 0, pair.answer[start:]
            rows += [*range(first, first + len(scored)), first + len(scored) - 1]
            tokens += [*scored, scored[-1] if rival is None else rival]
        indices = torch.tensor([rows, tokens], device=self._network.device)
        parts = self._head.logprobs(torch.cat(list(states)), *indices).split([len(part) + 1 for part in states])
        return [(part[:-1], part[-1]) for part in parts]

    def _new_lots(self, passages: Iterable[Passage]) -> list[list[Passage]]:
        new = [passage for passage in dict.fromkeys(passages) if passage not in self._cache]
        lots = self._network.micro_batches([passage.pair for passage in new], SCOPE, TOKENS_AT_ONCE)
        return [[new[index] for index in lot] for lot in lots]

    def _fixed(self, passages: Sequence[Passage]) -> list[_Fixed]:
        fresh = {p: part for lot in self._new_lots(passages) for p, part in zip(lot, self._compute(lot), strict=True)}
        if self._bytes < CACHE_BYTES:
            self._cache |= fresh
            tensors = {t for part in fresh.values() for t in (part.stream, *part.unedited, *part.prompt.values())}
            self._bytes += sum(tensor.nbytes for tensor in tensors)
        return [fresh.get(passage) or self._cache[passage] for passage in passages]

    def _compute(self, passages: Sequence[Passage]) -> list[_Fixed]:
        network = self._network
        packed = network.pack([passage.pair for passage in passages], SCOPE, remember=True)
        with torch.no_grad(), network.blocks[self._first].register_forward_hook(self._keep_output):
            final = network.states(packed, Hook(network.model, None)).float()
        stream = stream_of(self._block_output).flatten(0, 1)
        states = [final[at[passage.start :]] for passage, at in zip(passages, packed.predictors, strict=True)]
        above = {layer: torch.cat(seen) for layer, seen in list(packed.keys_and_values.items())[self._first + 1 :]}
        prompts: dict[Tokens, KeysAndValues] = {}
        fixed = []
        for ((prompt, _), *_), path, unedited in zip(
            passages, packed.paths, self._unedited(passages, states), strict=True
        ):
            known = first_edited(len(prompt), SCOPE) if above else 0
            if prompt not in prompts:
                prompts[prompt] = {layer: both[:, :, path[:known]] for layer, both in above.items()}
            fixed.append(_Fixed(stream[path[known:]], prompts[prompt], unedited))
        return fixed

    def _keep_output(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self._block_output = output

    def _resume(self, passages: Sequence[Passage], fixed: Sequence[_Fixed], edits: Mapping[int, Edit]) -> list[Tensor]:
        """Run on from the first edited block, and give each passage's final states at its scored positions."""
        network, lengths = self._network, [len(part.stream) for part in fixed]
        spans = [torch.arange(len(p.pair.inputs))[-length:] for p, length in zip(passages, lengths, strict=True)]
        edited = torch.cat(
            [is_edited(span, len(p.pair.prompt), SCOPE) for p, span in zip(passages, spans, strict=True)]
        )
        where, positions = edited.to(network.device), torch.cat(spans)[None]
        reached = with_stream(self._block_output, torch.cat([part.stream for part in fixed])[None])

        def hook(edit: Edit) -> Callable[..., Any]:
            def apply(_module: nn.Module, _args: Any, output: Any) -> Any:
                return with_stream(output, edit.to(network.device).apply(stream_of(output), where))

            return apply

        with ExitStack() as undo:
            for skipped in network.blocks[: self._first + 1]:
                undo.enter_context(patched(skipped, forward=lambda *_, **__: reached))
            for block, edit in edits.items():
                undo.enter_context(network.blocks[block].register_forward_hook(hook(edit)))
            attention = _AfterPrompts(fixed, network) if fixed[0].prompt else None
            final = network.forward(**network.inputs(torch.zeros_like(positions), positions, attention))[0][0].float()
        return [part[p.start - len(p.pair.answer) :] for p, part in zip(passages, final.split(lengths), strict=True)]


class _AfterPrompts:
    """Attention for answers laid end to end, each of which sees its own prompt and itself."""

    def __init__(self, fixed: Sequence[_Fixed], network: Network) -> None:
        self._prompts, self._lengths = [part.prompt for part in fixed], [len(part.stream) for part in fixed]
        self._biases = []
        for prompt, length in zip(self._prompts, self._lengths, strict=True):
            known = next(iter(prompt.values())).shape[2]
            self._biases.append(
                as_bias(torch.ones(length, known + length, dtype=torch.bool).tril(known), network.dtype, network.device)
            )

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        queries, own = query.split(self._lengths, 2), torch.cat([key, value]).split(self._lengths, 2)
        parts = []
        for query, new, prompt, bias in zip(queries, own, self._prompts, self._biases, strict=True):
            key, value = torch.cat([prompt[layer], new], 2).chunk(2)
            parts.append(attend(query, key, value, bias, scale))
        return torch.cat(parts, 2)


def removing(bases: Mapping[int, Tensor]) -> dict[int, Edit]:
    return {block: Edit(basis) for block, basis in bases.items()}


def adding(steps: Mapping[int, Tensor]) -> dict[int, Edit]:
    return {block: Edit(step=step) for block, step in steps.items()}
