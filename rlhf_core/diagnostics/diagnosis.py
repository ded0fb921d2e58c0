"""Why a stage stopped, from what the monitors saw."""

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

#: A node this full when a worker is killed makes memory the likely cause.
FULL_SHARE = 0.92

_LESS = "Lower micro_batch_tokens, turn on gradient_checkpointing, raise zero_stage over more workers, or use LoRA"
REMEDIES: dict[Cause, str] = {
    "host_oom": f"{_LESS}; or free memory on the node. Offloading adds to host memory. `rlhf plan` tests a change.",
    "device_oom": f"{_LESS}; or offload the optimizer. `rlhf plan` tests a change.",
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
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_COLLECTIVE = re.compile(r"distributed_c10d|deepspeed/comm/")
#: NCCL says this some lines below its "unhandled cuda error".
_NCCL_OUT_OF_MEMORY = "Cuda failure 2 'out of memory'"
_BROKEN_LINK = re.compile(
    r"gloo/transport.*(Read error|Connection closed|Socket (unexpectedly )?closed|writev)"
    r"|NCCL.*remote process exited|^DistNetworkError"
)
#: Faults of the hardware or of vLLM's processes, which a restart can cure. A device-side assert is a bug, and is none.
_PASSING_FAULTS: list[tuple[Cause, str, str]] = [
    (
        "device_fault",
        "met a fault of its GPU",
        r"ECC error|launch failure|launch timed out|illegal (memory access|instruction)|NVLink error|fallen off the bus"
        r"|CUDA error: unknown error|busy or unavailable|CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
        r"|unhandled cuda error|ncclUnhandledCudaError",
    ),
    (
        "network_fault",
        "met a fault of NCCL",
        r"unhandled system error|nccl(System|Remote|Internal)Error|NCCL error.*internal (error|check)"
        r"|NCCL communicator was aborted|[Ww]atchdog caught collective operation timeout",
    ),
    (
        "engine_fault",
        "lost its vLLM engine",
        r"Executor failed|EngineDeadError|^(RuntimeError: cancelled|CancelledError)|RPC call to \w+ timed out"
        r"|Worker proc\w* .*died unexpectedly",
    ),
]


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    confidence: Literal["certain", "likely", "none"]
    summary: str
    evidence: list[str] = field(default_factory=list)
    remedy: str = ""
    role: str | None = None
    rank: int | None = None
    node: str | None = None
    signal: str | None = None
    stage: str | None = None
    phase: str | None = None
    step: int | None = None
    #: Whether the stage went on to finish.
    recovered: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        place = f" In phase '{self.phase}', after step {self.step}." if self.phase else ""
        lines = [f"{self.summary}{place}", f"Cause: {self.cause}" + " (likely)" * (self.confidence == "likely")]
        lines += [textwrap.indent(item, "    ").replace("    ", "  - ", 1) for item in self.evidence]
        return "\n".join([*lines, f"What to do: {self.remedy}"])


class StageFailure(RunError):
    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


def make(cause: Cause, summary: str, evidence: list[str], worker: WorkerId | None = None, **more: Any) -> Diagnosis:
    diagnosis = Diagnosis(cause, more.pop("confidence", "certain"), summary, evidence, REMEDIES[cause], **more)
    return replace(diagnosis, role=worker.role, rank=worker.rank, node=worker.node) if worker else diagnosis


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _memory_evidence(node: NodeView, views: Mapping[WorkerId, ProcessView], on_node: str) -> list[str]:
    picked = node.history[:: -max(1, len(node.history) // 6)][::-1]
    history = ", ".join(f"{gib(used)} at {time - node.time:+.0f} s" for time, used in picked)
    holders = sorted(((v.memory_bytes, str(w)) for w, v in views.items() if w.node == on_node), reverse=True)
    kills = ", ".join(f"{count} counted for the {source}" for source, count in node.oom_kills.items())
    return [
        f"Memory in use on {node.address}, of {gib(node.limit_bytes)}: {history}",
        "Held by: " + ", ".join(f"{name} {gib(size)}" for size, name in holders[:8]),
        f"Kernel kills for memory since the stage began: {kills or 'this node has no counter'}",
    ]


def _main_stack(stacks: str, frames: int = 10) -> str:
    """Extract from the last stack dump the top frames of the thread that runs the worker's methods."""
    threads = [block for block in re.split(r"\n(?=Thread 0x|Current thread 0x)", stacks) if "actor.py" in block]
    lines = [line.strip() for line in (threads[-1] if threads else stacks).splitlines() if line.startswith("  File")]
    return "\n".join(lines[:frames])


def diagnose_death(
    worker: WorkerId, views: Mapping[WorkerId, ProcessView], node: NodeView | None, ray_says: str, node_alive: bool
) -> Diagnosis:
    """Explain why `worker`, the first to die, did so, from its monitor's last view `node` and Ray's own message."""
    view = views.get(worker)
    evidence = [f"Its last activity: {view.activity}"] if view else []
    evidence += _memory_evidence(node, views, worker.node) if node else []
    if not node_alive:
        return make("node_lost", f"The node of {worker} left the cluster.", evidence, worker)
    if re.search(r"running low on memory|memory usage threshold", ray_says):
        usage = re.search(r"Memory on the node.*?threshold of [\d.]*\d", ray_says, re.DOTALL)
        evidence.insert(0, "Ray says: " + re.sub(r"\(IP.*?was ", "was ", usage[0] if usage else ray_says[:300]))
        summary = f"Ray killed {worker} because its node ran low on memory. Ray's choice is not always the largest."
        return make("host_oom", summary, evidence, worker, signal="SIGKILL")
    if view is None or node is None or view.state != "dead":
        evidence.append(f"Ray says: {ray_says[:300]}")
        return make("unknown", f"Contact with {worker} was lost.", evidence, worker, confidence="none")
    if fatal := re.search(r"Fatal Python error: (.*)", view.stacks):
        name = next((signal for text, signal in _SIGNALS.items() if fatal[1].startswith(text)), None)
        evidence.insert(0, f"{fatal[0]}\n{_main_stack(view.stacks)}")
        return make("crashed", f"{worker} crashed with {name or fatal[1]}.", evidence, worker, signal=name)
    if notice := view.notice or ("SIGTERM" if "received a SIGTERM" in ray_says else None):
        return make("killed", f"{worker} was told to end, by {notice}.", evidence, worker, signal=notice)
    if "connection error code" not in ray_says and ray_says:
        evidence.append(f"Ray says: {' '.join(ray_says.split())[-300:]}")
        return make("unknown", f"{worker} ended, and left no sign of why.", evidence, worker, confidence="none")
    evidence.insert(0, "It left no stack and no exit message, which is how SIGKILL ends a process")
    fullest = max((used for time, used in node.history if time > (view.died_at or node.time) - 10), default=0)
    full = fullest >= FULL_SHARE * node.limit_bytes
    if node.oom_kills.get("cgroup") or (full and node.oom_kills.get("host", 1)):
        sure = "certain" if node.oom_kills.get("cgroup") and full else "likely"
        summary = f"The kernel killed {worker} for lack of memory."
        return make("host_oom", summary, evidence, worker, signal="SIGKILL", confidence=sure)
    summary = f"{worker} was killed, and nothing points to a lack of memory."
    return make("killed", summary, evidence, worker, signal="SIGKILL", confidence="likely")


def diagnose_notice(views: Mapping[WorkerId, ProcessView]) -> Diagnosis | None:
    """Name a worker that has been told to end, and still runs."""
    for worker, view in views.items():
        if view.notice and view.state != "dead":
            return make("killed", f"{worker} was told to end, by {view.notice}.", [], worker, signal=view.notice)
    return None


def is_broken_link(summary: str) -> bool:
    """Whether an exception says only that another rank could not be reached."""
    return bool(_BROKEN_LINK.search(summary))


def diagnose_exception(
    worker: WorkerId, summary: str, traceback: str, views: Mapping[WorkerId, ProcessView], node: NodeView | None
) -> Diagnosis:
    cause: Cause = "error"
    evidence = ["\n".join(traceback.strip().splitlines()[-8:])]
    if is_broken_link(summary):
        text = f"{worker} lost its connection to another rank, though every worker is still there."
        remedy = "Check the network between the nodes. A new run resumes from the last checkpoint."
        return replace(make("unknown", text, evidence, worker, confidence="none"), remedy=remedy)
    if re.search(r"DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc|^MemoryError", summary):
        cause = "host_oom"
        evidence += _memory_evidence(node, views, worker.node) if node else []
    elif re.search(r"OutOfMemoryError|out of memory|ALLOC_FAILED", summary) or _NCCL_OUT_OF_MEMORY in traceback:
        cause = "device_oom"
    else:
        for fault, what, pattern in _PASSING_FAULTS:
            if re.search(pattern, summary):
                return make(fault, f"{worker} {what}: {summary}", evidence, worker)
    return with_disk_remedy(make(cause, f"{worker} failed: {summary}", evidence, worker))


def with_disk_remedy(diagnosis: Diagnosis) -> Diagnosis:
    if "No space left on device" not in diagnosis.summary:
        return diagnosis
    return replace(diagnosis, remedy="The disk is full. Free some space, or move `store`; a new run resumes.")


def diagnose_stall(seconds: float, views: Mapping[WorkerId, ProcessView]) -> Diagnosis:
    """Name the rank that the others wait for: one that is stopped, or else one that is outside their collective."""
    busy = {worker: view for worker, view in views.items() if view.activity != "idle" or view.state == "stopped"}
    stopped = [worker for worker, view in busy.items() if view.state == "stopped"]
    outside = [worker for worker, view in busy.items() if not _COLLECTIVE.search(_main_stack(view.stacks, 3))]
    suspects = stopped or outside or list(busy)
    evidence = [
        f"{worker} is {view.state}, at: {view.activity}\n{_main_stack(view.stacks)}".rstrip()
        for worker, view in busy.items()
    ]
    summary = f"No worker has made progress for {seconds:.0f} s."
    if not suspects:
        return make("stalled", summary, evidence, confidence="likely")
    worker = min(suspects, key=lambda suspect: busy[suspect].beats)
    summary += f" The run waits for {worker}" + (", which is stopped." if stopped else ".")
    sure = "certain" if stopped else "likely"
    return make("stalled", summary, evidence, worker, confidence=sure, signal="SIGSTOP" if stopped else None)
