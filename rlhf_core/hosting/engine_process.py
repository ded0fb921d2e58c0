"""Runs an engine as a child process, so that its end frees all its memory, and explains that end if it is a fault."""

import asyncio
import os
import pickle
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from typing import Any

from ..config.files import Settings
from ..errors import RunError
from ..planner.measure.hardware import visible_devices
from ..runtime import signals
from ..runtime.host_memory import oom_kills
from ..runtime.process_setup import heap_variables
from ..runtime.processes import signal_if_killed
from ..storage.store import Store
from ..workers.specs import SamplerSpec
from .devices import Gpus
from .engine import Engine
from .engine_messages import LENGTH_BYTES, Add, Cancel, Load, frame
from .served_models import ServedModel

KEY_VARIABLE = "RLHF_HOST_TOKEN"
#: A loaded engine that is silent for this long has stalled, unless `stall_seconds` says otherwise.
STALL_SECONDS = 600.0
#: How long an engine may take to load, unless `stall_seconds` is more. It allows 140 GB at 40 MB a second.
LOAD_SECONDS = 3600.0
#: How long an engine may take to end by itself.
EXIT_SECONDS = 10.0
#: How much of the end of its output is kept in memory, and how many lines of that explain a fault.
OUTPUT_BYTES = 2**14
SHOWN_LINES = 20


def _variables(gpus: Gpus) -> dict[str, str]:
    """Return an engine's environment. Its processes meet on loopback, and it does not get the host's key."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    variables.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, VLLM_HOST_IP="127.0.0.1")
    variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in visible_devices() if gpu.uuid in gpus)
    if not gpus:
        variables.update(heap_variables())
    return variables


class EngineProcess(Engine):
    """An engine in a process group of its own. The group is killed when the host ends, however it ends."""

    def __init__(self, settings: Settings, model: ServedModel, gpus: Gpus) -> None:
        super().__init__(model, gpus)
        self.settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self._cleanup = ExitStack()
        #: The task that reads the socket, once the model is loaded.
        self._listening: asyncio.Task[None] | None = None
        self._output = b""
        self._earlier_oom_kills = oom_kills()

    async def load(self) -> None:
        """Start the process, and wait until it has loaded the model."""
        self.model.require_unchanged()
        await self._start()
        spec = SamplerSpec(Store(str(self.model.folder)), self.model.plan.role, self.model.plan.context_length)
        self._writer.write(frame(Load(spec, self.settings.params.precision)))
        seconds = max(LOAD_SECONDS, self.settings.cluster.stall_seconds or 0)
        try:
            error = await asyncio.wait_for(self._receive(), seconds)
        except TimeoutError:
            problem = f"{self.model.name} did not load in {seconds:g} seconds. If it needs longer, raise stall_seconds."
            raise RunError(f"{problem} {self._last_output()}") from None
        except (EOFError, ConnectionError):
            raise RunError(f"{self.model.name} did not load. {await self._explain_end()}") from None
        if error:
            raise error
        self._listening = asyncio.create_task(self._pass_on_outcomes())

    def send(self, message: Add | Cancel) -> None:
        """Send a message. The event loop writes it once the engine reads."""
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def stop(self) -> None:
        """Let the process end by itself, and then kill what is left of its group."""
        if self._process is None:
            return
        self.fail(self.failure or "It was stopped.")
        self._writer.close()
        if self._listening:  # an engine that is still loading does not notice the socket
            self._listening.cancel()
            await self._wait_for_exit()

        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()
        self._process = None
        self._cleanup.close()

    async def _start(self) -> None:
        variables = await asyncio.to_thread(_variables, self.gpus)
        own_end, engines_end = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=own_end)
        # A scheduler signals every process of a job, and the open requests still need the engine.
        with engines_end, signals.shielding_children():
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", f"{__package__}.engine_main", str(engines_end.fileno())),
                env=variables,
                pass_fds=[engines_end.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,
            )
        self._cleanup.enter_context(signal_if_killed([-self._process.pid], "KILL"))
        assert self._process.stdout
        self._reading_output = asyncio.create_task(self._keep_output(self._process.stdout))

    async def _keep_output(self, output: asyncio.StreamReader) -> None:
        while piece := await output.read(OUTPUT_BYTES):
            self._output = (self._output + piece)[-OUTPUT_BYTES:]

    async def _receive(self) -> Any:
        length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
        return pickle.loads(await self._reader.readexactly(length))

    async def _pass_on_outcomes(self) -> None:
        stall_seconds = self.settings.cluster.stall_seconds or STALL_SECONDS
        try:
            while True:
                async with asyncio.timeout(stall_seconds):
                    outcomes = await self._receive()
                for number, outcome in outcomes:
                    self.receive(number, outcome)
        except TimeoutError:
            self.fail(f"Its process gave no sign of life for {stall_seconds:g} seconds (stall_seconds).")
        except (EOFError, ConnectionError):
            self.fail(await self._explain_end())

    async def _wait_for_exit(self) -> int | None:
        assert self._process
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        return self._process.returncode

    async def _explain_end(self) -> str:
        """Say why the process has closed its socket."""
        status = await self._wait_for_exit()
        if status == -signal.SIGKILL and oom_kills() != self._earlier_oom_kills:
            return (
                "Its process was killed, most likely by the kernel for lack of memory. "
                "Lower roles.sampler.batch_size or --context-length."
            )
        if status == -signal.SIGKILL:
            return "Its process was killed by SIGKILL."

        ending = "failed"
        if status and status < 0:
            ending = f"was ended by {signal.Signals(-status).name}"
        return f"Its process {ending}. {self._last_output()}"

    def _last_output(self) -> str:
        lines = self._output.decode(errors="replace").splitlines()[-SHOWN_LINES:]
        return "\n  ".join(["Its last output was:", *lines])
