"""The records in which each node's monitor reports on the node and its workers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorkerId:
    """Identifies one worker's process."""

    #: The role, or a further model that runs with a role's settings, such as `judge`.
    role: str
    rank: int
    node: str
    pid: int

    def __str__(self) -> str:
        return f"{self.role} rank {self.rank} (pid {self.pid})"


@dataclass(frozen=True)
class ProcessView:
    """What the monitor last saw of one worker's process."""

    #: `running`, `stopped` or `dead`.
    state: str
    #: A count that rises whenever the worker makes progress.
    beats: int
    #: What the worker says that it is doing.
    activity: str
    #: Its memory and its children's, or what they last held.
    memory_bytes: int
    #: When the monitor first found it dead, by that node's clock.
    died_at: float | None = None
    #: Processor time of the compilers that are building an extension or a kernel for it.
    compiler_seconds: float = 0.0
    #: The dumps of its threads' stacks, written on a crash or on request.
    stacks: str = ""
    #: The name of the signal by which it was told to end.
    notice: str | None = None
    #: The summary and the traceback of an exception in a call that another worker made.
    failure: tuple[str, str] | None = None


@dataclass(frozen=True)
class NodeView:
    """What the monitor last saw of its node."""

    address: str
    #: When the monitor looked, by that node's clock.
    time: float
    #: The node's memory, or its container's limit.
    limit_bytes: int
    #: (time, bytes in use on the node), oldest first.
    history: list[tuple[float, int]]
    #: The most that this stage's processes held together.
    peak_bytes: int
    #: How often the kernel killed for memory since the stage began, by the file that counts it.
    oom_kills: dict[str, int]
    #: By process id.
    processes: dict[int, ProcessView] = field(default_factory=dict)
