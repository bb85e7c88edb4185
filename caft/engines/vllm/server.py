"""vLLM's OpenAI-compatible server, with a `removal` field in each request."""

import socket
import tempfile
from pathlib import Path
from typing import Any

from caft.engines.vllm.arguments import engine_config, set_default_variables, standalone_arguments
from caft.engines.vllm.lora import Lora
from caft.engines.vllm.messages import serialise_removals
from caft.errors import CaftError
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings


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
    from vllm.entrypoints.openai.cli_args import make_arg_parser
    from vllm.entrypoints.openai.models.protocol import LoRAModulePath
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    model, removals = settings.model, [removal] if removal else []
    lora = Lora.read(adapter, model) if adapter else None
    arguments = standalone_arguments(model, removals, lora.rank if lora else None, settings.vllm)
    arguments["served_model_name"] = [model.name if lora else name]
    config = engine_config(arguments)
    args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    args.middleware = ["caft.engines.vllm.middleware.RemovalField"]
    vars(args).update(arguments, host=host, port=port, default_chat_template_kwargs=model.template)
    try:
        # vLLM's own socket would share its port with a server that is already there, and its requests too.
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CaftError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    with listener, tempfile.TemporaryDirectory(prefix="caft-") as folder:
        if lora:
            lora.write(Path(folder))
            args.lora_modules = [LoRAModulePath(name, folder)]
        uvloop.run(_run(config, args, listener, removals, default))


async def _run(config: Any, args: Any, listener: Any, removals: list[RemovalSpec], default: str) -> None:
    from vllm.entrypoints.launcher import serve_http
    from vllm.entrypoints.openai.api_server import build_app, init_app_state
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_vllm_config(config)
    try:
        await engine.collective_rpc("fill_removals", args=(serialise_removals(removals),))
        tasks = await engine.get_supported_tasks()
        app = build_app(args, tasks, engine.model_config)
        app.state.has_removal, app.state.default_removal = bool(removals), default
        await init_app_state(engine, app.state, args, tasks)
        stopping = await serve_http(app, sock=listener, host=args.host, port=args.port)
    finally:
        engine.shutdown()
    await stopping
