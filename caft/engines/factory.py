"""From a run's settings to the engine or the sampler that they choose."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.engines.vllm.adapters import read_for_vllm
from caft.engines.vllm.arguments import set_default_variables
from caft.engines.vllm.sampler import check_vllm, open_vllm
from caft.errors import CaftError
from caft.models.adapters import check_blocks
from caft.models.fast.network import Network
from caft.models.loading import Loaded, load_config, load_to_train, load_weights
from caft.models.user_model import borrowed
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.settings.extras import require
from caft.training.engine import Engine, Sampler


def open_engine(
    settings: RunSettings, seed: int, removal: RemovalSpec | None, folder: Path, start: Path | None = None
) -> AbstractContextManager[Engine]:
    """An engine with a fresh adapter, for one run. It may leave a note of its own settings in the run's `folder`.

    The fresh adapter goes on top of the one in `start`, and the KL term's reference is then the primed model.
    """
    _check_lora_blocks(settings, [removal] if removal else [])
    if settings.engine == "local":
        return nullcontext(open_local_engine(settings, seed, removal, start))
    refuse_4bit(settings, "verl")
    _prepare_verl()
    from caft.engines.verl.learner import open_verl_engine

    return open_verl_engine(settings, seed, removal, folder, start)


def open_sampler(
    settings: RunSettings, adapter: Path | Loaded | None, removals: Sequence[RemovalSpec]
) -> AbstractContextManager[Sampler]:
    """A sampler for the model with `adapter`, or for a loaded one. It can sample with any of `removals`, or none."""
    if isinstance(adapter, Loaded):
        return _open_borrowed_sampler(adapter)
    if not settings.uses_vllm:
        return nullcontext(LocalSampler(Network(load_weights(settings.model, adapter))))
    refuse_4bit(settings, "vLLM")
    require("vllm")
    if _samples_on_ray(settings):
        require("verl")
        from caft.engines.verl.cluster import open_on_cluster

        return open_on_cluster(settings, adapter, removals)
    return open_vllm(settings, adapter, removals)


def swap_adapter(sampler: Any, settings: RunSettings, adapter: Path) -> None:
    """Have a sampler on vLLM go on with another adapter of the same rank, which saves starting it anew."""
    sampler.use(read_for_vllm(adapter, settings.model))


def _prepare_verl() -> None:
    """verl and vLLM read environment variables as they are imported, so this must come first."""
    require("verl")
    set_default_variables()
    warnings.filterwarnings("ignore", r"\w+ engine is not available", module="verl")


def _samples_on_ray(settings: RunSettings) -> bool:
    """Ray finds the GPUs on a cluster. On one machine, it is for running an engine on each of a run's GPUs."""
    if settings.engine != "verl":
        return False
    engines = min(settings.verl.gpus, torch.cuda.device_count()) // settings.vllm.get("tensor_parallel_size", 1)
    is_ray_taken = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return settings.verl.address != "local" or (engines > 1 and find_spec("verl") is not None and not is_ray_taken)


def check_engines(settings: RunSettings, removals: Sequence[RemovalSpec]) -> None:
    """Refuse what the chosen engine and sampler would refuse as they start, without starting them."""
    check_4bit_training(settings)
    _check_lora_blocks(settings, removals)
    if settings.engine == "verl":
        _prepare_verl()
        from caft.engines.verl.config import verl_config

        verl_config(settings, settings.model.name, 0, removals)
    if settings.uses_vllm:
        require("vllm")
        check_vllm(settings, removals)


def _check_lora_blocks(settings: RunSettings, removals: Sequence[RemovalSpec]) -> None:
    if not (blocks := settings.training.lora_blocks):
        return
    check_blocks(blocks, load_config(settings.model).get_text_config().num_hidden_layers)
    for removal in removals if settings.remedies.fade else ():
        if (last := removal.direction.blocks[-1]) < blocks[0]:
            raise CaftError(f"fade would do nothing: training.lora_blocks has none at or below the direction's, {last}")


def check_4bit_training(settings: RunSettings) -> None:
    """Refuse a run in 4 bits that has a part which cannot take them."""
    if settings.engine == "verl":
        refuse_4bit(settings, "verl")
    if settings.uses_vllm:
        refuse_4bit(settings, "vLLM")
    if settings.model.load_in_4bit:
        require("bitsandbytes")


def refuse_4bit(settings: RunSettings, engine: str) -> None:
    if settings.model.load_in_4bit:
        raise CaftError(
            f"model.load_in_4bit does not go with {engine}: only the local engine holds weights in 4 bits. "
            "Use that, or set model.load_in_4bit=false for the weights as they were published"
        )


def open_local_engine(settings: RunSettings, seed: int, removal: RemovalSpec | None, start: Path | None) -> Engine:
    """The sampler and the learner share one model, so no weights need to pass between them."""
    training, remedies = settings.training, settings.remedies
    halves = 2 if remedies.route_flagged else 1  # Each half is as large as another arm's whole adapter.
    rank, alpha = halves * training.lora_rank, halves * training.lora_alpha
    network = Network(
        load_to_train(settings.model, start, rank, alpha, derive_seed(seed, "lora"), training.lora_blocks)
    )
    temperature = settings.sampling.temperature
    learner = LocalLearner(network, training, temperature, removal, remedies)
    return Engine(LocalSampler(network), learner)


@contextmanager
def _open_borrowed_sampler(loaded: Loaded) -> Iterator[LocalSampler]:
    with borrowed(loaded.model) as network:
        yield LocalSampler(network)
