"""The engine seam: train a run, and sample answers. vLLM and verl are imported only when they are chosen."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from caft.engines.local.sampler import LocalSampler
from caft.environment import load_environment
from caft.errors import CaftError
from caft.models.fast.network import Network
from caft.models.loading import load_weights
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder, Watcher
from caft.settings import RunSettings
from caft.training.fingerprint import fingerprint
from caft.training.grpo import Trainer
from caft.training.sampling import Sampler


def train(
    settings: RunSettings,
    out: str | PathLike[str],
    *,
    seed: int = 0,
    removal: RemovalSpec | None = None,
    watch: Watcher = lambda metrics: False,
) -> RunFolder:
    """Train one run with GRPO into the folder `out`, going on from wherever it last stopped.

    `watch` sees the metrics so far after each step, and ends the run early by returning True.
    """
    if not settings.sampling.temperature:
        raise CaftError("sampling.temperature must be above 0 to train: a group's answers would all be the same")
    run = RunFolder(Path(out))
    with run.claimed():
        own = {"seed": seed, "removal": removal and removal.describe(), "fingerprint": fingerprint(settings)}
        run.check_same(settings.results_depend_on() | own)
        start = run.rewind(kept=settings.training.kept_steps)
        if run.last_step() is None:
            if settings.engine == "verl":
                require("verl")
                from caft.engines.verl.launch import train_on_verl

                train_on_verl(settings, run, start, seed, removal, watch)
            else:
                with closing(load_environment(settings.environment)) as environment:
                    Trainer(settings, environment, seed, removal).train(run, start, watch)
    return run


@contextmanager
def open_sampler(settings: RunSettings, adapter: Path | None, removals: Sequence[RemovalSpec]) -> Iterator[Sampler]:
    """A sampler for the model with `adapter`. It can sample with any of `removals`, or with none."""
    if settings.uses_vllm:
        require("vllm")
        from caft.engines.vllm.sampler import open_vllm

        with open_vllm(settings, adapter, removals) as sampler:
            yield sampler
    else:
        yield LocalSampler(Network(load_weights(settings.model, adapter)))


def require(extra: str) -> None:
    if find_spec(extra) is None:
        raise CaftError(f"{extra} is not installed: install caft with the extra, as in `pip install '.[{extra}]'`")
