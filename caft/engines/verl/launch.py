"""One run on verl. This process picks the problems, grades and writes the run folder; Ray's workers hold the GPUs."""

import warnings
from contextlib import closing
from pathlib import Path

import huggingface_hub
from omegaconf import OmegaConf

from caft.engines.vllm.arguments import set_default_variables
from caft.environment import load_environment
from caft.errors import CaftError
from caft.files import write_text
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder, Watcher
from caft.settings import ModelSettings, RunSettings


def train_on_verl(
    settings: RunSettings, run: RunFolder, start: int, seed: int, removal: RemovalSpec | None, watch: Watcher
) -> None:
    """Train `run` on from its checkpoint at step `start`."""
    set_default_variables()
    warnings.filterwarnings("ignore", r"\w+ engine is not available", module="verl")
    from caft.engines.verl.config import verl_config
    from caft.engines.verl.trainer import VerlTrainer

    config = verl_config(settings, _folder_of(settings.model), seed, [removal] if removal else [])
    write_text(run.path / "verl.yaml", OmegaConf.to_yaml(config.actor_rollout_ref))
    with closing(load_environment(settings.environment)) as environment:
        trainer = VerlTrainer(settings, environment, seed, removal)
        with trainer.started(config):
            trainer.train(run, start, watch)


def _folder_of(model: ModelSettings) -> str:
    """verl cannot take a revision, so it is given the folder that holds it."""
    if Path(model.name).is_dir():
        return str(Path(model.name).resolve())
    try:
        return str(huggingface_hub.snapshot_download(model.name, revision=model.revision))
    except (OSError, ValueError) as error:
        raise CaftError(f"cannot load the model {model.name}: {str(error).splitlines()[0]}") from None
