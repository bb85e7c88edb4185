"""Opening verl as an engine. This process picks the problems, grades and writes files; Ray's workers hold the GPUs.

verl and vLLM read environment variables as they are imported, so they are imported only after `_prepare_imports`.
"""

import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError
from omegaconf import OmegaConf

from caft.engines.vllm.arguments import set_default_variables
from caft.errors import CaftError
from caft.files import atomic, write_text
from caft.models.loading import check_weights, load_merged
from caft.models.memory import release_gpu_memory
from caft.models.stacking import read_lora
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder
from caft.runs.published.locations import cached_snapshot
from caft.settings import ModelSettings, RunSettings
from caft.training.engine import Engine

_WEIGHTS_AND_CACHES = shutil.ignore_patterns("*.safetensors*", "*.bin*", "*.pt*", "*.gguf", "*.onnx*", ".*")


@contextmanager
def open_verl_engine(
    settings: RunSettings, seed: int, removal: RemovalSpec | None, folder: Path, start: Path | None
) -> Iterator[Engine]:
    _prepare_imports()
    from caft.engines.verl.config import precision, verl_config
    from caft.engines.verl.learner import VerlLearner
    from caft.engines.verl.rollout import ReplicaSampler
    from caft.engines.verl.worker import started_workers

    release_gpu_memory()  # Priming or a fit may have used a GPU that the workers now need.
    removals = [removal] if removal else []
    frozen = read_lora(start) if start and precision(settings) != "float32" else None  # A merge would round it.
    model = _merged_start(settings.model, start) if start and not frozen else _folder_of(settings.model)
    config = verl_config(settings, model, seed, removals, frozen.rank if frozen else 0)
    write_text(folder / "verl.yaml", OmegaConf.to_yaml(config.actor_rollout_ref))
    with started_workers(settings.verl, config) as workers:
        learner = VerlLearner(workers, settings, removal)
        if frozen:
            workers.install_start(frozen)
        sampler = ReplicaSampler(workers, config.actor_rollout_ref, settings.verl.gpus, removals)
        learner.check_reaches(sampler)
        yield Engine(sampler, learner)


def check_verl(settings: RunSettings, removals: Sequence[RemovalSpec]) -> None:
    """Put the settings to verl's own schema. No weights are downloaded and nothing is started."""
    _prepare_imports()
    from caft.engines.verl.config import verl_config

    verl_config(settings, settings.model.name, 0, removals)


def _prepare_imports() -> None:
    set_default_variables()
    warnings.filterwarnings("ignore", r"\w+ engine is not available", module="verl")


def _merged_start(model: ModelSettings, start: Path) -> str:
    """verl loads a model only from a folder, so the primed one is written out beside its adapter, once."""
    merged = start.resolve() / "merged"
    with RunFolder(start).claimed(wait=True):
        if not merged.exists():
            with atomic(merged) as scratch:
                # The tokenizer's and the image processor's files are taken as they are.
                shutil.copytree(_folder_of(model), scratch, ignore=_WEIGHTS_AND_CACHES, copy_function=shutil.copyfile)
                load_merged(model, start).save_pretrained(scratch)
    return str(merged)


def _folder_of(model: ModelSettings) -> str:
    """verl cannot take a revision, so it is given the folder that holds it."""
    if Path(model.name).is_dir():
        return str(Path(model.name).resolve())
    try:
        return str(huggingface_hub.snapshot_download(model.name, revision=model.revision))
    except (OSError, ValueError) as error:
        # A cache that transformers has filled lacks the files that it had no use for, such as the README.
        if isinstance(error, LocalEntryNotFoundError) and (folder := cached_snapshot(model.name, model.revision)):
            check_weights(model.but(name=str(folder), revision=None))
            return str(folder)
        raise CaftError(f"cannot load the model {model.name}: {str(error).splitlines()[0]}") from None
