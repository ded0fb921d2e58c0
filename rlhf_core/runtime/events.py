"""What a stage tells whoever is watching: plain dictionaries, which a terminal, a file or Prefect can take."""

import time
from collections.abc import Callable, Mapping
from typing import Any

Event = dict[str, Any]


class Reporter:
    def __init__(self, *listeners: Callable[[Event], None]) -> None:
        self.listeners = list(listeners)
        self._done = 0
        self._warned: set[str] = set()

    def emit(self, kind: str, **details: Any) -> None:
        event = {"kind": kind, "time": time.time(), **details}
        for listener in self.listeners:
            listener(event)

    def phase(self, name: str, total: int, unit: str, done: int = 0) -> None:
        """Begin a stretch of work. `done` is where a resumed one starts."""
        self._done = done
        self.emit("phase", name=name, total=total, unit=unit, done=done)

    def advance(self, count: int = 1, metrics: Mapping[str, float] | None = None) -> None:
        self._done += count
        self.emit("advance", done=self._done, metrics=dict(metrics or {}))

    def note(self, text: str) -> None:
        self.emit("note", text=text)

    def warn(self, text: str) -> None:
        self.emit("warning", text=text)

    def warn_once(self, kind: str, text: str) -> None:
        """Warn, unless there has been a warning of this kind."""
        if kind not in self._warned:
            self._warned.add(kind)
            self.warn(text)
