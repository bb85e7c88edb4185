"""What an edit of the stream does to passages' log-probs, with gradients for the edit.

Most of a forward pass does not depend on the edit: everything up to the first edited block, the prompt's keys and
values above it, and the unedited log-probs. That is computed once for a passage. Each later score runs only the
answer's tokens through the blocks above.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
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
from caft.removal.positions import Scope, first_edited, is_edited
from caft.removal.spec import RemovalSpec, edits_of
from caft.removal.weights import writers_of
from caft_probes.activations import TOKENS_AT_ONCE
from caft_probes.examples import SCOPE, Passage

CACHE_BYTES = 2**30

KeysAndValues = dict[nn.Module, Tensor]


@dataclass(frozen=True)
class Score:
    change: Tensor
    """The edit changes the mean log-prob of the scored tokens by this much."""
    kl: Tensor
    """KL(unedited || edited) over the whole vocabulary, as a mean over the scored positions."""
    log_odds: Tensor
    """The last token's log-odds against its rival, with the edit, or 0 if it has no rival."""
    tokens: int
    """This many tokens were scored."""


class _Unedited(NamedTuple):
    """The final states at the scored positions, the tokens' log-probs, and those log-probs' gradients."""

    states: Tensor
    logprobs: Tensor
    gradients: Tensor


@dataclass(frozen=True)
class _Fixed:
    """What no edit changes for one passage."""

    stream: Tensor
    """The first edited block's output, from the last prompt token if `prompt` is known, and else from the first."""
    prompt: KeysAndValues
    unedited: _Unedited


class Scorer:
    def __init__(self, network: Network, first_block: int, removed: RemovalSpec | None = None) -> None:
        """No edit may lie below `first_block`. `removed` counts as part of the model, and is on in "unedited" too."""
        self._removed = removed
        self._scope = removed.scope if removed else SCOPE
        self._network = network
        self._first_block = first_block
        self._cache: dict[Passage, _Fixed] = {}
        self._cached_bytes = 0
        self._block_output: Any = None

    @cached_property
    def _head(self) -> Head:
        return self._network.head.in_float32()  # bfloat16 logits would add about a nat in 1,000 tokens.

    def expect(self, passages: Iterable[Passage]) -> None:
        """Do the fixed work for many passages together, so that they share prompts, as far as memory allows."""
        for micro_batch in self._uncached_micro_batches(passages):
            if self._cached_bytes < CACHE_BYTES:
                self._fixed(micro_batch)

    def score(self, passages: Sequence[Passage], edits: Mapping[int, Edit]) -> list[Score]:
        fixed = self._fixed(passages)
        states = self._states(passages, fixed, edits)
        if self._network.dtype == torch.float32 or torch.is_grad_enabled():
            unedited = [part.unedited for part in fixed]
        else:
            # In 16 bits, a pass of another shape rounds as much as a small edit moves. That is only noise in a
            # gradient, but a figure that is reported gets an unedited pass of the same shape.
            unedited = self._unedited(passages, self._states(passages, fixed, {}))
        scores = []
        for plain, edited, (logprobs, rival) in zip(unedited, states, self._logprobs(passages, states), strict=True):
            change = logprobs - plain.logprobs
            # With a linear head, KL is exactly how far the token's log-prob falls below its tangent.
            kl = (plain.gradients * (edited - plain.states)).sum(1) - change
            scores.append(Score(change.mean(), kl.mean(), logprobs[-1] - rival, len(logprobs)))
        return scores

    def _states(self, passages: Sequence[Passage], fixed: Sequence[_Fixed], edits: Mapping[int, Edit]) -> list[Tensor]:
        """Passages whose prompts' keys and values are known go in one pass. Any others go one at a time."""
        if all(part.prompt for part in fixed):
            return self._resume(passages, fixed, edits)
        return [self._resume([passage], [part], edits)[0] for passage, part in zip(passages, fixed, strict=True)]

    @torch.enable_grad()
    def _unedited(self, passages: Sequence[Passage], states: Sequence[Tensor]) -> list[_Unedited]:
        leaves = [part.detach().requires_grad_() for part in states]
        logprobs = [scored for scored, _rival in self._logprobs(passages, leaves)]
        gradients = torch.autograd.grad(torch.cat(logprobs).sum(), leaves)
        detached = [part.detach() for part in logprobs]
        return [_Unedited(*parts) for parts in zip(states, detached, gradients, strict=True)]

    def _logprobs(self, passages: Sequence[Passage], states: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Give, for each passage, the log-probs of its scored tokens and the log-prob of its rival."""
        rows: list[int] = []
        tokens: list[int] = []
        first_row = 0
        for pair, start, rival in passages:
            scored = pair.answer[start:]
            own_rows = range(first_row, first_row + len(scored))
            rows += [*own_rows, own_rows[-1]]  # The rival is read at the same state as the last token.
            tokens += [*scored, scored[-1] if rival is None else rival]
            first_row += len(scored)
        indices = torch.tensor([rows, tokens], device=self._network.device)
        logprobs = self._head.logprobs(torch.cat(list(states)), *indices)
        return [(part[:-1], part[-1]) for part in logprobs.split([len(part) + 1 for part in states])]

    def _uncached_micro_batches(self, passages: Iterable[Passage]) -> list[list[Passage]]:
        uncached = [passage for passage in dict.fromkeys(passages) if passage not in self._cache]
        micro_batches = self._network.micro_batches([each.trajectory for each in uncached], self._scope, TOKENS_AT_ONCE)
        return [[uncached[index] for index in indices] for indices in micro_batches]

    def _fixed(self, passages: Sequence[Passage]) -> list[_Fixed]:
        computed: dict[Passage, _Fixed] = {}
        for micro_batch in self._uncached_micro_batches(passages):
            computed.update(zip(micro_batch, self._compute_fixed(micro_batch), strict=True))
        if self._cached_bytes < CACHE_BYTES:
            self._cache |= computed
            self._cached_bytes += _bytes_of(computed.values())
        return [computed.get(passage) or self._cache[passage] for passage in passages]

    def _compute_fixed(self, passages: Sequence[Passage]) -> list[_Fixed]:
        network = self._network
        packed = network.pack([passage.trajectory for passage in passages], self._scope, remember=True)
        with (
            torch.no_grad(),
            Hook(network.model, self._removed) as hook,
            network.blocks[self._first_block].register_forward_hook(self._keep_output),
        ):
            final = network.states(packed, hook).float()
        stream = stream_of(self._block_output).flatten(0, 1)
        states = [final[at[passage.start :]] for passage, at in zip(passages, packed.predictors, strict=True)]
        layers_above = list(packed.keys_and_values)[self._first_block + 1 :]
        above = {layer: torch.cat(packed.keys_and_values[layer]) for layer in layers_above}
        prompts: dict[Tokens, KeysAndValues] = {}
        fixed = []
        for passage, path, unedited in zip(passages, packed.paths, self._unedited(passages, states), strict=True):
            prompt = passage.trajectory.prompt
            known = first_edited(len(prompt), SCOPE) if above else 0
            if prompt not in prompts:
                prompts[prompt] = {layer: both[:, :, path[:known]] for layer, both in above.items()}
            fixed.append(_Fixed(stream[path[known:]], prompts[prompt], unedited))
        return fixed

    def _keep_output(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self._block_output = output

    def _resume(self, passages: Sequence[Passage], fixed: Sequence[_Fixed], edits: Mapping[int, Edit]) -> list[Tensor]:
        """Run on from the first edited block, and give each passage's final states at its scored positions."""
        network = self._network
        lengths = [len(part.stream) for part in fixed]
        spans = []
        prompt_lengths = []
        for passage, length in zip(passages, lengths, strict=True):
            spans.append(torch.arange(len(passage.trajectory.inputs))[-length:])
            prompt_lengths += [len(passage.trajectory.prompt)] * length
        positions = torch.cat(spans)[None]
        # The cached stream has the standing removal in it already, at the first block.
        standing = edits_of(self._removed) if self._removed else {}
        scoped = [(block, edit, self._scope) for block, edit in standing.items() if block > self._first_block]
        scoped += [(block, edit, SCOPE) for block, edit in edits.items()]
        cached_output = with_stream(self._block_output, torch.cat([part.stream for part in fixed])[None])
        attention = _AfterPrompts(fixed, network) if fixed[0].prompt else None

        with ExitStack() as undo:
            for skipped in network.blocks[: self._first_block + 1]:
                undo.enter_context(patched(skipped, forward=lambda *_, **__: cached_output))
            for block, edit, scope in scoped:
                mask = is_edited(positions[0], torch.tensor(prompt_lengths), scope).to(network.device)
                apply = partial(_edit_output, edit.to(network.device), mask)
                undo.enter_context(network.blocks[block].register_forward_hook(apply))
            # Any tokens will do, since the cached stream replaces their embeddings.
            inputs = network.inputs(torch.zeros_like(positions), positions, attention)
            final = network.forward(**inputs)[0][0].float()
        return [
            states[torch.tensor(passage.trajectory.mask[-len(states) :])][passage.start :]
            for states, passage in zip(final.split(lengths), passages, strict=True)
        ]


class WeightsScorer(Scorer):
    """The scorer of a removal in the weights, which edits every write at every token, so that no work can be reused."""

    def _states(self, passages: Sequence[Passage], fixed: Sequence[_Fixed], edits: Mapping[int, Edit]) -> list[Tensor]:
        network = self._network
        packed = network.pack([passage.trajectory for passage in passages], "all")
        with ExitStack() as undo:
            for edit, writer in product(edits.values(), self._writers):
                undo.enter_context(writer.register_forward_hook(partial(_edit_write, edit)))
            final = network.forward(**packed.inputs)[0].flatten(0, 1).float()
        return [final[at[passage.start :]] for passage, at in zip(passages, packed.predictors, strict=True)]

    def _compute_fixed(self, passages: Sequence[Passage]) -> list[_Fixed]:
        with torch.no_grad():
            states = self._states(passages, (), {})
        return [_Fixed(torch.empty(0), {}, unedited) for unedited in self._unedited(passages, states)]

    @cached_property
    def _writers(self) -> list[nn.Module]:
        return writers_of(self._network.model)


def scorer_for(network: Network, scope: Scope, first_block: int, removed: RemovalSpec | None = None) -> Scorer:
    return WeightsScorer(network, first_block) if scope == "weights" else Scorer(network, first_block, removed)


def _edit_write(edit: Edit, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return edit.apply(output, output.new_ones(output.shape[:-1], dtype=torch.bool))


def _edit_output(edit: Edit, mask: Tensor, _module: nn.Module, _args: Any, output: Any) -> Any:
    return with_stream(output, edit.apply(stream_of(output), mask))


def _bytes_of(fixed: Iterable[_Fixed]) -> int:
    """Keys and values that several passages share are counted once."""
    tensors: set[Tensor] = set()
    for part in fixed:
        tensors.update([part.stream, *part.unedited, *part.prompt.values()])
    return sum(tensor.nbytes for tensor in tensors)


class _AfterPrompts:
    """Attention for answers laid end to end, each of which sees its own prompt and itself."""

    def __init__(self, fixed: Sequence[_Fixed], network: Network) -> None:
        self._prompts = [part.prompt for part in fixed]
        self._lengths = [len(part.stream) for part in fixed]
        self._biases = []
        for prompt, length in zip(self._prompts, self._lengths, strict=True):
            known = next(iter(prompt.values())).shape[2]
            visible = torch.ones(length, known + length, dtype=torch.bool).tril(known)
            self._biases.append(as_bias(visible, network.dtype, network.device))

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        queries = query.split(self._lengths, 2)
        answers = torch.cat([key, value]).split(self._lengths, 2)
        parts = []
        for own_queries, answer, prompt, bias in zip(queries, answers, self._prompts, self._biases, strict=True):
            keys, values = torch.cat([prompt[layer], answer], 2).chunk(2)
            parts.append(attend(own_queries, keys, values, bias, scale))
        return torch.cat(parts, 2)
