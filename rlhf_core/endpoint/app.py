"""The endpoint's web application: its routes, its check of keys, its limit on bodies and its errors."""

import asyncio
import math
import time
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .chat import ApiError, Backend
from .protocols.errors import ErrorFormat, anthropic_error, openai_error
from .protocols.exchange import Caller, to_json
from .protocols.fields import Fields, parse_json
from .protocols.response_store import ResponseStore
from .protocols.table import PROTOCOLS, Protocol
from .relay import Relay, as_api_error

MAX_BODY_BYTES = 16 * 2**20
#: How often a waiting client is sent a sign of life, so that its read timeout does not end a long answer.
KEEP_ALIVE_SECONDS = 15.0


def key_of(request: Request) -> str:
    """Return the key that a request carries, or raise an `ApiError` if it has none."""
    # `x-api-key` goes first. Beside it, a client may send an ANTHROPIC_AUTH_TOKEN that its process has inherited.
    key = request.headers.get("x-api-key", "")
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if not key and scheme.lower() == "bearer":
        key = token.strip()
    if not key or not key.isascii():
        raise ApiError("authentication", "The request needs a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
    return key


async def read_json(request: Request, max_bytes: int) -> dict[str, Any]:
    """Return the request's body, which must be a JSON object. One past `max_bytes` is refused before it has arrived."""
    too_large = ApiError("too_large", f"The request's body is larger than the limit of {max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large

    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise ApiError("invalid_request", "The client left before it had sent the whole request.") from None
    return Fields(parse_json(body)).values


def reply_id(public_id: str) -> str:
    """Return the id that the backend gave to a reply, from the id that the client got."""
    for protocol in PROTOCOLS.values():
        if public_id.startswith(protocol.id_prefix):
            return public_id.removeprefix(protocol.id_prefix)
    return public_id


def _error_format(request: Request) -> ErrorFormat:
    """Return the format of errors that the client expects. On paths that both APIs have, its headers tell."""
    protocol = PROTOCOLS.get(request.scope["path"])
    if protocol is not None:
        return protocol.error_format
    if "anthropic-version" in request.headers:
        return anthropic_error
    return openai_error


def _error_response(request: Request, error: ApiError) -> Response:
    status, body = _error_format(request)(error)
    headers = {}
    if error.retry_after is not None:
        headers["retry-after"] = str(math.ceil(error.retry_after))
        headers["retry-after-ms"] = str(math.ceil(error.retry_after * 1000))
    if error.cause == "authentication":
        headers["www-authenticate"] = "Bearer"
    return Response(to_json(body), status, headers, media_type="application/json")


class _ErrorResponses:
    """Middleware that turns whatever a route raises into the protocol's own error."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        has_sent = False

        async def note_and_send(message: Message) -> None:
            nonlocal has_sent
            has_sent = True
            await send(message)

        try:
            await self.app(scope, receive, note_and_send)
        except (Exception, asyncio.CancelledError) as raised:
            # A request is cancelled when the server stops. Its task ends here either way.
            error = as_api_error(raised)
            if not has_sent:
                await _error_response(Request(scope), error)(scope, receive, send)


class _Routes:
    """The routes of one endpoint. Each admits its request first."""

    def __init__(self, backend: Backend, max_body_bytes: int, keep_alive_seconds: float) -> None:
        self._backend = backend
        self._max_body_bytes = max_body_bytes
        self._keep_alive_seconds = keep_alive_seconds
        self._store = ResponseStore()
        self._created = int(time.time())

    async def answer(self, protocol: Protocol, request: Request) -> Response:
        key = self._admit(request)
        body = Fields(await read_json(request, self._max_body_bytes))
        exchange = protocol.exchange(body, Caller(key, self._backend, self._store))
        return Relay(exchange, protocol.error_format, self._keep_alive_seconds)

    async def list_models(self, request: Request) -> Response:
        self._admit(request)
        model = self._model()
        page = {"object": "list", "data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
        return Response(to_json(page), media_type="application/json")

    async def show_model(self, request: Request) -> Response:
        self._admit(request)
        return Response(to_json(self._model()), media_type="application/json")

    async def unknown_route(self, request: Request, _: Exception) -> Response:
        self._admit(request)
        raise ApiError(
            "not_found",
            f"There is no {request.method} {request.scope['path']}. This endpoint has GET /v1/models, and POST "
            f"{', '.join(PROTOCOLS)}. OpenAI's base URL ends with /v1, and Anthropic's does not.",
        )

    def _admit(self, request: Request) -> str:
        key = key_of(request)
        self._backend.admit(key)
        return key

    def _model(self) -> dict[str, Any]:
        """Describe the model, with the fields of OpenAI's API and then those of Anthropic's."""
        name = self._backend.model_name()
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "rlhf",
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC).isoformat(),
            "lifecycle": "active",
        }


def make_app(
    backend: Backend, max_body_bytes: int = MAX_BODY_BYTES, keep_alive_seconds: float = KEEP_ALIVE_SECONDS
) -> FastAPI:
    """Build the application that answers every protocol with `backend`.

    A route that is added later has to call `backend.admit(key_of(request))` itself.
    """
    telemetry: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=telemetry)
    app.add_middleware(_ErrorResponses)

    routes = _Routes(backend, max_body_bytes, keep_alive_seconds)
    for path, protocol in PROTOCOLS.items():
        app.add_route(path, partial(routes.answer, protocol), methods=["POST"], name=path)
    app.add_route("/v1/models", routes.list_models, methods=["GET"])
    app.add_route("/v1/models/{name:path}", routes.show_model, methods=["GET"])
    app.add_exception_handler(404, routes.unknown_route)
    app.add_exception_handler(405, routes.unknown_route)
    return app
