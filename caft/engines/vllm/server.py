"""vLLM's OpenAI-compatible server, with a `removal` field in each request."""

import asyncio
import dataclasses
import ipaddress
import os
import socket
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from caft.engines.vllm import middleware
from caft.engines.vllm.adapters import check_adapter_acts, edit_adders, read_for_vllm, shaken
from caft.engines.vllm.arguments import engine_config, set_default_variables, standalone_arguments
from caft.engines.vllm.leaks import check_writers
from caft.engines.vllm.messages import sampling_arguments, serialise_removals
from caft.engines.vllm.sampler import sample_of
from caft.errors import CaftError
from caft.models.lora import Lora
from caft.models.tokens import Tokens
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request, Sample

_SET_BY_US = {
    "host": "--host",
    "port": "--port",
    "uds": "--host and --port",
    "lora_modules": "the checkpoint",
    "default_chat_template_kwargs": "model.template",
}
_TRIAL_ADAPTER = 100
"""vLLM keys an adapter by its number, and counts those that it serves from 1."""


def serve(
    settings: RunSettings,
    adapter: Path | None,
    removal: RemovalSpec | None,
    *,
    name: str,
    default: str,
    host: str,
    port: int,
) -> None:
    """Serve until interrupted. `name` is what clients give as `model`, and `default` is `off` or `on`."""
    set_default_variables(log_level="INFO")
    import uvloop
    from vllm.entrypoints.openai.models.protocol import LoRAModulePath

    model, removals = settings.model, [removal] if removal else []
    lora = read_for_vllm(adapter, model) if adapter else None
    of_engine, of_server = _split(settings.vllm)
    arguments = standalone_arguments(model, removals, lora.rank if lora else None, of_engine)
    arguments["served_model_name"] = [model.name if lora else name]
    served = {model.name: None, name: lora} if lora else {name: None}
    add_edit = edit_adders(model, removals).get(1)
    edited = {f"{each}:on": add_edit(served[each]) for each in served} if add_edit else {}
    adapters = ({name: lora} if lora else {}) | edited
    if edited:  # Requests with the removal on and off can then share a batch.
        arguments.setdefault("max_loras", len(adapters))
    config = engine_config(arguments, serving=True)
    ours = {"host": host, "port": port, "default_chat_template_kwargs": model.template}
    args = _server_arguments(arguments | of_server | ours, config)
    args.caft_offer = removal.scope if removal else None, default, True, dict(zip(served, edited, strict=False))
    try:
        # vLLM's own socket would share its port with a server that is already there, and its requests too.
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CaftError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    with listener, tempfile.TemporaryDirectory(prefix="caft-") as folder:
        if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            raise CaftError(f"anyone on the network could use a server on {host!r}: set VLLM_API_KEY to a secret")
        args.lora_modules = [LoRAModulePath(each, tempfile.mkdtemp(dir=folder)) for each in adapters]
        for module in args.lora_modules:
            adapters[module.name].write(Path(module.path))
        uvloop.run(_run(config, args, listener, next(iter(adapters.values()), None), removals, edited))


def _split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tell the engine's arguments from the HTTP server's own, such as its tool parser."""
    from vllm.entrypoints.openai.cli_args import FrontendArgs

    of_server = {field.name for field in dataclasses.fields(FrontendArgs)} | {"enable_log_requests"}
    if taken := sorted(given.keys() & _SET_BY_US):
        raise CaftError(f"vllm.{taken[0]} cannot be set: caft sets it, from {_SET_BY_US[taken[0]]}")
    engine = {name: value for name, value in given.items() if name not in of_server}
    return engine, {name: value for name, value in given.items() if name in of_server}


def _server_arguments(values: Mapping[str, Any], config: Any) -> Any:
    """Give what `vllm serve` would have parsed from its flags."""
    from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    vars(args).update(values)
    args.structured_outputs_config = config.structured_outputs_config  # The chat route finds its reasoning parser here.
    args.middleware = [*args.middleware, f"{middleware.__name__}.RemovalField"]
    if keys := args.api_key or os.environ.get("VLLM_API_KEY"):
        middleware.require_key(args, [keys] if isinstance(keys, str) else keys, but=("/health",))
    try:
        validate_parsed_serve_args(args)
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.tool_call_parser:
            ToolParserManager.get_tool_parser(args.tool_call_parser)
    except (KeyError, TypeError, ValueError) as error:
        raise CaftError(f"vLLM cannot serve with these settings: {error}") from None
    return args


async def _run(
    config: Any, args: Any, listener: Any, lora: Lora | None, removals: list[RemovalSpec], edited: Collection[str]
) -> None:
    """`lora` is any adapter that is served, and `edited` names those that hold an edit of the weights."""
    from vllm.entrypoints.openai.api_server import build_and_serve
    from vllm.reasoning import ReasoningParserManager
    from vllm.v1.engine.async_llm import AsyncLLM

    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    engine = AsyncLLM.from_vllm_config(config, enable_log_requests=args.enable_log_requests)
    try:
        await engine.collective_rpc("fill_removals", args=(serialise_removals(removals),))
        if lora:
            await _check_applies(engine, lora)
        for module in args.lora_modules:
            if module.name in edited:
                await _check_is_edited(engine, module.path)
        stopping = await build_and_serve(engine, f"{args.host}:{args.port}", listener, args)
    finally:
        engine.shutdown()
    await stopping


async def _check_applies(engine: Any, lora: Lora) -> None:
    """Make the sampler's trial of the adapter. The trial waits for its answers, so it has a thread of its own."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    loop = asyncio.get_running_loop()
    options: dict[str, Any] = {}

    async def answer_one(settings: SamplingSettings, prompt: Tokens) -> Sample:
        params = SamplingParams(**sampling_arguments(settings, Request(prompt, ()), 0, 0), logprobs=0)
        request = {"type": "token", "prompt_token_ids": list(prompt)}
        outputs = [output async for output in engine.generate(request, params, f"trial {prompt}", **options)]
        return sample_of(outputs[-1].outputs[0])

    def answer(settings: SamplingSettings, prompts: Sequence[Tokens]) -> list[Sample]:
        pending = [asyncio.run_coroutine_threadsafe(answer_one(settings, prompt), loop) for prompt in prompts]
        return [each.result() for each in pending]

    with tempfile.TemporaryDirectory(prefix="caft-") as folder:

        def use_shaken() -> None:
            shaken(lora).write(Path(folder))
            options["lora_request"] = LoRARequest("caft's trial", _TRIAL_ADAPTER, folder)

        await asyncio.to_thread(check_adapter_acts, answer, use_shaken, engine.model_config.get_vocab_size())
    await engine.remove_lora(_TRIAL_ADAPTER)


async def _check_is_edited(engine: Any, folder: str) -> None:
    """Ask for one token with the removal on and the adapter in `folder`, and measure the weights that gave it."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    params = SamplingParams(**sampling_arguments(SamplingSettings(max_tokens=1), Request((0,), ()), 1, 0))
    adapter = LoRARequest(folder, _TRIAL_ADAPTER, folder)
    async for _ in engine.generate({"type": "token", "prompt_token_ids": [0]}, params, folder, lora_request=adapter):
        pass
    for tally in await engine.collective_rpc("take_tally"):
        check_writers("trial", tally["leaks"])
    await engine.remove_lora(_TRIAL_ADAPTER)
