"""One side of bench.py: a run that reports each step as a line of JSON, and takes the next when it reads a line.

It runs on earlier releases too, so it uses only names that they have.
"""

import json
import platform
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch

import caft
from caft.models.chat import Chat
from caft.runs.folder import RunFolder
from caft.settings import RunSettings

MARK = "step: "


def main() -> None:
    no_stops = property(lambda _chat: frozenset(), lambda _chat, _ids: None)
    with tempfile.TemporaryDirectory() as scratch, patch.object(Chat, "stop_ids", no_stops, create=True):
        run = RunFolder(Path(scratch, "run"))

        def report(metrics: list[dict[str, Any]]) -> bool:
            answers = [(rollout.prompt, rollout.answer) for rollout in run.rollouts(len(metrics))]
            found = {key: metrics[-1][key] for key in ("seconds", "drift")} | peak_memory()
            adapter = safetensors.torch.load_file(run.checkpoint(0) / "adapter_model.safetensors")
            found["trained_weights"] = sum(weight.numel() for weight in adapter.values())
            print(MARK + json.dumps(found | {"answers": answers, "package": caft.__file__}), flush=True)
            return not sys.stdin.readline()

        caft.train(RunSettings(**json.loads(sys.argv[1])), run.path, watch=report)


def peak_memory() -> dict[str, Any]:
    """Give this process's device and its peak memory: the GPU's, if it used one."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return {"device": torch.cuda.get_device_name(), "peak_gb": peak / 1e9}
    unit = 1 if sys.platform == "darwin" else 1024
    return {"device": platform.machine(), "peak_gb": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9}


if __name__ == "__main__":
    main()
