"""Serves the endpoint on loopback, from a thread beside the process's own work."""

import asyncio
import os
import resource
import socket
import threading
from typing import Self

import uvicorn
from fastapi import FastAPI

from ..errors import InputError

HOST = "127.0.0.1"
#: The connections that may wait to be accepted. The kernel lowers it to `net.core.somaxconn`.
BACKLOG = 4096
#: Far longer than clients keep an idle connection, so that the server never closes one just as it is used again.
IDLE_SECONDS = 3600
#: How long `close` lets open requests go on.
GRACE_SECONDS = 10
#: How long the requests that are then cancelled get to tell their clients and their backend.
_CANCEL_SECONDS = 2


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"The port must be between 0 and 65535, not {port}.")
    try:
        listener = socket.create_server((HOST, port), backlog=BACKLOG)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another.") from None
    # Connections inherit this, and asyncio does not set it on them. Without it, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024, as far as the process may."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class Server:
    """Runs an application in a daemon thread, and handles no signals. Clients can connect as soon as it is made."""

    def __init__(self, app: FastAPI, port: int = 0) -> None:
        _allow_many_connections()
        config = uvicorn.Config(
            app,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            ws="none",
        )
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._listener = _listen(port)
        #: The address, with no `/v1`.
        self.url = f"http://{HOST}:{self._listener.getsockname()[1]}"
        #: The event loop in which the backend is called. It is closed once the server is.
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="endpoint", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._uvicorn.serve([self._listener])
        cancelled = self._uvicorn.server_state.tasks
        if cancelled:
            await asyncio.wait(cancelled, timeout=_CANCEL_SECONDS)

    def close(self, grace_seconds: int = GRACE_SECONDS) -> None:
        """Stop taking requests and wait for the open ones. Those still open after `grace_seconds` get an error."""
        self._uvicorn.config.timeout_graceful_shutdown = grace_seconds
        self._uvicorn.should_exit = True
        self._thread.join(grace_seconds + 2 * _CANCEL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
