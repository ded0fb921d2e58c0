"""Works out why a stage stopped, from what the nodes' monitors saw.

There is one `diagnose_` function for each way to stop: a worker dies, is told to end, raises an exception, or stalls.
"""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from ..errors import RunError
from .observations import NodeView, ProcessView, WorkerId

Cause = Literal[
    "host_oom", "device_oom", "killed", "crashed", "node_lost", "stalled", "error", "unknown",
    "device_fault", "network_fault", "engine_fault", "stopped",
]  # fmt: skip
Confidence = Literal["certain", "likely", "none"]
#: The monitors' last view of each worker.
WorkerViews = Mapping[WorkerId, ProcessView]

#: A node this full when a worker is killed makes memory the likely cause.
FULL_SHARE = 0.92
#: The seconds before a worker's death in which a full node counts.
RECENT_SECONDS = 10

_USE_LESS = "Lower micro_batch_tokens, turn on gradient_checkpointing, raise zero_stage over more workers, or use LoRA"
REMEDIES: dict[Cause, str] = {
    "host_oom": f"{_USE_LESS}; or free memory on the node. Offloading adds to host memory. `rlhf plan` tests a change.",
    "device_oom": f"{_USE_LESS}; or offload the optimizer. `rlhf plan` tests a change.",
    "killed": "Find what sent the signal: a person, a job scheduler's limit or a preemption. A new run resumes.",
    "crashed": "The fault is in native code: see the stack, and check the drivers and library versions.",
    "node_lost": "Bring the node back or replace it. A new run resumes from the last checkpoint.",
    "stalled": "Look at that rank's stack, its node and its network. If the work is only slow, raise stall_seconds.",
    "device_fault": "Look for Xid errors in that node's `dmesg`, and take the GPU out of service if they recur.",
    "network_fault": "Run `rlhf check` with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME, the links and /dev/shm.",
    "engine_fault": "The stage's log has the engine's own error. If it recurs, lower roles.sampler.memory_share.",
    "stopped": "Run the same command again. It goes on from the last checkpoint.",
    "error": "Mend what the message names, then run again.",
    "unknown": "Read the stage's log and the node's system log. A new run resumes from the last checkpoint.",
}

#: The signal behind each message of Python's fault handler, by the message's start.
_FATAL_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
#: Matches the stack of a rank that waits in a collective operation.
_COLLECTIVE = re.compile(r"distributed_c10d|deepspeed/comm/")
_HOST_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc|^MemoryError")
_DEVICE_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|ALLOC_FAILED")
#: NCCL says this some lines below its "unhandled cuda error".
_NCCL_OUT_OF_MEMORY = "Cuda failure 2 'out of memory'"
_BROKEN_LINK = re.compile(
    r"gloo/transport.*(Read error|Connection closed|Socket (unexpectedly )?closed|writev)"
    r"|NCCL.*remote process exited|^DistNetworkError"
)


@dataclass(frozen=True)
class _TransientFault:
    """A fault of the hardware or of vLLM's processes, which a restart can cure."""

    cause: Cause
    #: What happened to the worker, as the rest of a sentence about it.
    description: str
    #: Matches the summary of the exception.
    pattern: str


#: A device-side assert is a bug, so it is not among these.
_TRANSIENT_FAULTS = [
    _TransientFault(
        "device_fault",
        "met a fault of its GPU",
        r"ECC error|launch failure|launch timed out|illegal (memory access|instruction)|NVLink error|fallen off the bus"
        r"|CUDA error: unknown error|busy or unavailable|CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
        r"|unhandled cuda error|ncclUnhandledCudaError",
    ),
    _TransientFault(
        "network_fault",
        "met a fault of NCCL",
        r"unhandled system error|nccl(System|Remote|Internal)Error|NCCL error.*internal (error|check)"
        r"|NCCL communicator was aborted|[Ww]atchdog caught collective operation timeout",
    ),
    _TransientFault(
        "engine_fault",
        "lost its vLLM engine",
        r"Executor failed|EngineDeadError|^(RuntimeError: cancelled|CancelledError)|RPC call to \w+ timed out"
        r"|Worker proc\w* .*died unexpectedly",
    ),
]


@dataclass(frozen=True)
class Diagnosis:
    """Why a stage stopped, with the evidence and what to do about it."""

    cause: Cause
    confidence: Confidence
    summary: str
    evidence: list[str] = field(default_factory=list)
    remedy: str = ""
    #: The process that failed, where that is known.
    role: str | None = None
    rank: int | None = None
    node: str | None = None
    signal: str | None = None
    #: How far the stage had come.
    stage: str | None = None
    phase: str | None = None
    step: int | None = None
    #: Whether the stage went on to finish.
    recovered: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON, from which `Diagnosis(**fields)` makes the diagnosis again."""
        return asdict(self)

    def __str__(self) -> str:
        headline = self.summary
        if self.phase:
            headline += f" In phase '{self.phase}', after step {self.step}."

        cause = f"Cause: {self.cause}"
        if self.confidence == "likely":
            cause += " (likely)"

        bullets = [_as_bullet(item) for item in self.evidence]
        return "\n".join([headline, cause, *bullets, f"What to do: {self.remedy}"])


def _as_bullet(text: str) -> str:
    """Indent a text of one or more lines, and put a dash before the first."""
    return textwrap.indent(text, "    ").replace("    ", "  - ", 1)


class StageFailure(RunError):
    """The error of a stage that has stopped for a diagnosed cause."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


def make_diagnosis(
    cause: Cause,
    summary: str,
    evidence: list[str],
    worker: WorkerId | None = None,
    *,
    confidence: Confidence = "certain",
    role: str | None = None,
    signal: str | None = None,
) -> Diagnosis:
    """Build a diagnosis with its cause's usual remedy. Give the `worker` that failed, or another process's `role`."""
    diagnosis = Diagnosis(cause, confidence, summary, evidence, REMEDIES[cause], role=role, signal=signal)
    if worker is None:
        return diagnosis
    return replace(diagnosis, role=worker.role, rank=worker.rank, node=worker.node)


def gib_text(size: float) -> str:
    """Write a number of bytes in GiB, such as `1.5 GiB`."""
    return f"{size / 2**30:.1f} GiB"


def diagnose_death(
    worker: WorkerId, views: WorkerViews, node: NodeView | None, ray_says: str, node_alive: bool
) -> Diagnosis:
    """Explain why a worker died. `node` is its monitor's last view, and `ray_says` is Ray's own message.

    Pass the first worker that died, since the others often die of that.
    """
    view = views.get(worker)
    evidence = []
    if view:
        evidence.append(f"Its last activity: {view.activity}")
    if node:
        evidence += _memory_evidence(node, views, worker.node)

    if not node_alive:
        return make_diagnosis("node_lost", f"The node of {worker} left the cluster.", evidence, worker)

    if re.search(r"running low on memory|memory usage threshold", ray_says):
        evidence.insert(0, f"Ray says: {_memory_usage_in(ray_says)}")
        summary = f"Ray killed {worker} because its node ran low on memory. Ray's choice is not always the largest."
        return make_diagnosis("host_oom", summary, evidence, worker, signal="SIGKILL")

    if view is None or node is None or view.state != "dead":
        evidence.append(f"Ray says: {ray_says[:300]}")
        return make_diagnosis("unknown", f"Contact with {worker} was lost.", evidence, worker, confidence="none")

    fatal_error = re.search(r"Fatal Python error: (.*)", view.stacks)
    if fatal_error:
        message = fatal_error[1]
        signal = _fatal_signal(message)
        evidence.insert(0, f"{fatal_error[0]}\n{_main_stack(view.stacks)}")
        return make_diagnosis("crashed", f"{worker} crashed with {signal or message}.", evidence, worker, signal=signal)

    if view.notice:
        return _told_to_end(worker, view.notice, evidence)
    if "received a SIGTERM" in ray_says:
        return _told_to_end(worker, "SIGTERM", evidence)

    if ray_says and "connection error code" not in ray_says:
        on_one_line = " ".join(ray_says.split())
        evidence.append(f"Ray says: {on_one_line[-300:]}")
        return make_diagnosis(
            "unknown", f"{worker} ended, and left no sign of why.", evidence, worker, confidence="none"
        )

    return _diagnose_sigkill(worker, view, node, evidence)


def _diagnose_sigkill(worker: WorkerId, view: ProcessView, node: NodeView, evidence: list[str]) -> Diagnosis:
    """Decide whether a worker that vanished without a trace was killed by the kernel for lack of memory."""
    evidence = ["It left no stack and no exit message, which is how SIGKILL ends a process", *evidence]

    died_at = view.died_at or node.time
    recent_usage = [used for time, used in node.history if time > died_at - RECENT_SECONDS]
    was_full = max(recent_usage, default=0) >= FULL_SHARE * node.limit_bytes

    # The host's counter includes other containers' kills, so it can only rule memory out.
    cgroup_counted_a_kill = bool(node.oom_kills.get("cgroup"))
    host_counted_no_kill = node.oom_kills.get("host") == 0

    if cgroup_counted_a_kill or (was_full and not host_counted_no_kill):
        confidence: Confidence = "certain" if cgroup_counted_a_kill and was_full else "likely"
        summary = f"The kernel killed {worker} for lack of memory."
        return make_diagnosis("host_oom", summary, evidence, worker, signal="SIGKILL", confidence=confidence)

    summary = f"{worker} was killed, and nothing points to a lack of memory."
    return make_diagnosis("killed", summary, evidence, worker, signal="SIGKILL", confidence="likely")


def diagnose_notice(views: WorkerViews) -> Diagnosis | None:
    """Name a worker that has been told to end and still runs. Return None if there is none."""
    for worker, view in views.items():
        if view.notice and view.state != "dead":
            return _told_to_end(worker, view.notice, [])
    return None


def _told_to_end(worker: WorkerId, signal: str, evidence: list[str]) -> Diagnosis:
    return make_diagnosis("killed", f"{worker} was told to end, by {signal}.", evidence, worker, signal=signal)


def is_broken_link(summary: str) -> bool:
    """Check whether an exception says only that another rank could not be reached."""
    return bool(_BROKEN_LINK.search(summary))


def diagnose_exception(
    worker: WorkerId, summary: str, traceback: str, views: WorkerViews, node: NodeView | None
) -> Diagnosis:
    """Classify a worker's exception: a broken link, a lack of memory, a transient fault, or else a plain error."""
    last_lines = traceback.strip().splitlines()[-8:]
    evidence = ["\n".join(last_lines)]

    if is_broken_link(summary):
        lost = f"{worker} lost its connection to another rank, though every worker is still there."
        diagnosis = make_diagnosis("unknown", lost, evidence, worker, confidence="none")
        remedy = "Check the network between the nodes. A new run resumes from the last checkpoint."
        return replace(diagnosis, remedy=remedy)

    cause: Cause
    if _HOST_OUT_OF_MEMORY.search(summary):
        cause = "host_oom"
        if node:
            evidence += _memory_evidence(node, views, worker.node)
    elif _DEVICE_OUT_OF_MEMORY.search(summary) or _NCCL_OUT_OF_MEMORY in traceback:
        cause = "device_oom"
    else:
        for fault in _TRANSIENT_FAULTS:
            if re.search(fault.pattern, summary):
                return make_diagnosis(fault.cause, f"{worker} {fault.description}: {summary}", evidence, worker)
        cause = "error"
    return with_disk_remedy(make_diagnosis(cause, f"{worker} failed: {summary}", evidence, worker))


def with_disk_remedy(diagnosis: Diagnosis) -> Diagnosis:
    """Replace the remedy of a diagnosis whose error is the system's one for a full disk."""
    if "No space left on device" not in diagnosis.summary:
        return diagnosis
    return replace(diagnosis, remedy="The disk is full. Free some space, or move `store`; a new run resumes.")


def diagnose_stall(seconds: float, views: WorkerViews) -> Diagnosis:
    """Name the rank that the others wait for: one that is stopped, or else one that is outside their collective."""
    summary = f"No worker has made progress for {seconds:.0f} s."
    busy = {worker: view for worker, view in views.items() if view.activity != "idle" or view.state == "stopped"}
    if not busy:
        return make_diagnosis("stalled", summary, [], confidence="likely")

    evidence = []
    for worker, view in busy.items():
        description = f"{worker} is {view.state}, at: {view.activity}\n{_main_stack(view.stacks)}"
        evidence.append(description.rstrip())

    def furthest_behind(workers: list[WorkerId]) -> WorkerId:
        return min(workers, key=lambda worker: busy[worker].beats)

    stopped = [worker for worker, view in busy.items() if view.state == "stopped"]
    if stopped:
        suspect = furthest_behind(stopped)
        summary += f" The run waits for {suspect}, which is stopped."
        return make_diagnosis("stalled", summary, evidence, suspect, signal="SIGSTOP")

    outside_collective = [worker for worker, view in busy.items() if not _is_in_collective(view)]
    suspect = furthest_behind(outside_collective or list(busy))
    summary += f" The run waits for {suspect}."
    return make_diagnosis("stalled", summary, evidence, suspect, confidence="likely")


def _is_in_collective(view: ProcessView) -> bool:
    return bool(_COLLECTIVE.search(_main_stack(view.stacks, frames=3)))


def _fatal_signal(message: str) -> str | None:
    """Return the name of the signal that a message of Python's fault handler stands for, if it is a known one."""
    for start, signal in _FATAL_SIGNALS.items():
        if message.startswith(start):
            return signal
    return None


def _memory_usage_in(ray_says: str) -> str:
    """Cut Ray's long message about a kill for memory down to the node's usage."""
    usage = re.search(r"Memory on the node.*?threshold of [\d.]*\d", ray_says, re.DOTALL)
    excerpt = usage[0] if usage else ray_says[:300]
    return re.sub(r"\(IP.*?was ", "was ", excerpt)


def _memory_evidence(node: NodeView, views: WorkerViews, node_id: str) -> list[str]:
    """Describe a node's memory: how it filled, which workers held it, and whether the kernel killed for it."""
    # Take about six evenly spaced samples, counting back from the last.
    stride = max(1, len(node.history) // 6)
    samples = reversed(node.history[::-stride])
    history = ", ".join(f"{gib_text(used)} at {time - node.time:+.0f} s" for time, used in samples)

    holders = [(view.memory_bytes, str(worker)) for worker, view in views.items() if worker.node == node_id]
    largest_holders = sorted(holders, reverse=True)[:8]
    held_by = ", ".join(f"{name} {gib_text(size)}" for size, name in largest_holders)

    kills = ", ".join(f"{count} counted for the {source}" for source, count in node.oom_kills.items())
    return [
        f"Memory in use on {node.address}, of {gib_text(node.limit_bytes)}: {history}",
        f"Held by: {held_by}",
        f"Kernel kills for memory since the stage began: {kills or 'this node has no counter'}",
    ]


def _main_stack(stacks: str, frames: int = 10) -> str:
    """Return the top frames of the thread that runs the worker's methods, from the last of its stack dumps."""
    threads = re.split(r"\n(?=Thread 0x|Current thread 0x)", stacks)
    main_threads = [thread for thread in threads if "actor.py" in thread]
    stack = main_threads[-1] if main_threads else stacks

    lines = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
    return "\n".join(lines[:frames])
