"""What passes between caft and vLLM's workers, as the plain values that vLLM can send."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from caft.engines.vllm.leaks import check_writers
from caft.errors import CaftError, ReceiptError
from caft.removal.formula import Edit
from caft.removal.positions import Scope, first_edited
from caft.removal.receipts import LeakReceipt, Receipt, check_receipt
from caft.removal.spec import RemovalSpec, edits_of
from caft.settings import SamplingSettings
from caft.training.engine import Request, Sample

REMOVAL_KEY = "caft_removal"
"""This key of a request's `extra_args` says which removal it takes, counted from 1. Without it, it takes none."""
PREFIX_KEY = "caft_prefix"
"""This key says how many of the last tokens of vLLM's prompt are answer already, and so are edited."""


def removal_of(sampling_params: Any, prompt_tokens: int, scopes: Sequence[Scope]) -> tuple[int, int]:
    """Give the number of a request's removal, and the first position that it edits. `scopes` are the removals'."""
    extra = sampling_params.extra_args or {}
    number = int(extra.get(REMOVAL_KEY, 0))
    return number, first_edited(prompt_tokens - extra.get(PREFIX_KEY, 0), scopes[number - 1]) if number else 0


def serialise_removals(removals: Sequence[RemovalSpec]) -> list[list[Any]]:
    """The argument of the workers' `fill_removals`: each removal's edits, with their blocks.

    The scope `weights` has one with no block, which is only measured. The scope `adapter` has none.
    """

    def plain(edit: Edit) -> list[Any]:
        return [part.tolist() if isinstance(part, torch.Tensor) else part for part in edit]

    def edits(removal: RemovalSpec) -> Mapping[Any, Edit]:
        if removal.in_weights:
            return {None: Edit(removal.basis)} if removal.scope == "weights" else {}
        return edits_of(removal)

    return [[[block, plain(edit)] for block, edit in edits(removal).items()] for removal in removals]


def deserialise_edit(parts: list[Any]) -> Edit:
    basis, strength, step = (torch.tensor(p, dtype=torch.float32) if isinstance(p, list) else p for p in parts)
    return Edit(basis, strength, step)


def number_of(removal: RemovalSpec | None, removals: Sequence[RemovalSpec]) -> int:
    """The number by which a request asks for one of the `removals` that the workers hold. 0 asks for none."""
    if removal is None:
        return 0
    descriptions = [each.describe() for each in removals]
    if removal.describe() not in descriptions:
        raise CaftError("this sampler was not opened with that removal")
    return 1 + descriptions.index(removal.describe())


def sampling_arguments(settings: SamplingSettings, request: Request, number: int, seed: int) -> dict[str, Any]:
    """Give vLLM's `SamplingParams` for one answer. The workers apply the temperature: see `set_temperature`."""
    return {
        "temperature": 1.0 if settings.temperature else 0.0,
        "top_p": settings.top_p,
        "max_tokens": request.max_tokens or settings.max_tokens,
        "seed": seed,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,
        "detokenize": False,
        "extra_args": {REMOVAL_KEY: number, PREFIX_KEY: len(request.prefix)},
    }


def check_tallies(
    removal: RemovalSpec | None,
    answered: Sequence[tuple[Request, Sequence[Sample]]],
    tallies: Sequence[dict[str, Any]],
) -> Receipt:
    """Check one engine's answers against what each of its workers gave for `take_tally`."""
    lengths = [request.lengths(len(sample.tokens)) for request, group in answered for sample in group]
    stopped = sum(not sample.truncated for _, group in answered for sample in group)
    return check_lengths(removal, lengths, stopped, tallies)


def check_lengths(
    removal: RemovalSpec | None, lengths: Sequence[tuple[int, int]], stopped: int, tallies: Sequence[dict[str, Any]]
) -> Receipt:
    """As `check_tallies`, for answers of these (prompt, answer) `lengths`, of which at most `stopped` ended early."""
    expected = sum(prompt + answer - 1 for prompt, answer in lengths)
    receipts = []
    for tally in tallies:
        # With async scheduling, the token that ends an answer may be run before the scheduler has seen it.
        overrun = tally["positions"] - expected
        if not 0 <= overrun <= stopped:
            raise ReceiptError(f"the rollout pass should have run {expected} tokens, but ran {tally['positions']}")
        edited = {block: count - overrun for block, count in tally["edited"] if count}
        receipts.append(check_receipt("rollout", None if removal and removal.in_weights else removal, lengths, edited))
    if removal and removal.scope == "weights" and lengths:
        return LeakReceipt(expected, expected, max(check_writers("rollout", tally["leaks"]) for tally in tallies))
    return receipts[0]
