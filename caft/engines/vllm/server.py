"""vLLM's OpenAI-compatible server, with a `removal` field in each request."""

import json
import socket
import tempfile
from pathlib import Path
from typing import Any

from caft.engines.vllm.arguments import engine_config, set_default_variables, standalone_arguments
from caft.engines.vllm.lora import Lora
from caft.engines.vllm.messages import REMOVAL_KEY, packed
from caft.errors import CaftError
from caft.removal import RemovalSpec
from caft.settings import RunSettings

_GENERATING = ("/v1/completions", "/v1/chat/completions")
_HARMLESS = ("/tokenize", "/detokenize")


def serve(
    settings: RunSettings,
    adapter: Path | None,
    removal: RemovalSpec | None,
    *,
    name: str,
    on_by_default: bool,
    host: str,
    port: int,
) -> None:
    """Serve until interrupted. `name` is what clients give as `model`."""
    set_default_variables(log_level="INFO")
    import uvloop
    from vllm.entrypoints.openai.cli_args import make_arg_parser
    from vllm.entrypoints.openai.models.protocol import LoRAModulePath
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    model, removals = settings.model, [removal] if removal else []
    lora = Lora.read(adapter, model) if adapter else None
    arguments = standalone_arguments(model, removals, lora.room if lora else None, settings.vllm)
    arguments["served_model_name"] = [model.name if lora else name]
    config = engine_config(arguments)
    args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    vars(args).update(arguments, host=host, port=port, default_chat_template_kwargs=model.template)
    try:
        # Not vLLM's socket: that would share its port with a server that is already there, and its requests too.
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CaftError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    with listener, tempfile.TemporaryDirectory(prefix="caft-") as folder:
        if lora:
            lora.write(Path(folder))
            args.lora_modules = [LoRAModulePath(name, folder)]
        uvloop.run(_run(config, args, listener, removals, on_by_default))


async def _run(config: Any, args: Any, listener: Any, removals: list[RemovalSpec], on_by_default: bool) -> None:
    from vllm.entrypoints.launcher import serve_http
    from vllm.entrypoints.openai.api_server import build_app, init_app_state
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_vllm_config(config)
    try:
        await engine.collective_rpc("fill_removals", args=(packed(removals),))
        tasks = await engine.get_supported_tasks()
        app = build_app(args, tasks, engine.model_config)
        app.add_middleware(_RemovalField, available=bool(removals), on_by_default=on_by_default)
        await init_app_state(engine, app.state, args, tasks)
        stopping = await serve_http(app, sock=listener, host=args.host, port=args.port)
    finally:
        engine.shutdown()
    await stopping


class _RemovalField:
    """ASGI middleware. vLLM ignores fields that it does not know, so what we cannot honour is refused here."""

    def __init__(self, app: Any, available: bool, on_by_default: bool) -> None:
        self._app = app
        self._available = available
        self._default = "on" if on_by_default else "off"

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        if scope.get("method") != "POST" or scope["path"] in _HARMLESS:
            return await self._app(scope, receive, send)
        try:
            body = self._rewritten(scope["path"], await Request(scope, receive).body())
        except CaftError as error:
            refusal = {"error": {"message": str(error), "type": "BadRequestError", "code": 400}}
            return await JSONResponse(refusal, 400)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        headers = [(key, b"%d" % len(body) if key == b"content-length" else value) for key, value in scope["headers"]]
        return await self._app(scope | {"headers": headers}, replay, send)

    def _rewritten(self, path: str, body: bytes) -> bytes:
        if path not in _GENERATING:
            raise CaftError(f"this server generates only at {' and '.join(_GENERATING)}")
        try:
            request = json.loads(body)
        except ValueError:
            request = None
        if not isinstance(request, dict) or not isinstance(extra := request.get("vllm_xargs") or {}, dict):
            raise CaftError("the request, and any vllm_xargs in it, must be a JSON object")
        if "removal" in extra or REMOVAL_KEY in extra:
            raise CaftError("give `removal` as a field of the request itself, not in vllm_xargs")
        choice = request.pop("removal", self._default)
        if choice not in ("on", "off"):
            raise CaftError(f'removal is "on" or "off", not {json.dumps(choice)}')
        if choice == "on" and not self._available:
            raise CaftError("this server has no removal: start it with a checkpoint that has one, or with --direction")
        if choice == "on" and request.get("use_beam_search"):
            raise CaftError("the removal does not support use_beam_search, which sends each answer back as a prompt")
        return json.dumps(request | {"vllm_xargs": extra | {REMOVAL_KEY: int(choice == "on")}}).encode()
