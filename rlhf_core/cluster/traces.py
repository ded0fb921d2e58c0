"""The files through which a worker reports to its node's monitor. They outlive the worker."""

import json
import os
from pathlib import Path
from typing import Any, TextIO

#: Every heartbeat is padded to this many bytes, so that it fully overwrites the one before.
_HEARTBEAT_BYTES = 160
_MAX_ACTIVITY_LENGTH = 80


class TraceFiles:
    """One worker's heartbeat, stack traces and news. The worker writes them, and the monitor reads them."""

    IDLE = "idle"

    def __init__(self, folder: Path, pid: int) -> None:
        self.heartbeat_path = folder / f"{pid}.heartbeat"
        self.stacks_path = folder / f"{pid}.stacks"
        self.news_path = folder / f"{pid}.news"
        self._beats = 0
        self._activity = "starting"

    def open_for_writing(self) -> TextIO:
        """Create the files, and return the one that stack traces are written to."""
        self.heartbeat_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(self.heartbeat_path, os.O_WRONLY | os.O_CREAT)
        return self.stacks_path.open("a")

    def beat(self, activity: str | None) -> None:
        """Record that a unit of work begins. None keeps the last activity."""
        self._beats += 1
        self._activity = activity or self._activity
        record = json.dumps([self._beats, self._activity[:_MAX_ACTIVITY_LENGTH]])
        os.pwrite(self._descriptor, record.encode().ljust(_HEARTBEAT_BYTES), 0)

    def heartbeat(self) -> tuple[int, str]:
        """Read how many units of work the worker has begun, and the latest one's name."""
        try:
            beats, activity = json.loads(self.heartbeat_path.read_text())
        except (OSError, ValueError):
            return 0, "starting"
        return beats, activity

    def stacks(self) -> str:
        """Read the stack traces that the worker has dumped."""
        if not self.stacks_path.exists():
            return ""
        return self.stacks_path.read_text(errors="replace")

    def add_news(self, **news: Any) -> None:
        """Record a signal or a failure for the driver. The keywords are fields of `ProcessView`."""
        partial = self.news_path.with_suffix(".partial")
        partial.write_text(json.dumps(self.news() | news))
        partial.replace(self.news_path)

    def news(self) -> dict[str, Any]:
        """Read all that `add_news` has recorded."""
        if not self.news_path.exists():
            return {}
        return json.loads(self.news_path.read_text())
