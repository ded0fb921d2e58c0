"""This machine's memory, as its processes can have it: inside cgroup limits, v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

import psutil

#: Per version: the files of the limit and the usage, the page cache counters' prefix, and the file with `oom_kill`.
_V2 = ("memory.max", "memory.current", "", "memory.events")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "memory.oom_control")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in _read(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str, str]]]:
    """This process's memory cgroup and those above it, nearest first. A container may see only the top."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            files = _V1 if controllers else _V2
            own = Path(path.lstrip("/"))
            yield from ((mount / level, files) for level in (own, *own.parents) if (mount / level / files[0]).exists())


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the total and the available bytes of memory, within cgroup limits. Page cache counts as available."""
    machine = psutil.virtual_memory()
    limit, available = machine.total, machine.available
    for folder, (limit_file, usage_file, prefix, _) in _cgroups(root):
        allowed, usage = _read(folder / limit_file), _read(folder / usage_file)
        if allowed.isdigit() and usage.isdigit() and int(allowed) < machine.total:
            stats = _counters(folder / "memory.stat")
            cache = stats.get(f"{prefix}inactive_file", 0) + stats.get(f"{prefix}active_file", 0)
            limit = min(limit, int(allowed))
            available = min(available, max(0, int(allowed) - int(usage) + cache))
    return limit, min(limit, available)


def oom_kills(root: Path = Path("/")) -> dict[str, int]:
    """How often the kernel has killed for memory: in our `cgroup`, and on the whole `host`."""
    sources = {"host": root / "proc/vmstat"}
    for folder, files in _cgroups(root):
        sources.setdefault("cgroup", folder / files[3])
    return {name: count for name, path in sources.items() if (count := _counters(path).get("oom_kill")) is not None}
