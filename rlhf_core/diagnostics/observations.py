"""What the per-node monitors see, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorkerId:
    #: The role, or a further model that runs with a role's settings, such as `judge`.
    role: str
    rank: int
    node: str
    pid: int

    def __str__(self) -> str:
        return f"{self.role} rank {self.rank} (pid {self.pid})"


@dataclass(frozen=True)
class ProcessView:
    #: `running`, `stopped` or `dead`.
    state: str
    beats: int
    activity: str
    #: Its memory and its children's, or what they last held.
    memory_bytes: int
    #: When the monitor first found it dead, by that node's clock.
    died_at: float | None = None
    #: Processor time of the compilers that are building an extension or a kernel for it.
    compiler_seconds: float = 0.0
    stacks: str = ""
    #: The name of the signal by which it was told to end.
    notice: str | None = None
    #: The summary and the traceback of an exception in a call that another worker made.
    failure: tuple[str, str] | None = None


@dataclass(frozen=True)
class NodeView:
    address: str
    time: float
    limit_bytes: int
    #: (time, bytes in use on the node), oldest first.
    history: list[tuple[float, int]]
    #: The most that this stage's processes held together.
    peak_bytes: int
    #: How often the kernel killed for memory since the stage began, by the file that counts it.
    oom_kills: dict[str, int]
    processes: dict[int, ProcessView] = field(default_factory=dict)
