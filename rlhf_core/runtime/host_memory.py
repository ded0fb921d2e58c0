"""Reads this machine's memory and its count of out-of-memory kills, within the limits of cgroups v1 or v2."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class _CgroupFiles:
    """Where one version of cgroups keeps its memory figures."""

    mount: str
    limit: str
    usage: str
    #: The file with the counter `oom_kill`.
    events: str
    #: The counters in `memory.stat` that add up to the page cache.
    cache_counters: tuple[str, str]


_V1 = _CgroupFiles(
    mount="sys/fs/cgroup/memory",
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    events="memory.oom_control",
    cache_counters=("total_inactive_file", "total_active_file"),
)
_V2 = _CgroupFiles(
    mount="sys/fs/cgroup",
    limit="memory.max",
    usage="memory.current",
    events="memory.events",
    cache_counters=("inactive_file", "active_file"),
)


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_counters(path: Path) -> dict[str, int]:
    """Read a file of `name number` lines."""
    counters = {}
    for line in _read_or_empty(path).splitlines():
        words = line.split()
        if len(words) == 2 and words[1].isdigit():
            counters[words[0]] = int(words[1])
    return counters


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield this process's memory cgroup and those above it, nearest first. A container may see only the top one."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files = _V2
        elif "memory" in controllers.split(","):
            files = _V1
        else:
            continue

        cgroup = Path(path.lstrip("/"))
        for level in (cgroup, *cgroup.parents):
            folder = root / files.mount / level
            if (folder / files.limit).exists():
                yield folder, files


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the total and the available bytes of memory, within cgroup limits. Page cache counts as available."""
    machine = psutil.virtual_memory()
    total = machine.total
    available = machine.available

    for folder, files in _memory_cgroups(root):
        limit = _read_or_empty(folder / files.limit)
        usage = _read_or_empty(folder / files.usage)
        if not limit.isdigit() or not usage.isdigit() or int(limit) >= machine.total:
            continue

        counters = _read_counters(folder / "memory.stat")
        page_cache = sum(counters.get(name, 0) for name in files.cache_counters)
        free = max(0, int(limit) - int(usage) + page_cache)
        total = min(total, int(limit))
        available = min(available, free)
    return total, min(total, available)


def memory_scope(root: Path = Path("/")) -> str:
    """Name the memory that this process draws on. Processes under one cgroup's limit, or under none, get one name."""
    scope = "host"
    tightest = psutil.virtual_memory().total
    for folder, files in _memory_cgroups(root):
        limit = _read_or_empty(folder / files.limit)
        if limit.isdigit() and int(limit) <= tightest:
            tightest = int(limit)
            scope = f"cgroup {folder.stat().st_ino}"  # containers see their own cgroups under one path
    return scope


def oom_kills(root: Path = Path("/")) -> dict[str, int]:
    """Return how often the kernel has killed a process for memory: on the whole `host`, and in our `cgroup`."""
    paths = {"host": root / "proc/vmstat"}
    for folder, files in _memory_cgroups(root):
        paths.setdefault("cgroup", folder / files.events)

    kills = {}
    for scope, path in paths.items():
        counters = _read_counters(path)
        if "oom_kill" in counters:
            kills[scope] = counters["oom_kill"]
    return kills
