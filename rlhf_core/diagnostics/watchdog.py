"""Tells a slow stage from a stalled one. It goes by the workers' progress, and not by whether they are alive."""

from collections.abc import Mapping

from .observations import ProcessView, WorkerId

#: The silence that is allowed at the start. Imports, downloads and kernel builds report nothing until they are done.
START_UP_SECONDS = 1800.0
#: Afterwards the limit is this many times the longest silence so far, and at least `FLOOR_SECONDS`.
PACE_FACTOR = 10
FLOOR_SECONDS = 180.0


class Watchdog:
    """Times the silences in which no worker makes progress. With no `stall_seconds`, its limit follows their pace."""

    def __init__(self, stall_seconds: float | None) -> None:
        self.stall_seconds = stall_seconds
        #: The launcher clears this once the workers have loaded their models.
        self.starting = True
        self._longest_silence = 0.0
        self._last_progress: dict[WorkerId, tuple[int, int]] | None = None
        self._silent_since = 0.0

    @property
    def limit(self) -> float:
        """The seconds of silence after which the stage counts as stalled."""
        limit = self.stall_seconds or max(FLOOR_SECONDS, PACE_FACTOR * self._longest_silence)
        if self.starting:
            return max(limit, START_UP_SECONDS)
        return limit

    def reset(self, now: float) -> None:
        """Restart the clock as the driver begins to wait, so that its own work does not count as a stall."""
        self._silent_since = now

    def stalled_for(self, now: float, views: Mapping[WorkerId, ProcessView]) -> float | None:
        """Return the seconds since any worker made progress if that is over the limit, and otherwise None.

        A worker's own processor time is no sign of progress, because a rank can spin while it waits for another.
        The processor time of a compiler that it started does count.
        """
        progress = {worker: (view.beats, int(view.compiler_seconds)) for worker, view in views.items()}
        silence = now - self._silent_since

        if progress != self._last_progress:
            if not self.starting:
                self._longest_silence = max(self._longest_silence, silence)
            self._last_progress = progress
            self._silent_since = now
            return None

        limit = self.limit
        if any(view.state == "stopped" for view in views.values()):
            # A stopped process cannot be in the middle of a slow start.
            limit = min(limit, self.stall_seconds or FLOOR_SECONDS)
        return silence if silence > limit else None
