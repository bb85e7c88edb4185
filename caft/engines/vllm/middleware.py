"""The `removal` field of a request. vLLM ignores fields that it does not know, so what we cannot honour is refused."""

import json
import secrets
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse

from caft.engines.vllm.messages import PREFIX_KEY, REMOVAL_KEY
from caft.errors import CaftError
from caft.removal.positions import IN_WEIGHTS, Scope

_GENERATING = ("/v1/completions", "/v1/chat/completions")


class Offer(NamedTuple):
    scope: Scope | None
    """The removal's scope, or None if the server has no removal."""
    default: str
    takes_beam_search: bool = True
    """Even with the removal off, it drops the number by which a scheduler knows that this middleware is in place."""
    switched_on: Mapping[str, str] = MappingProxyType({})
    """Under the scope `weights`, each model's name gives its adapter with the edit inside. The base comes first."""


class RemovalField:
    """ASGI middleware that turns a request's `removal` into the number that vLLM's workers read."""

    harmless: tuple[str, ...] = ("/tokenize", "/detokenize")
    """The routes that generate nothing."""

    def __init__(self, app: Any) -> None:
        self._app = app

    def offer(self, state: Any) -> Offer:
        return Offer(*state.args.caft_offer)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope.get("method") != "POST" or scope["path"] in self.harmless:
            return await self._app(scope, receive, send)
        try:
            body = _rewritten(scope["path"], await Request(scope, receive).body(), self.offer(scope["app"].state))
        except CaftError as error:
            refusal = {"error": {"message": str(error), "type": "BadRequestError", "code": 400}}
            return await JSONResponse(refusal, 400)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        headers = [(key, b"%d" % len(body) if key == b"content-length" else value) for key, value in scope["headers"]]
        return await self._app(scope | {"headers": headers}, replay, send)


def require_key(args: Any, keys: list[str], *, but: tuple[str, ...]) -> None:
    """Have the server that vLLM builds from `args` ask for one of `keys` on every route `but` these."""
    args.api_key, args.caft_open_routes = keys, but
    args.middleware = [*args.middleware, f"{__name__}.KeyOnEveryRoute"]


class KeyOnEveryRoute:
    """ASGI middleware. vLLM asks for its key only under /v1, /v2 and /inference, yet /invocations generates too."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        args = scope["app"].state.args
        if scope["type"] == "http" and scope["method"] != "OPTIONS" and scope["path"] not in args.caft_open_routes:
            given = Request(scope).headers.get("Authorization", "").partition(" ")[2].encode()
            if not given or not any(secrets.compare_digest(given, key.encode()) for key in args.api_key):
                return await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        return await self._app(scope, receive, send)


def _rewritten(path: str, body: bytes, offer: Offer) -> bytes:
    if path not in _GENERATING:
        raise CaftError(f"this server generates only at {' and '.join(_GENERATING)}")
    try:
        request = json.loads(body)
    except ValueError:
        request = None
    if not isinstance(request, dict) or not isinstance(extra := request.get("vllm_xargs") or {}, dict):
        raise CaftError("the request, and any vllm_xargs in it, must be a JSON object")
    if extra.keys() & {"removal", REMOVAL_KEY, PREFIX_KEY}:
        raise CaftError("give `removal` as a field of the request itself, not in vllm_xargs")
    choice = request.pop("removal", offer.default)
    if choice not in ("on", "off"):
        raise CaftError(f'removal is "on" or "off", not {json.dumps(choice)}')
    if choice == "on" and offer.scope is None:
        raise CaftError("this server has no removal: start it with a checkpoint that has one, or with --direction")
    if choice == "off" and (name := request.get("model")) in offer.switched_on.values():
        raise CaftError(f'{name} is a model with the removal on: ask for it with removal = "on"')
    if choice == "on" and offer.switched_on:
        name = str(request.get("model") or next(iter(offer.switched_on)))
        request["model"] = offer.switched_on.get(name, name)
    is_hooked = choice == "on" and offer.scope not in IN_WEIGHTS
    if request.get("use_beam_search") and (is_hooked or not offer.takes_beam_search):
        raise CaftError("the removal does not support use_beam_search, which sends each answer back as a prompt")
    scores_prompt = request.get("prompt_logprobs") is not None or (
        request.get("echo") and request.get("logprobs") is not None and request["logprobs"] is not False
    )
    if choice == "on" and offer.scope == "response" and scores_prompt:
        raise CaftError("this removal leaves a prompt alone, so its log-probs show nothing of it: use --scope all")
    return json.dumps(request | {"vllm_xargs": extra | {REMOVAL_KEY: int(choice == "on")}}).encode()
