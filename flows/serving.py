"""`rlhf serve`: Prefect's runner, kept going through outages of the server, with one run at a time."""

import asyncio
import signal
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import PrefectClient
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

from .deployments import Schedules, describe, make_deployments
from .run_lock import SKIPPED, STILL_SAVING, WAITING
from .server import configured_server, without_credentials, workspace_server

POLL_SECONDS = 2.0
UNREPORTED = "Its end did not reach the server. `rlhf status` shows what it did."


class OwnServer(ExitStack):
    """The workspace's server, started again on the same port whenever it has died."""

    def __init__(self, root: Path, host: str, port: int | None) -> None:
        super().__init__()
        self.root, self.host = root, host
        self.server = self.enter_context(workspace_server(root, host, port))

    def revive(self) -> None:
        if self.server.process.poll() is not None:
            print("The Prefect server has died, and is started again.", flush=True)
            self.close()
            self.server = self.enter_context(workspace_server(self.root, self.host, self.server.port))


class Dispatcher:
    def __init__(self, runner: Runner, client: PrefectClient, deployments: list[UUID]) -> None:
        self.runner, self.client, self.deployments = runner, client, deployments
        #: The runs that may have been started, and whose end the server has yet to confirm.
        self.open: set[UUID] = set()
        #: The runs whose log says that they wait their turn.
        self.told: set[UUID] = set()

    async def _close_ended(self) -> None:
        """Print how each run ended, and give a final state to one that ended in an outage and would stay Running."""
        for identifier in list(self.open):
            with suppress(ObjectNotFound):
                run = await self.client.read_flow_run(identifier)
                if (state := run.state) and not state.is_scheduled():
                    if not state.is_final():
                        state = Cancelled() if state.is_cancelling() else Crashed(message=UNREPORTED)
                        await self.client.set_flow_run_state(identifier, state, force=True)
                    print(f"Run {run.name}: {state.name}. {state.message or ''}", flush=True)
            self.open.discard(identifier)

    async def poll(self) -> None:
        """Start a due run if idle. Manual runs wait their turn. Of scheduled ones only the newest starts, if idle."""
        if idle := self.runner.has_slots_available():
            await self._close_ended()
        due = await self.client.get_scheduled_flow_runs_for_deployments(self.deployments, datetime.now(UTC))
        ticks = sorted((run for run in due if run.auto_scheduled), key=lambda run: str(run.expected_start_time))
        newest = {run.deployment_id: run.id for run in ticks} if idle else {}
        for run in ticks:
            if run.id not in self.open and newest.get(run.deployment_id) != run.id:
                reason = "A later run of the schedule is due." if idle else SKIPPED
                await self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message=reason), force=True)
        if not idle:
            queued = [run for run in due if not run.auto_scheduled]
            for run in queued:
                if run.id not in self.told:
                    flow_run_logger(run).info(WAITING)
            self.told = {run.id for run in queued}
        if idle and due:
            self.open.update(run.id for run in due)
            # The runner's own loop gives up after three failed polls, and ends the runs under way as it does.
            await self.runner._get_and_submit_flow_runs()


async def _serve(root: Path, name: str, schedules: Schedules | None, own: OwnServer | None) -> None:
    runner = Runner(limit=1, prefetch_seconds=0, query_seconds=POLL_SECONDS, pause_on_shutdown=False)
    async with get_client() as client, runner:
        deployments, schedules = await make_deployments(client, root, name, schedules)
        dispatcher = Dispatcher(runner, client, [await runner.aadd_deployment(each) for each in deployments])
        api = without_credentials(PREFECT_API_URL.value())
        ui = api.removesuffix("/api") if own else without_credentials(PREFECT_UI_URL.value())
        print(f"The Prefect UI is at {ui}")
        print("Start a run there, or in another terminal:", f"  export PREFECT_API_URL={api}", sep="\n")
        print(*(f"  prefect deployment run {each.flow_name}/{name}" for each in deployments), sep="\n")
        print(describe(schedules), *filter(None, [last_run(root).stopped]), "Ctrl-C stops serving.", flush=True)

        async def poll_for_ever() -> None:
            answered = True
            while True:
                try:
                    if own:
                        await asyncio.to_thread(own.revive)
                    await dispatcher.poll()
                    answered = True
                except Exception as error:  # whatever the server does, a run under way has to go on
                    if answered:
                        print(f"warning: Prefect does not answer ({first_line(error)}). Runs go on.", flush=True)
                    answered = False
                await asyncio.sleep(POLL_SECONDS)

        polling = asyncio.create_task(poll_for_ever())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, polling.cancel)
        with suppress(asyncio.CancelledError):
            await polling
        print("Stopping. The schedule is kept, and a run under way resumes when it is next started.", flush=True)
        with suppress(httpx.HTTPError, TimeoutError):
            await asyncio.wait_for(runner.cancel_all(), 2 * GRACE_SECONDS)


def _wait_for_last_save(root: Path) -> None:
    """Stay until a stage that has outlived its flow has saved, so that nothing is left running when `serve` ends."""
    with suppress(BusyError), workspace_lock(root, "run"):  # if it is busy, the stage is that of another command
        if is_keeper_alive(root):
            with suppress(OSError):  # the terminal may have hung up
                print(STILL_SAVING, flush=True)
            wait_for_keeper(root)


def serve(root: Path, name: str, schedules: Schedules | None, host: str, port: int | None) -> None:
    with ExitStack() as stack:
        stack.enter_context(workspace_lock(root, "serve"))
        stack.callback(lambda: end_processes(descendants(), GRACE_SECONDS))
        stack.callback(_wait_for_last_save, root)
        own = None
        if not configured_server():
            print("Starting a Prefect server.", flush=True)
            own = stack.enter_context(OwnServer(root, host, port))
            stack.enter_context(temporary_settings({PREFECT_API_URL: own.server.url}))
        asyncio.run(_serve(root, name, schedules, own))
