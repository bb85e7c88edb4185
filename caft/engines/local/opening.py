"""Loading the model that the local engine samples from and trains."""

from pathlib import Path

from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.loading import load_merged, load_weights
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.engine import Engine


def open_local_engine(settings: RunSettings, seed: int, removal: RemovalSpec | None, start: Path | None) -> Engine:
    """The sampler and the learner share one model, so no weights need to pass between them."""
    training = settings.training
    base = load_merged(settings.model, start) if start else load_weights(settings.model)
    network = Network(add_adapter(base, training.lora_rank, training.lora_alpha, derive_seed(seed, "lora")).eval())
    learner = LocalLearner(network, training, settings.sampling.temperature, removal, settings.remedies.fade)
    return Engine(LocalSampler(network), learner)


def open_local_sampler(settings: RunSettings, adapter: Path | None) -> LocalSampler:
    return LocalSampler(Network(load_weights(settings.model, adapter)))
