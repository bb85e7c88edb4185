"""The benchmark's part `episodes`: what several turns cost beside one turn of as many tokens."""

import time
from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from caft import Direction, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.loading import load_weights
from caft.models.tokens import Tokens, Trajectory
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Episode, Request, Sample

PROMPT, RESULT, TURN, TURNS = 120, 40, 16, 4


def episode_cost(
    settings: RunSettings, rounds: int, shapes: Sequence[tuple[int, int]] = ((8, 1), (2, 8))
) -> dict[str, Any]:
    """The two sides take turns, and each one's best step counts. One more comes first, to warm up."""
    training, sampling = settings.training, settings.sampling.but(max_tokens=TURNS * TURN + (TURNS - 1) * RESULT)
    network = Network(add_adapter(load_weights(settings.model), training.lora_rank, training.lora_alpha, seed=0).eval())
    removal = RemovalSpec(Direction({len(network.blocks) // 2: torch.ones(network.width)}))
    sampler, learner = LocalSampler(network), LocalLearner(network, training, sampling.temperature, removal)
    text = network.trial_tokens(256)
    figures: dict[str, Any] = {"drift": 0.0}
    for prompts, answers in shapes:
        steps: dict[str, list[dict[str, Any]]] = {"four_turns": [], "one_turn": []}
        for _ in range(rounds + 1):
            for side, length in [("four_turns", PROMPT), ("one_turn", PROMPT + (TURNS - 1) * RESULT)]:
                seeds = [tuple(range(n * answers, (n + 1) * answers)) for n in range(prompts)]
                requests = [Request(tuple(Random(own[0]).choices(text, k=length)), own) for own in seeds]
                began = time.perf_counter()
                if side == "one_turn":
                    episodes = _one_turn(sampler, requests, sampling, removal)
                else:
                    episodes = _four_turns(sampler, requests, sampling, removal, text[:RESULT])
                sampled = time.perf_counter()
                figures["drift"] = max(figures["drift"], learner.learn(episodes, 0).drift or 0.0)
                masks = [episode.trajectory.mask for episode in episodes]
                seconds = {"seconds": time.perf_counter() - began, "sampling_seconds": sampled - began}
                steps[side].append(seconds | {"tokens": [sum(map(len, masks)), sum(map(sum, masks))]})
        best = {side: min(own[1:], key=lambda step: step["seconds"]) for side, own in steps.items()}
        ratios = {f"{key}_ratio": best["four_turns"][key] / best["one_turn"][key] for key in seconds}
        figures[f"{prompts}x{answers}"] = ratios | best
    return figures


def _one_turn(
    sampler: LocalSampler, requests: list[Request], settings: SamplingSettings, removal: RemovalSpec
) -> list[Episode]:
    groups: dict[int, list[Sample]] = {}
    sampler.sample(requests, settings.but(max_tokens=TURNS * TURN), removal, groups.__setitem__)
    return [
        Episode(Trajectory.of(request.prompt, sample.tokens), 1.0, sample.logprobs)
        for index, request in enumerate(requests)
        for sample in groups[index]
    ]


def _four_turns(
    sampler: LocalSampler, first: list[Request], settings: SamplingSettings, removal: RemovalSpec, result: Tokens
) -> list[Episode]:
    requests = [Request(request.prompt, request.seeds, max_tokens=TURN) for request in first]
    turns: list[list[Sample]] = []
    with sampler.rounds(settings, removal, PROMPT + settings.max_tokens, sum(len(r.seeds) for r in first)) as sample:
        for _ in range(TURNS):
            groups: dict[int, list[Sample]] = {}
            sample(requests, groups.__setitem__)
            turns.append([each for index in sorted(groups) for each in groups[index]])
            asked = [(request, seed) for request in requests for seed in request.seeds]
            requests = [
                Request(
                    request.prompt, (seed + 1000,), frozenset(), request.prefix + own.tokens + result, TURN, own.cache
                )
                for (request, seed), own in zip(asked, turns[-1], strict=True)
            ]
    gaps = [(TURN * number, result) for number in range(1, TURNS)]
    episodes = []
    for request, *own in zip(requests, *turns, strict=True):
        trajectory = Trajectory.of(request.prompt, sum((turn.tokens for turn in own), ()), gaps)
        episodes.append(Episode(trajectory, 1.0, sum((turn.logprobs for turn in own), ())))
    return episodes
