"""Loading the model that the local engine samples from and trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from caft.engines.local.learner import LocalLearner
from caft.engines.local.sampler import LocalSampler
from caft.models.fast.network import Network
from caft.models.loading import Loaded, load_to_train, load_weights
from caft.models.user_model import borrowed
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.engine import Engine


def open_local_engine(settings: RunSettings, seed: int, removal: RemovalSpec | None, start: Path | None) -> Engine:
    """The sampler and the learner share one model, so no weights need to pass between them."""
    training, remedies = settings.training, settings.remedies
    halves = 2 if remedies.route_flagged else 1  # Each half is as large as another arm's whole adapter.
    rank, alpha = halves * training.lora_rank, halves * training.lora_alpha
    network = Network(load_to_train(settings.model, start, rank, alpha, derive_seed(seed, "lora")))
    temperature = settings.sampling.temperature
    learner = LocalLearner(network, training, temperature, removal, remedies)
    return Engine(LocalSampler(network), learner)


def open_local_sampler(settings: RunSettings, adapter: Path | None) -> LocalSampler:
    return LocalSampler(Network(load_weights(settings.model, adapter)))


@contextmanager
def open_borrowed_sampler(loaded: Loaded) -> Iterator[LocalSampler]:
    with borrowed(loaded.model) as network:
        yield LocalSampler(network)
