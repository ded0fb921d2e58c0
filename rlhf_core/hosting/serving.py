"""Runs a host from start to end: it opens the model, listens, and finishes the open requests when told to stop."""

import asyncio
import os
import secrets
from collections.abc import Coroutine, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request

from ..cluster.turns import name_job
from ..config.files import Settings, build_settings, load_settings
from ..endpoint.app import key_of, make_app
from ..endpoint.chat import ApiError, Backend
from ..endpoint.server import Server
from ..errors import InputError
from ..planner.plan import size_text
from ..runtime import signals
from ..runtime.events import Reporter
from ..runtime.process_setup import scratch_folder
from ..storage.journal import FOLDER
from ..workers import device
from ..workers.remote_sampler import sampler_engine
from ..workspace.generating import settings_folder
from ..workspace.scaffold import find_workspace
from .backend import HostBackend
from .champion import ChampionReader
from .devices import Devices, Gpus
from .engine_process import KEY_VARIABLE, EngineProcess
from .limits import Limits
from .recording import Recorder, add_feedback_route
from .served_models import ModelOpener, ServedModel, own_folder
from .supervisor import Following, Supervisor

#: The name that has a host follow the champion.
CHAMPION = "champion"

T = TypeVar("T")


def _settings(root: Path | None, changes: Mapping[str, Any]) -> Settings:
    """Return the settings in `root` or else the defaults, with the sampler's engine chosen as training chooses it."""
    settings = load_settings(root, changes) if root else build_settings(changes)
    engine = sampler_engine(settings.cluster.roles.sampler)
    return Settings(settings.params, settings.cluster.with_roles({"sampler": {"engine": engine}}))


def _given_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} may hold only printable ASCII characters, since clients send it in a header.")
    return key


def _open_champion(root: Path, opener: ModelOpener, report: Reporter) -> tuple[ServedModel, Following]:
    reader = ChampionReader(root)
    champion = reader.read()
    if champion.md5 is None:
        if not (root / "models/sft/config.json").exists():
            raise InputError("There is no champion yet. `rlhf run sft` trains the first, or name a MODEL to serve.")
        report.note("No round has promoted a model yet, so the champion is the SFT model.")
    open_champion = partial(opener.open_champion, root)
    return open_champion(champion), Following(reader.read, open_champion, champion)


def _refuse_feedback(app: FastAPI, backend: Backend) -> None:
    @app.post("/v1/feedback")
    async def feedback(request: Request) -> None:
        backend.admit(key_of(request))
        raise ApiError("not_found", "This host records nothing, so it takes no feedback. Start it with --record.")


def _say_what_jobs_get(opener: ModelOpener, model: ServedModel, report: Reporter) -> None:
    """Say what the host leaves of this machine's GPUs for training."""
    needs = model.plan.needs
    node = opener.node
    if needs.gpus < node.gpus:
        report.note(f"The host keeps {needs.gpus} of {node.gpus} GPUs. Jobs on this machine are planned for the rest.")
    elif needs.gpus:
        left = size_text(max(0, node.gpu_memory - needs.gpu_bytes))
        report.warn(f"The host is on every GPU. A job on this machine gets {left} of each, or is refused.")


async def _as_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    return asyncio.create_task(coroutine)


def _run_until_stopped(server: Server, supervisor: Supervisor, gpus: Gpus, grace_seconds: float) -> None:
    """Run the supervisor in the server's loop. After a signal, the open requests get `grace_seconds` to end."""

    def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, server.loop).result()

    def announce() -> None:
        supervisor.report.note("Finishing the open requests. Ctrl-C again ends them.")

    running = wait_for(_as_task(supervisor.run(gpus)))
    try:
        with suppress(KeyboardInterrupt), signals.grace(grace_seconds, announce):
            try:
                wait_for(asyncio.wait([running]))
            except KeyboardInterrupt:
                wait_for(supervisor.backend.close())
    finally:
        server.loop.call_soon_threadsafe(running.cancel)
        wait_for(asyncio.wait([running]))
    if not running.cancelled():
        running.result()


def host(
    here: Path, name: str, port: int, records: bool, limits: Limits, changes: Mapping[str, Any], report: Reporter
) -> None:
    """Serve the model that `name` means, until a signal comes. The name `CHAMPION` follows the champion."""
    root = settings_folder(here)
    if name == CHAMPION or records:
        root = find_workspace(here)
    settings = _settings(root, changes)
    given_key = _given_key()
    key = given_key or secrets.token_urlsafe(32)

    with ExitStack() as cleanup:
        devices = Devices(name_job("rlhf host", root or here), device.gpu_count(), report)
        cleanup.callback(devices.close)
        hosts_folder = root / FOLDER / "hosts" if root else scratch_folder() / "hosts"
        folder = cleanup.enter_context(own_folder(hosts_folder))
        opener = ModelOpener(here, folder, settings, devices.idle_node(), limits.context_length)

        following = None
        if root and name == CHAMPION:
            model, following = _open_champion(root, opener, report)
        else:
            model = opener.open(name)

        backend = HostBackend(key, limits, model)
        app = make_app(backend, round(limits.max_body_mib * 2**20))
        if root and records:
            recorder = Recorder(root)
            cleanup.callback(recorder.close)
            backend.record = recorder.record
            add_feedback_route(app, backend, recorder)
        else:
            _refuse_feedback(app, backend)

        server = cleanup.enter_context(Server(app, port))
        report.note(f"OpenAI's clients connect to {server.url}/v1, and Anthropic's to {server.url}")
        if not given_key:
            report.note(f"The API key is {key}\nSet {KEY_VARIABLE} to choose one that lasts.")
        gpus = devices.wait_for(model.plan.needs)
        _say_what_jobs_get(opener, model, report)

        cluster = settings.cluster
        make_engine = partial(EngineProcess, settings)
        supervisor = Supervisor(backend, make_engine, devices, report, cluster.max_restarts, following)
        _run_until_stopped(server, supervisor, gpus, cluster.stop_grace_seconds)
