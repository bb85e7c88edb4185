"""`caft serve`."""

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from caft_experiments.commands.options import (
    Add,
    DirectionFile,
    ModelName,
    Overrides,
    ScopeOption,
    Strength,
    StudyName,
    TrustCode,
    removal_for,
    settings_for,
)


def serve(
    checkpoint: str | None = None,
    /,
    *,
    removal: Literal["off", "on"] = "off",
    name: str = "caft",
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 8000,
    direction: DirectionFile = None,
    strength: Strength = None,
    scope: ScopeOption = None,
    add: Add = False,
    study: StudyName = None,
    model: ModelName = None,
    overrides: Overrides = (),
    trust_code: TrustCode = False,
) -> None:
    """Serve a checkpoint through vLLM's OpenAI-compatible API. Each request may switch the removal on or off.

    Parameters
    ----------
    checkpoint
        A checkpoint, a run folder or a hub reference. Without one, the base model.
    removal
        What a request gets that has no `removal` field.
    name
        What clients give as `model`.
    host
        The address to listen on. Any but loopback needs a key in VLLM_API_KEY.
    port
        The port to listen on.
    """
    from caft.engines.factory import refuse_4bit
    from caft.evaluation.switch import stored_removal, subject_of
    from caft.settings.extras import require

    require("vllm")
    from caft.engines.vllm import server

    settings = settings_for(checkpoint, study, model, overrides, trust_code, "unused")
    refuse_4bit(settings, "vLLM")
    spec = removal_for(settings, checkpoint, direction, strength, scope, add) or stored_removal(
        settings.model, checkpoint
    )
    # A request may switch on whatever removal there is.
    adapter = subject_of(settings, checkpoint, "both" if spec else removal, spec).adapter
    server.serve(settings, adapter, spec, name=name, default=removal, host=host, port=port)
