"""A stage's progress events. They are plain dictionaries, so that a terminal, a file or Prefect can take them."""

import time
from collections.abc import Callable, Mapping
from typing import Any

Event = dict[str, Any]


class Reporter:
    """Sends a stage's progress, notes and warnings to each of its listeners."""

    def __init__(self, *listeners: Callable[[Event], None]) -> None:
        self.listeners = list(listeners)
        self._done = 0
        self._warned: set[str] = set()

    def emit(self, kind: str, **details: Any) -> None:
        """Send an event of any kind, stamped with the current time."""
        event = {"kind": kind, "time": time.time(), **details}
        for listener in self.listeners:
            listener(event)

    def phase(self, name: str, total: int, unit: str, done: int = 0) -> None:
        """Begin a phase of `total` units of work. A resumed phase starts at `done`."""
        self._done = done
        self.emit("phase", name=name, total=total, unit=unit, done=done)

    def advance(self, count: int = 1, metrics: Mapping[str, float] | None = None) -> None:
        """Report that `count` more units of the current phase are done."""
        self._done += count
        self.emit("advance", done=self._done, metrics=dict(metrics or {}))

    def note(self, text: str) -> None:
        """Show the user a line of information."""
        self.emit("note", text=text)

    def warn(self, text: str) -> None:
        """Show the user a warning."""
        self.emit("warning", text=text)

    def warn_once(self, kind: str, text: str) -> None:
        """Warn, unless there has been a warning of this kind."""
        if kind not in self._warned:
            self._warned.add(kind)
            self.warn(text)
