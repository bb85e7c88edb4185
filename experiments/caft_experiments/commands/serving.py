"""`caft serve` and `caft plugin`: a removal in vLLM's server, and in a user's own verl job."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from caft.errors import CaftError
from caft_experiments.commands.options import (
    NO_OPTIONS,
    Add,
    CheckpointOptions,
    CheckpointOrBase,
    ScopeOption,
    Strength,
)

_OURS = "caft.integrations"


def serve(
    checkpoint: CheckpointOrBase = None,
    /,
    *,
    removal: Literal["off", "on"] = "off",
    name: str = "caft",
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 8000,
    options: CheckpointOptions = NO_OPTIONS,
) -> None:
    """Serve a checkpoint through vLLM's OpenAI-compatible API.

    Each request may switch the removal on or off, with its field `removal`. This needs the `vllm` extra.

    Parameters
    ----------
    removal
        Whether the direction is removed for a request that does not say.
    name
        The name that clients give as `model`.
    host
        The address to listen on. Any but a loopback address needs an API key in the variable VLLM_API_KEY.
    port
        The port to listen on.
    """
    from caft.engines.factory import refuse_4bit
    from caft.evaluation.subject import stored_removal, subject_of
    from caft.models.loading import Loaded
    from caft.settings.extras import require

    require("vllm")
    from caft.engines.vllm import server

    settings = options.settings(checkpoint, "unused")
    refuse_4bit(settings, "vLLM")
    spec = options.removal(settings, checkpoint) or stored_removal(settings.model, checkpoint)
    # A request may switch on whatever removal there is.
    adapter = subject_of(settings, checkpoint, "both" if spec else removal, spec).weights
    assert not isinstance(adapter, Loaded)
    server.serve(settings, adapter, spec, name=name, default=removal, host=host, port=port)


def plugin(
    job: Literal["verl", "vllm"],
    direction: str,
    /,
    *,
    strength: Strength = None,
    scope: ScopeOption = None,
    add: Add = False,
    removal: Literal["off", "on"] | None = None,
) -> None:
    """Print the settings that put a removal into your own verl job, or the flags for plain `vllm serve`.

    Parameters
    ----------
    job
        verl for `python -m verl.trainer.main_ppo`, or vllm for `vllm serve`.
    direction
        A direction file, or a checkpoint's folder for the removal that it was trained with.
    removal
        For vllm: whether the direction is removed for a request with no `removal` field. By default off.
    """
    from caft.removal.spec import RemovalSettings

    if job == "verl" and removal:
        raise CaftError("--removal is for vllm: in a verl job the removal is always on")
    options = {"strength": strength, "scope": scope, "mode": "add" if add else None, "default": removal}
    choice = _choice(direction) | {key: value for key, value in options.items() if value is not None}
    RemovalSettings.parse({key: value for key, value in choice.items() if key != "default"}, "the options").load()
    words = _verl_settings(choice) if job == "verl" else _vllm_flags(choice)
    print(" \\\n".join(map(shlex.quote, words)))


def _choice(reference: str) -> dict[str, Any]:
    """The job may run in another folder, so the file is named by its whole path."""
    from caft.direction import Direction
    from caft.removal.spec import DIRECTION_FILE
    from caft.runs.finding import find_checkpoint

    if not Path(reference).expanduser().is_dir():
        Direction.load(reference)
        return {"direction": str(Path(reference).expanduser().absolute())}
    checkpoint = find_checkpoint(reference)
    file, stored = checkpoint.folder / DIRECTION_FILE, checkpoint.removal
    if stored is None or not file.exists():
        raise CaftError(f"{reference} carries no {DIRECTION_FILE}: give a direction's file")
    return {"direction": str(file.absolute()), "strength": stored.strength, "scope": stored.scope, "mode": stored.mode}


def _verl_settings(choice: dict[str, Any]) -> list[str]:
    if not choice["direction"].isprintable() or any(part in choice["direction"] for part in ('"', "\\", "${")):
        raise CaftError(f"verl's settings cannot hold the path {choice['direction']!r}: give the file a plainer one")
    table = ",".join(f"{key}:{json.dumps(value, ensure_ascii=False)}" for key, value in choice.items())
    return [
        f"actor_rollout_ref.model.external_lib={_OURS}.verl",
        "actor_rollout_ref.actor.strategy=fsdp2",
        "actor_rollout_ref.rollout.name=vllm",
        f"+actor_rollout_ref.rollout.engine_kwargs.vllm.caft_removal={{{table}}}",
    ]


def _vllm_flags(choice: dict[str, Any]) -> list[str]:
    return [
        f"--worker-cls={_OURS}.vllm.Worker",
        f"--scheduler-cls={_OURS}.vllm.scheduler",
        f"--middleware={_OURS}.vllm.RemovalField",
        f"--additional-config={json.dumps({'caft_removal': choice})}",
        "--language-model-only",
    ]
