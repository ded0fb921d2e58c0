"""The files that a worker leaves on its node for the monitor: its heartbeat, stacks and news. They outlive it."""

import json
import os
from pathlib import Path
from typing import Any, TextIO


class Trace:
    IDLE = "idle"

    def __init__(self, folder: Path, pid: int) -> None:
        self.heartbeat_path, self.stacks_path = folder / f"{pid}.heartbeat", folder / f"{pid}.stacks"
        self.news_path = folder / f"{pid}.news"
        self._beats, self._activity = 0, "starting"

    def open_for_writing(self) -> TextIO:
        self.heartbeat_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(self.heartbeat_path, os.O_WRONLY | os.O_CREAT)
        return self.stacks_path.open("a")

    def beat(self, activity: str | None) -> None:
        self._beats += 1
        self._activity = activity or self._activity
        os.pwrite(self._descriptor, json.dumps([self._beats, self._activity[:80]]).encode().ljust(160), 0)

    def heartbeat(self) -> tuple[int, str]:
        """Read how many units of work the worker has begun, and the latest one's name."""
        try:
            beats, activity = json.loads(self.heartbeat_path.read_text())
        except (OSError, ValueError):
            return 0, "starting"
        return beats, activity

    def stacks(self) -> str:
        return self.stacks_path.read_text(errors="replace") if self.stacks_path.exists() else ""

    def leave(self, **news: Any) -> None:
        """Leave word for the driver. The names are fields of `ProcessView`."""
        (partial := self.news_path.with_suffix(".partial")).write_text(json.dumps(self.news() | news))
        partial.replace(self.news_path)

    def news(self) -> dict[str, Any]:
        return json.loads(self.news_path.read_text()) if self.news_path.exists() else {}
