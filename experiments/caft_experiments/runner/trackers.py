"""A run's metrics, copied to TensorBoard or Weights & Biases.

metrics.jsonl is the record. A run that goes on from a checkpoint makes some steps again, so at its first new step each
tracker is brought into line with that file: it ends up with every step, once. Online, wandb cannot take steps back, so
a step that is made again keeps its first values there.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from caft.errors import CaftError
from caft.files import write_text
from caft.runs.folder import Metrics, RunFolder
from caft.training.monitors.base import COUNTS

Send = Callable[[int, dict[str, float]], None]
_AT_START = "curves_at_start/"


def check_trackers(names: Sequence[str]) -> None:
    """A run opens its trackers only after its first step, which on a GPU is minutes away."""
    for name in names:
        if find_spec(name) is None:
            raise CaftError(
                f"the tracker {name} is not installed: run `pip install {name}`, or take it out of trackers"
            )
    if "wandb" in names:
        with _starting_wandb() as wandb:
            if wandb.setup().settings.mode == "online":
                wandb.login(verify=False)


@contextmanager
def _starting_wandb() -> Iterator[Any]:
    import wandb

    try:
        yield wandb
    except wandb.Error as error:
        raise CaftError(f"cannot start wandb: {error} (WANDB_MODE=offline needs no account)") from None


@contextmanager
def open_trackers(
    names: Sequence[str], run_folder: Path, run_name: str, config: Mapping[str, Any]
) -> Iterator[Callable[[Metrics], None]]:
    """Yield `log(row)`, for each new row of the run's metrics. Nothing is started before the first."""
    senders: list[Send] = []
    with ExitStack() as stack:

        def log(row: Metrics) -> None:
            rows = [row]
            if names and not senders:
                for name in dict.fromkeys(names):
                    senders.append(stack.enter_context(_TRACKERS[name](run_folder, run_name, config)))
                rows[:0] = [earlier for earlier in RunFolder(run_folder).metrics() if earlier["step"] < row["step"]]
            for each in rows:
                scalars = dict(_scalars({name: value for name, value in each.items() if name != "step"}))
                at_start = {
                    name.replace(_AT_START, "curves/"): scalars.pop(name) for name in [*scalars] if _AT_START in name
                }
                for send in senders:
                    if at_start:
                        send(0, at_start)
                    send(each["step"], scalars)

        yield log


def _scalars(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Every number under a flat name. A whole number beside `answers` counts answers, and is given as their share."""
    answers = table.get("answers")
    for name, value in table.items():
        if isinstance(value, Mapping):
            counts = {"labels": value, "monitor": COUNTS}.get(name, ()) if answers else ()
            shares = {key: value[key] / answers for key in counts if key in value}
            yield from _scalars({**value, **shares}, f"{prefix}{name}/")
        elif isinstance(value, int) and answers and name != "answers":
            yield prefix + name, value / answers
        elif isinstance(value, int | float):
            yield prefix + name, value


@contextmanager
def _tensorboard(run_folder: Path, run_name: str, config: Mapping[str, Any]) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    folder = run_folder / "tensorboard"
    for stale in list(folder.glob("events.out.tfevents.*")):
        stale.unlink()
    with SummaryWriter(str(folder), purge_step=0) as writer:  # The purge reaches a TensorBoard that is already open.

        def send(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield send


@contextmanager
def _wandb(run_folder: Path, run_name: str, config: Mapping[str, Any]) -> Iterator[Send]:
    """Online, the server knows which steps it has. Offline nothing can resume, so the log is written afresh."""
    folder = run_folder / "wandb"
    if not (folder / "id").exists():
        write_text(folder / "id", secrets.token_hex(8))
    for stale in list(folder.glob("offline-run-*")):
        shutil.rmtree(stale)
    with _starting_wandb() as wandb:
        settings = wandb.setup().settings
        run = wandb.init(
            project=settings.project or "caft",
            id=(folder / "id").read_text(),
            name=run_name,
            config=dict(config),
            dir=run_folder,
            resume="allow" if settings.mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )
    first_missing = run.step

    def send(step: int, scalars: dict[str, float]) -> None:
        if step >= first_missing:
            run.log(scalars, step=step, commit=True)

    with run:
        yield send


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
