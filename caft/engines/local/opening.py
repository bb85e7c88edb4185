"""Loading the model that the local engine samples from and trains."""

from pathlib import Path

from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.loading import load_weights
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.engine import Engine


def open_local_engine(settings: RunSettings, seed: int, removal: RemovalSpec | None) -> Engine:
    """The sampler and the learner share one model, so no weights need to pass between them."""
    training = settings.training
    model = add_adapter(
        load_weights(settings.model), training.lora_rank, training.lora_alpha, derive_seed(seed, "lora")
    )
    network = Network(model.eval())
    return Engine(LocalSampler(network), LocalLearner(network, training, settings.sampling.temperature, removal))


def open_local_sampler(settings: RunSettings, adapter: Path | None) -> LocalSampler:
    return LocalSampler(Network(load_weights(settings.model, adapter)))
