"""The local engine against TRL, against the machine's limit, and against itself. docs/speed.md has the method.

    python experiments/bench.py [--parts long short ...] [--device cuda --model qwen3-4b-shape]

Each measurement runs alone in a fresh process. The figures are merged into bench.json.
"""

import argparse
import json
import multiprocessing
import os
import platform
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import fitting, operations, removal, scaling, steps, studies, whole_run, workloads
from caft.files import write_json
from caft.settings import RunSettings

Figures = dict[str, Any]
PARTS = ("long", "short", "operations", "run", "removal", "fit", "scaling", "rank", "jobs", "demo", "quickstart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns that each side of a comparison takes; the best counts"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", help="a model's name, or qwen3-4b-shape for random weights of that shape")
    parser.add_argument("--out", type=Path, default=Path("bench.json"))
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    figures: Figures = json.loads(options.out.read_text()) if options.out.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        short = workloads.short(options.model, options.device, Path(scratch))
        parts: dict[str, Callable[[], Figures]] = {
            "long": lambda: against_trl("long", workloads.long(short), options.rounds),
            "short": lambda: against_trl("short", short, options.rounds),
            "operations": lambda: operations_on_cpu(Path(scratch)),
            "run": lambda: alone(whole_run.profile)[0],
            "removal": lambda: alone(removal.overhead, short)[0],
            "fit": lambda: alone(fitting.speedup, short)[0],
            "scaling": lambda: growth(options.device),
            "rank": lambda: rank(options.device),
            "jobs": lambda: studies.jobs(options.rounds),
            "demo": lambda: studies.whole("demo", options.out.parent / "out"),
            "quickstart": lambda: studies.whole("quickstart", options.out.parent / "out"),
        }
        for part in options.parts:
            found = parts[part]()
            print(json.dumps(found, indent=2), flush=True)
            figures |= found | {"machine": machine(options.device), "model": options.model or short.model.name}
            write_json(options.out, figures)


def against_trl(name: str, settings: RunSettings, rounds: int) -> Figures:
    """TRL samples in two ways, and the faster one is the peer."""
    sides: dict[str, tuple[Any, ...]] = {
        "ours": (steps.ours, settings),
        "trl": (steps.trl, settings, False),
        "trl_continuous_batching": (steps.trl, settings, True),
    }
    best: dict[str, Figures] = {}
    for _ in range(rounds):
        for side, job in sides.items():
            found, memory = alone(*job)
            if side not in best or found["seconds"] < best[side]["seconds"]:
                best[side] = found | {"peak_gb": memory}
    ours, *peers = best.values()
    for peer in peers:
        if any(ours[key] != peer[key] for key in ("prompt_tokens", "answer_tokens", "trained_weights")):
            raise SystemExit(f"the two sides did different work: {ours} against {peer}")
    faster = min(peers, key=lambda peer: peer["seconds"])
    figures = {
        "speedup_over_trl": faster["seconds"] / ours["seconds"],
        "times_the_floor": ours["seconds"] / ours["floor_seconds"],
        "memory_share_of_trl": ours["peak_gb"] / faster["peak_gb"],
    }
    return {f"{name}_{key}": value for key, value in (figures | best).items()}


def operations_on_cpu(scratch: Path) -> Figures:
    """This always profiles the small model on a CPU, since the kinds of operation are named for one."""
    short = workloads.short(None, "cpu", scratch)
    return {
        "long_operations": alone(operations.by_kind, workloads.long(short))[0],
        "short_operations": alone(operations.by_kind, short)[0],
    }


def growth(device: str) -> Figures:
    figures = {}
    for name, job in scaling.JOBS.items():
        found, memory = alone(job, device)
        figures[name] = found | {"peak_gb": memory}
    return {"scaling": figures}


def rank(device: str) -> Figures:
    """What a removal of rank 100 costs beyond one of rank 1."""
    (low, low_memory), (high, high_memory) = (alone(scaling.wide_update, device, rank) for rank in (1, 100))
    return {
        "rank_1": low | {"peak_gb": low_memory},
        "rank_100": high | {"peak_gb": high_memory},
        "rank_100_extra_mb": 1000 * (high_memory - low_memory),
    }


def alone(job: Callable[..., Figures], *arguments: Any) -> tuple[Figures, float]:
    """What `job` gives in a fresh process, and its peak memory in GB: the GPU's if it used one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, job, *arguments).result()


def _measured(job: Callable[..., Figures], *arguments: Any) -> tuple[Figures, float]:
    found = job(*arguments)
    on_gpu = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else 0
    return found, on_gpu or studies.gigabytes(resource.getrusage(resource.RUSAGE_SELF))


def machine(device: str) -> Figures:
    return {
        "device": platform.machine() if device == "cpu" else torch.cuda.get_device_name(device),
        "threads": torch.get_num_threads(),
        **{package: version(package) for package in ("torch", "transformers", "peft", "trl")},
    }


if __name__ == "__main__":
    main()
