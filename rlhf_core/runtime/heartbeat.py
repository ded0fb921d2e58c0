"""A worker's heartbeat. Long loops call `beat`, so that the watchdog can tell slow from stuck."""

from collections.abc import Callable

listeners: list[Callable[[str | None], None]] = []


def beat(activity: str | None = None) -> None:
    """Report that a unit of work, such as a micro-batch or a sampled token, begins. None keeps the last activity."""
    for listener in listeners:
        listener(activity)
