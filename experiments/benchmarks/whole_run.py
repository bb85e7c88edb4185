"""Where the seconds of one whole run go: a baseline of the `remedies` study, with its evaluations."""

import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

import psutil

from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.errors import CaftWarning
from caft.models.fast import head, lora
from caft.training.collector import Collector
from caft.training.grpo import Trainer
from caft_experiments import load_study, run_one
from caft_experiments.runner.runs import Runner
from caft_experiments.runner.scoring import RunScorer

SEED = 900
"""No reported arm has this seed."""
PHASES = [
    (Runner, "prime", "priming, once for a study"),
    (Collector, "collect", "waiting for the grader"),
    (LocalSampler, "sample", "sampling"),
    (LocalLearner, "_prepare", "reference"),
    (LocalLearner, "learn", "update"),
    (Trainer, "_save", "checkpoints"),
    (RunScorer, "evaluate", "evaluation"),
]
_TAKE_ALL_WITHIN = ("priming, once for a study", "evaluation")


class Clock:
    """Each second goes to the innermost phase, and what no phase takes is start-up."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.in_products: dict[str, float] = defaultdict(float)
        self._phases = ["start-up"]
        self._since = psutil.Process().create_time()

    def time_phase(self, owner: Any, method: str, phase: str) -> None:
        work = getattr(owner, method)

        @wraps(work)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.settle()
            self._phases.append(self._phases[-1] if self._phases[-1] in _TAKE_ALL_WITHIN else phase)
            try:
                return work(*args, **kwargs)
            finally:
                self.settle()
                self._phases.pop()

        setattr(owner, method, timed)

    def timed_product(self, product: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = product(*args, **kwargs)
            self.in_products[self._phases[-1]] += time.perf_counter() - began
            return result

        return timed

    def settle(self) -> None:
        now = time.time()
        self.seconds[self._phases[-1]] += now - self._since
        self._since = now


def profile() -> dict[str, Any]:
    """This changes caft's classes for good, so it needs a process of its own."""
    clock = Clock()
    for owner, method, phase in PHASES:
        clock.time_phase(owner, method, phase)
    for module in (head, lora):
        vars(module)["product"] = clock.timed_product(module.product)

    study = load_study("remedies")
    study = study.but(seeds=[SEED], arms={"baseline": {}}, training=study.training.but(checkpoints=()), tuning=None)
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore", category=CaftWarning):
        run_one(study, "baseline", SEED, out)
    clock.settle()
    return {"run_seconds": dict(clock.seconds), "run_seconds_in_products_with_weights": dict(clock.in_products)}
