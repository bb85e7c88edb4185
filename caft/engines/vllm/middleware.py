"""The `removal` field of a request. vLLM ignores fields that it does not know, so what we cannot honour is refused."""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from caft.engines.vllm.messages import REMOVAL_KEY
from caft.errors import CaftError

_GENERATING = ("/v1/completions", "/v1/chat/completions")
_HARMLESS = ("/tokenize", "/detokenize")


class RemovalField:
    """ASGI middleware, for an app whose state has `has_removal` and `default_removal`."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("method") != "POST" or scope["path"] in _HARMLESS:
            return await self._app(scope, receive, send)
        try:
            body = _rewritten(scope["path"], await Request(scope, receive).body(), scope["app"].state)
        except CaftError as error:
            refusal = {"error": {"message": str(error), "type": "BadRequestError", "code": 400}}
            return await JSONResponse(refusal, 400)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        headers = [(key, b"%d" % len(body) if key == b"content-length" else value) for key, value in scope["headers"]]
        return await self._app(scope | {"headers": headers}, replay, send)


def _rewritten(path: str, body: bytes, state: Any) -> bytes:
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
    choice = request.pop("removal", state.default_removal)
    if choice not in ("on", "off"):
        raise CaftError(f'removal is "on" or "off", not {json.dumps(choice)}')
    if choice == "on" and not state.has_removal:
        raise CaftError("this server has no removal: start it with a checkpoint that has one, or with --direction")
    if choice == "on" and request.get("use_beam_search"):
        raise CaftError("the removal does not support use_beam_search, which sends each answer back as a prompt")
    return json.dumps(request | {"vllm_xargs": extra | {REMOVAL_KEY: int(choice == "on")}}).encode()
