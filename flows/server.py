"""The Prefect server that a run reports to: the user's, or one of our own on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import prefect
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from rlhf_core.errors import InputError, RunError, first_line
from rlhf_core.runtime.process_setup import scratch_folder
from rlhf_core.runtime.processes import signal_if_killed
from rlhf_core.storage.journal import FOLDER

START_SECONDS = 300
USUAL_PORT = 4200


@dataclass(frozen=True)
class Server:
    """A Prefect server that this process has started."""

    url: str
    port: int
    process: subprocess.Popen[bytes]


@contextmanager
def start_server(listener: socket.socket, database: Path, log: Path, settings: Mapping[str, str]) -> Iterator[Server]:
    """Start a Prefect server on this socket. It ends with the block or with this process."""
    # A key in a run's parameters is refused only once it is in the database, whose files keep deleted text.
    database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    database.parent.chmod(0o700)
    environment = {
        **os.environ,
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT__SERVER_FINAL": "1",
        **settings,
    }
    with listener, log.open("ab") as output:
        host, port = listener.getsockname()
        if host == "0.0.0.0":
            host = "127.0.0.1"
        url = f"http://{host}:{port}/api"
        # By default any web page that the user opens could call the server, and so start runs.
        environment.setdefault("PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS", url.removesuffix("/api"))
        application = ["--factory", "prefect.server.api.server:create_app", "--fd", str(listener.fileno())]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "uvicorn", *application, "--log-level", "error"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    try:
        with signal_if_killed([process.pid], "TERM"):
            try:
                # The socket is already open, so this is answered as soon as the server is ready.
                httpx.get(f"{url}/health", timeout=START_SECONDS, trust_env=False).raise_for_status()
            except httpx.HTTPError:
                time.sleep(0.5)
                raise RunError(f"The Prefect server did not start. Its log is {log}.") from None
            yield Server(url, port, process)
    finally:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def private_server(log: Path) -> AbstractContextManager[Server]:
    """Start a Prefect server on loopback for one run.

    Prefect's own temporary server would get the terminal's Ctrl-C, outlive a kill and use the user's database.
    """
    database = scratch_folder() / "prefect" / f"{prefect.__version__}.db"
    return start_server(socket.create_server(("127.0.0.1", 0)), database, log, {"PREFECT__SERVER_EPHEMERAL": "1"})


def workspace_server(root: Path, host: str, port: int | None) -> AbstractContextManager[Server]:
    """Start a server with the UI, the scheduler and a database in the workspace. With no `port`, any will do."""
    try:
        listener = socket.create_server((host, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is not None:
            raise InputError(f"Cannot listen on {host}:{port} ({error.strerror}).") from None
        return workspace_server(root, host, 0)
    folder = root / FOLDER / "prefect"
    settings = {
        "PREFECT_UI_API_URL": "/api",  # so that it also works through a tunnel
        "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    return start_server(listener, folder / "prefect.db", folder / "server.log", settings)


def without_credentials(url: str) -> str:
    """Return the URL with no user or password, for messages."""
    return str(httpx.URL(url).copy_with(userinfo=None))


def configured_server() -> str | None:
    """Return the URL of the user's own server, if they have set one, after checking that it answers."""
    url = PREFECT_API_URL.value()
    if not url:
        return None
    with prefect.get_client(sync_client=True) as client:
        problem = client.api_healthcheck()
    if problem:
        shown = without_credentials(url)
        raise InputError(f"PREFECT_API_URL is {shown}, which does not answer ({first_line(problem)}).")
    return url


@contextmanager
def prefect_server(root: Path) -> Iterator[None]:
    """Provide a server for one run of a flow: the configured one, or else a private one."""
    if configured_server():
        yield
        return
    (root / FOLDER).mkdir(exist_ok=True)
    with private_server(root / FOLDER / "prefect.log") as server, temporary_settings({PREFECT_API_URL: server.url}):
        try:
            yield
        finally:  # what is still queued has to be sent while the server is there
            APILogWorker.drain_all(timeout=5)
            EventsWorker.drain_all(timeout=5)
