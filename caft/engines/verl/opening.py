"""Opening verl as an engine. This process picks the problems, grades and writes files; Ray's workers hold the GPUs.

verl and vLLM read environment variables as they are imported, so they are imported only after `_prepare_imports`.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from omegaconf import OmegaConf

from caft.engines.vllm.arguments import set_default_variables
from caft.errors import CaftError
from caft.files import write_text
from caft.removal.spec import RemovalSpec
from caft.settings import ModelSettings, RunSettings
from caft.training.engine import Engine


@contextmanager
def open_verl_engine(settings: RunSettings, seed: int, removal: RemovalSpec | None, folder: Path) -> Iterator[Engine]:
    _prepare_imports()
    from caft.engines.verl.config import verl_config
    from caft.engines.verl.learner import VerlLearner
    from caft.engines.verl.rollout import ReplicaSampler
    from caft.engines.verl.worker import started_workers

    removals = [removal] if removal else []
    config = verl_config(settings, _folder_of(settings.model), seed, removals)
    write_text(folder / "verl.yaml", OmegaConf.to_yaml(config.actor_rollout_ref))
    with started_workers(settings.verl, config) as workers:
        workers.install_removal(removal)
        sampler = ReplicaSampler(workers, config.actor_rollout_ref, settings.verl.gpus, removals)
        yield Engine(sampler, VerlLearner(workers, settings, removal))


def check_verl(settings: RunSettings, removals: Sequence[RemovalSpec]) -> None:
    """Put the settings to verl's own schema. No weights are downloaded and nothing is started."""
    _prepare_imports()
    from caft.engines.verl.config import verl_config

    verl_config(settings, settings.model.name, 0, removals)


def _prepare_imports() -> None:
    set_default_variables()
    warnings.filterwarnings("ignore", r"\w+ engine is not available", module="verl")


def _folder_of(model: ModelSettings) -> str:
    """verl cannot take a revision, so it is given the folder that holds it."""
    if Path(model.name).is_dir():
        return str(Path(model.name).resolve())
    try:
        return str(huggingface_hub.snapshot_download(model.name, revision=model.revision))
    except (OSError, ValueError) as error:
        raise CaftError(f"cannot load the model {model.name}: {str(error).splitlines()[0]}") from None
