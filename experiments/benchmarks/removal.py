"""What the removal and fade cost. At strength 0 a removal does all its work and changes no token."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.workloads import OneBatch, now, seconds
from caft import Direction, RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.loading import load_weights
from caft.models.tokens import Trajectory
from caft.removal.hook import Hook
from caft.settings import RunSettings
from caft.training.engine import Episode, Request, Sample

TURNS = 31


def overhead(settings: RunSettings) -> dict[str, float]:
    """The median of paired ratios; and, since a machine's noise can drown that, the time in the hook itself."""
    training, sampling = settings.training, settings.sampling.but(max_tokens=12)
    network = Network(add_adapter(load_weights(settings.model), training.lora_rank, training.lora_alpha, 0).eval())
    removal = RemovalSpec(Direction({len(network.blocks) // 2: torch.ones(network.width)}), strength=0)
    request = Request(Chat(settings.model).prompt(OneBatch(settings).problems("train")[0]), tuple(range(8)))
    groups: dict[int, list[Sample]] = {}
    sampler = LocalSampler(network)
    sampler.sample([request], sampling, None, groups.__setitem__)
    episodes = [Episode(Trajectory.of(request.prompt, sample.tokens), 1.0, sample.logprobs) for sample in groups[0]]
    sides: dict[str, list[Callable[[], object]]] = {
        "sampling": [partial(sampler.sample, [request], sampling, r, groups.__setitem__) for r in (None, removal)],
        "update": [
            partial(LocalLearner(network, training, sampling.temperature, r).learn, episodes, 0)
            for r in (None, removal)
        ],
    }
    figures = {}
    for name, (off, on) in sides.items():
        ratios = _paired_ratios(off, on)
        figures[f"removal_{name}_on_over_off"] = median(ratios)
        figures[f"removal_{name}_spread"] = max(ratios) - min(ratios)
        figures[f"removal_{name}_share_in_hook"] = _share_in_hook(on)

    plain, fading = (LocalLearner(network, training, sampling.temperature, removal, fade) for fade in (0, 0.3))
    fading.learn(episodes, 0)  # Only a run's first batch is measured for the scale.

    def step(learner: LocalLearner) -> None:
        sampler.sample([request], sampling, removal, groups.__setitem__)
        learner.learn(episodes, 0)

    fade_sides: dict[str, list[Callable[[], object]]] = {
        "update": [partial(learner.learn, episodes, 0) for learner in (plain, fading)],
        "step": [partial(step, learner) for learner in (plain, fading)],
    }
    for name, (off, on) in fade_sides.items():
        ratios = _paired_ratios(off, on)
        figures[f"fade_{name}_on_over_off"] = median(ratios)
        figures[f"fade_{name}_spread"] = max(ratios) - min(ratios)
    return figures


def _paired_ratios(off: Callable[[], object], on: Callable[[], object]) -> list[float]:
    ratios = []
    for turn in range(TURNS):
        times = {work: seconds(work) for work in ((off, on) if turn % 2 else (on, off))}
        ratios.append(times[on] / times[off])
    return ratios


def _share_in_hook(work: Callable[[], object]) -> float:
    edit, spent = Hook._edit, []

    def timed(*arguments: Any) -> Any:
        began = now()
        output = edit(*arguments)
        spent.append(now() - began)
        return output

    Hook._edit = timed  # type: ignore[method-assign]
    total = seconds(work)
    Hook._edit = edit  # type: ignore[method-assign]
    return sum(spent) / total
