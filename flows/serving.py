"""Serves a workspace's deployments for `rlhf serve`: one run at a time, and through outages of the Prefect server."""

import asyncio
import signal
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import PrefectClient
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.logging.loggers import flow_run_logger
from prefect.runner import Runner
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, temporary_settings
from prefect.states import Cancelled, Crashed

from rlhf_core.errors import first_line
from rlhf_core.rounds.history import last_run
from rlhf_core.runtime.processes import descendants, end_processes
from rlhf_core.storage.journal import BusyError, workspace_lock
from rlhf_core.workspace.dvc.keeper import GRACE_SECONDS, is_keeper_alive, wait_for_keeper

from .deployments import Schedules, describe_schedules, make_deployments
from .run_lock import SKIPPED, STILL_SAVING, WAITING
from .server import configured_server, without_credentials, workspace_server

POLL_SECONDS = 2.0
UNREPORTED = "Its end did not reach the server. `rlhf status` shows what it did."


class WorkspaceServer(ExitStack):
    """The Prefect server that `rlhf serve` starts for a workspace when the user has none."""

    def __init__(self, root: Path, host: str, port: int | None) -> None:
        super().__init__()
        self.root = root
        self.host = host
        self.server = self.enter_context(workspace_server(root, host, port))

    def restart_if_dead(self) -> None:
        """Start the server again, on the same port, if its process has ended."""
        if self.server.process.poll() is not None:
            print("The Prefect server has died, and is started again.", flush=True)
            self.close()
            self.server = self.enter_context(workspace_server(self.root, self.host, self.server.port))


class Dispatcher:
    """Decides which of the due runs Prefect's runner starts, which wait, and which are skipped."""

    def __init__(self, runner: Runner, client: PrefectClient, deployment_ids: list[UUID]) -> None:
        self.runner = runner
        self.client = client
        self.deployment_ids = deployment_ids
        #: The runs that may have been started, and whose end the server has yet to confirm.
        self.open_runs: set[UUID] = set()
        #: The runs whose log already says that they wait their turn.
        self.waiting_runs: set[UUID] = set()

    async def poll(self) -> None:
        """Start a due run, unless one is under way. Manual runs wait their turn, and scheduled ones do not pile up."""
        is_idle = self.runner.has_slots_available()
        if is_idle:
            await self._close_ended_runs()

        due = await self.client.get_scheduled_flow_runs_for_deployments(self.deployment_ids, datetime.now(UTC))
        await self._skip_scheduled_runs(due, is_idle)

        if not is_idle:
            self._log_waiting_runs(due)
        elif due:
            self.open_runs.update(run.id for run in due)
            # The runner's own loop gives up after three failed polls, and ends the runs under way as it does.
            await self.runner._get_and_submit_flow_runs()

    async def _close_ended_runs(self) -> None:
        for run_id in list(self.open_runs):
            with suppress(ObjectNotFound):
                await self._close_run(run_id)
            self.open_runs.discard(run_id)

    async def _close_run(self, run_id: UUID) -> None:
        """Print how a run ended. If it ended in an outage and so would stay Running, give it a final state."""
        run = await self.client.read_flow_run(run_id)
        state = run.state
        if not state or state.is_scheduled():  # it was never started
            return

        if not state.is_final():
            state = Cancelled() if state.is_cancelling() else Crashed(message=UNREPORTED)
            await self.client.set_flow_run_state(run_id, state, force=True)
        print(f"Run {run.name}: {state.name}. {state.message or ''}", flush=True)

    async def _skip_scheduled_runs(self, due: list[Any], is_idle: bool) -> None:
        """Skip the scheduled runs that are due, but for the newest of each deployment if no run is under way."""
        scheduled = [run for run in due if run.auto_scheduled]
        scheduled.sort(key=lambda run: str(run.expected_start_time))

        if is_idle:
            newest_by_deployment = {run.deployment_id: run.id for run in scheduled}
            spared = self.open_runs | set(newest_by_deployment.values())
            reason = "A later run of the schedule is due."
        else:
            spared = self.open_runs
            reason = SKIPPED

        for run in scheduled:
            if run.id not in spared:
                await self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message=reason), force=True)

    def _log_waiting_runs(self, due: list[Any]) -> None:
        """Write in the log of each manual run, once, that it waits its turn."""
        manual = [run for run in due if not run.auto_scheduled]
        for run in manual:
            if run.id not in self.waiting_runs:
                flow_run_logger(run).info(WAITING)
        self.waiting_runs = {run.id for run in manual}


def _print_instructions(
    root: Path, name: str, deployments: list[RunnerDeployment], schedules: Schedules, server: WorkspaceServer | None
) -> None:
    api_url = without_credentials(PREFECT_API_URL.value())
    ui_url = api_url.removesuffix("/api") if server else without_credentials(PREFECT_UI_URL.value())
    print(f"The Prefect UI is at {ui_url}")
    print("Start a run there, or in another terminal:")
    print(f"  export PREFECT_API_URL={api_url}")
    for deployment in deployments:
        print(f"  prefect deployment run {deployment.flow_name}/{name}")

    sentences = [describe_schedules(schedules)]
    why_stopped = last_run(root).stopped
    if why_stopped:
        sentences.append(why_stopped)
    sentences.append("Ctrl-C stops serving.")
    print(" ".join(sentences), flush=True)


async def _poll_for_ever(dispatcher: Dispatcher, server: WorkspaceServer | None) -> None:
    """Poll until cancelled, with one warning for each outage of the server."""
    is_in_outage = False
    while True:
        try:
            if server:
                await asyncio.to_thread(server.restart_if_dead)
            await dispatcher.poll()
            is_in_outage = False
        except Exception as error:  # whatever the server does, a run under way has to go on
            if not is_in_outage:
                print(f"warning: Prefect does not answer ({first_line(error)}). Runs go on.", flush=True)
            is_in_outage = True
        await asyncio.sleep(POLL_SECONDS)


async def _serve_until_signal(
    root: Path, name: str, schedules: Schedules | None, server: WorkspaceServer | None
) -> None:
    runner = Runner(limit=1, prefetch_seconds=0, query_seconds=POLL_SECONDS, pause_on_shutdown=False)
    async with get_client() as client, runner:
        deployments, schedules = await make_deployments(client, root, name, schedules)
        deployment_ids = [await runner.aadd_deployment(deployment) for deployment in deployments]
        dispatcher = Dispatcher(runner, client, deployment_ids)
        _print_instructions(root, name, deployments, schedules, server)

        polling = asyncio.create_task(_poll_for_ever(dispatcher, server))
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signal_number, polling.cancel)
        with suppress(asyncio.CancelledError):
            await polling

        print("Stopping. The schedule is kept, and a run under way resumes when it is next started.", flush=True)
        with suppress(httpx.HTTPError, TimeoutError):
            await asyncio.wait_for(runner.cancel_all(), 2 * GRACE_SECONDS)


def _wait_for_last_save(root: Path) -> None:
    """Wait until a stage that has outlived its flow has saved, so that nothing is left running when `serve` ends."""
    with suppress(BusyError), workspace_lock(root, "run"):  # if it is busy, the stage is that of another command
        if is_keeper_alive(root):
            with suppress(OSError):  # the terminal may have hung up
                print(STILL_SAVING, flush=True)
            wait_for_keeper(root)


def serve(root: Path, name: str, schedules: Schedules | None, host: str, port: int | None) -> None:
    """Serve the deployments until a signal ends the command. Without a configured server, start one on `host`."""
    with ExitStack() as stack:
        stack.enter_context(workspace_lock(root, "serve"))
        stack.callback(lambda: end_processes(descendants(), GRACE_SECONDS))
        stack.callback(_wait_for_last_save, root)

        server = None
        if not configured_server():
            print("Starting a Prefect server.", flush=True)
            server = stack.enter_context(WorkspaceServer(root, host, port))
            stack.enter_context(temporary_settings({PREFECT_API_URL: server.server.url}))

        asyncio.run(_serve_until_signal(root, name, schedules, server))
