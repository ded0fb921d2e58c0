"""Speaks the protocol of an OpenEnv server: `reset`, `step` and `close` over the WebSocket at /ws.

Each connection is a session, with an environment of its own on the server. Every message gets one answer.
"""

import json
import logging
import random
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ..errors import first_line
from .server_access import MAX_MESSAGE_BYTES, Secrets, shown_url
from .tool_servers import ServerFailed
from .tools import describe_problems

#: Only connecting and closing have limits of their own. `episode_timeout_seconds` limits the calls.
CONNECT_SECONDS = 30.0
CLOSE_SECONDS = 5.0
#: The first and the longest pause before a full server is asked again.
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 2.0

#: Reading the certificates is slow, so it is done before the episodes are forked.
_TLS = httpx.create_ssl_context()
#: At a lower level, `websockets` would log the headers.
_LOGGER = logging.getLogger(__name__)
_LOGGER.setLevel(logging.WARNING)


class InvalidAction(ValueError):
    """The server has refused an action that does not fit its schema. The session goes on."""


class _ServerIsFull(Exception):
    """The server is at its limit of sessions, which is the message."""


@dataclass(frozen=True)
class Outcome:
    """The server's answer to `reset` or `step`."""

    observation: dict[str, Any]
    reward: float | None
    done: bool


class OpenEnvSession:
    """One episode on an OpenEnv server. Any failure of the server is a `ServerFailed`."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.name = f"OpenEnv server {shown_url('OpenEnv server', url, ('http', 'https', 'ws', 'wss'))}"
        self._secrets = Secrets(self.name)
        self._headers = self._secrets.filled_headers(headers)
        self._url = urlsplit(url)
        self._resources = ExitStack()
        self._socket: ClientConnection

    def action_schema(self) -> dict[str, Any]:
        """Return the JSON schema of the server's actions."""
        url = self._address("http", "/schema")
        try:
            response = httpx.get(url, headers=self._headers, timeout=CONNECT_SECONDS, verify=_TLS)
        except httpx.HTTPError as error:
            raise self._failure(f"could not be reached ({first_line(error)})") from None

        with suppress(ValueError, KeyError, TypeError):
            return dict(self._secrets.hide_within(response.json()["action"]))
        raise self._failure(f"did not describe its actions at /schema (HTTP {response.status_code})")

    def reset(self, arguments: Mapping[str, Any], wait_seconds: float) -> Outcome:
        """Open the session and start an episode. Wait at most this long for a full server to free a session."""
        deadline = time.monotonic() + wait_seconds
        pause = FIRST_PAUSE_SECONDS
        while True:
            self._connect()
            try:
                return self._exchange("reset", arguments)
            except InvalidAction as error:
                raise self._failure(f"refused the arguments of `reset` ({error})") from None
            except _ServerIsFull as limit:
                self.close()
                if time.monotonic() >= deadline:
                    raise self._failure(
                        f"had no free session for {wait_seconds:g} seconds, and its limit is {limit}. "
                        "Raise its max_concurrent_envs, or lower roles.sampler.batch_size"
                    ) from None

            # The seeded generator is the user's, and gives all episodes of a prompt the same pauses.
            time.sleep(random.SystemRandom().uniform(0, pause))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def step(self, action: Mapping[str, Any]) -> Outcome:
        """Take an action. Raises `InvalidAction` if the server does not accept it."""
        return self._exchange("step", action)

    def close(self) -> None:
        """End the session. The server hangs up once it has freed the session, so the next episode finds room."""
        with self._resources, suppress(WebSocketException, OSError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(CLOSE_SECONDS)

    def _address(self, scheme: str, route: str) -> str:
        if self._url.scheme in ("https", "wss"):
            scheme += "s"
        base = self._url.path.rstrip("/").removesuffix("/ws")
        return self._url._replace(scheme=scheme, path=base + route, fragment="").geturl()

    def _connect(self) -> None:
        url = self._address("ws", "/ws")
        try:
            connection = connect(
                url,
                ssl=_TLS if url.startswith("wss") else None,
                additional_headers=self._headers,
                open_timeout=CONNECT_SECONDS,
                close_timeout=CLOSE_SECONDS,
                ping_interval=None,  # a server in a long step may not answer a ping
                max_size=MAX_MESSAGE_BYTES,
                logger=_LOGGER,
            )
            self._socket = self._resources.enter_context(connection)
        except (WebSocketException, OSError) as error:
            raise self._failure(f"could not be reached ({first_line(error)})") from None

    def _exchange(self, kind: str, data: Mapping[str, Any]) -> Outcome:
        """Send one message, and read its answer."""
        # A server that cannot open a session says why and hangs up at once. Its message can still be read.
        with suppress(ConnectionClosed):
            self._socket.send(json.dumps({"type": kind, "data": data}))
        try:
            text = self._socket.recv()
        except ConnectionClosed as error:
            raise self._failure(f"hung up in `{kind}` ({error})") from None

        try:
            answer = self._secrets.hide_within(json.loads(text))
        except ValueError:
            answer = None
        match answer:
            case {"type": "observation", "data": {"observation": dict(observation)} as result}:
                return Outcome(observation, result.get("reward"), bool(result.get("done")))
            case {"type": "error", "data": dict(report)}:
                raise self._error(kind, report)
        raise self._failure(f"answered `{kind}` with something that is neither an observation nor an error")

    def _error(self, kind: str, report: dict[str, Any]) -> Exception:
        """Return the exception for an error that the server reports."""
        code = report.get("code")
        if code == "CAPACITY_REACHED":
            return _ServerIsFull(report.get("max_sessions"))
        if code == "VALIDATION_ERROR":
            return InvalidAction(describe_problems(report.get("errors") or ()) or report.get("message"))
        return self._failure(f"failed in `{kind}` ({code}: {report.get('message')})")

    def _failure(self, what: str) -> ServerFailed:
        return ServerFailed(self._secrets.hide(f"The {self.name} {what}."))
