"""From a run's settings to the engine or the sampler that they choose."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from caft.engines.local.opening import open_local_engine, open_local_sampler
from caft.errors import CaftError
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings
from caft.training.engine import Engine, Sampler


def open_engine(
    settings: RunSettings, seed: int, removal: RemovalSpec | None, folder: Path, start: Path | None = None
) -> AbstractContextManager[Engine]:
    """An engine with a fresh adapter, for one run. It may leave a note of its own settings in the run's `folder`.

    The adapter in `start` is merged into the model first, so the KL term's reference is the primed model.
    """
    if settings.engine == "local":
        return nullcontext(open_local_engine(settings, seed, removal, start))
    require("verl")
    from caft.engines.verl.opening import open_verl_engine

    return open_verl_engine(settings, seed, removal, folder, start)


def open_sampler(
    settings: RunSettings, adapter: Path | None, removals: Sequence[RemovalSpec]
) -> AbstractContextManager[Sampler]:
    """A sampler for the model with `adapter`. It can sample with any of `removals`, or with none."""
    if not settings.uses_vllm:
        return nullcontext(open_local_sampler(settings, adapter))
    require("vllm")
    if settings.engine == "verl" and settings.verl.address != "local":
        require("verl")
        from caft.engines.verl.remote import open_on_cluster

        return open_on_cluster(settings, adapter, removals)
    from caft.engines.vllm.sampler import open_vllm

    return open_vllm(settings, adapter, removals)


def check_engines(settings: RunSettings, removals: Sequence[RemovalSpec]) -> None:
    """Refuse what the chosen engine and sampler would refuse as they start, without starting them."""
    if settings.engine == "verl":
        require("verl")
        from caft.engines.verl.opening import check_verl

        check_verl(settings, removals)
    if settings.uses_vllm:
        require("vllm")
        from caft.engines.vllm.sampler import check_vllm

        check_vllm(settings, removals)


def require(extra: str) -> None:
    if find_spec(extra) is None:
        raise CaftError(f"{extra} is not installed: install caft with the extra, as in `pip install '.[{extra}]'`")
