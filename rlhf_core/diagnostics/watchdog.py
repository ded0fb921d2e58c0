"""Telling a slow stage from a stalled one, by the workers' progress and not by whether they are alive."""

from collections.abc import Mapping

from .observations import ProcessView, WorkerId

#: Imports, downloads and kernel builds report nothing until they are done.
START_UP_SECONDS = 1800.0
#: Afterwards the limit is this many times the longest silence so far, and at least the floor.
PACE_FACTOR = 10
FLOOR_SECONDS = 180.0


class Watchdog:
    def __init__(self, stall_seconds: float | None) -> None:
        self.stall_seconds = stall_seconds
        self.starting = True
        self._longest = 0.0
        self._marks: object = None
        self._since = 0.0

    @property
    def limit(self) -> float:
        steady = self.stall_seconds or max(FLOOR_SECONDS, PACE_FACTOR * self._longest)
        return max(steady, START_UP_SECONDS) if self.starting else steady

    def reset(self, now: float) -> None:
        """Restart the clock as the driver begins to wait, so that its own work does not count as a stall."""
        self._since = now

    def stalled_for(self, now: float, views: Mapping[WorkerId, ProcessView]) -> float | None:
        """Return the seconds since any worker made progress, if that is over the limit.

        A worker's own processor time is no sign of progress, because a rank can spin while it waits for another.
        The processor time of a compiler that it started does count.
        """
        marks = {worker: (view.beats, int(view.compiler_seconds)) for worker, view in views.items()}
        silence = now - self._since
        if marks != self._marks:
            if not self.starting:
                self._longest = max(self._longest, silence)
            self._marks, self._since = marks, now
            return None
        # A stopped process cannot be in the middle of a slow start.
        stopped = any(view.state == "stopped" for view in views.values())
        limit = min(self.limit, self.stall_seconds or FLOOR_SECONDS) if stopped else self.limit
        return silence if silence > limit else None
