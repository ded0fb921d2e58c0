"""Measures where a stage's time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from .events import Event

#: The seconds that `timed` has counted in this process, by name.
_spent: dict[str, float] = defaultdict(float)


@contextmanager
def timed(name: str, finish: Callable[[], None]) -> Iterator[None]:
    """Add the block's time to the total for `name`. `finish` waits for work that the block has only started."""
    began = time.monotonic()
    yield
    finish()
    _spent[name] += time.monotonic() - began


def take_seconds() -> dict[str, float]:
    """Return the totals of `timed`, and reset them."""
    seconds = dict(_spent)
    _spent.clear()
    return seconds


def format_durations(seconds: Mapping[str, float]) -> str:
    """Format named durations, as in `sampling 1.5 s, scoring 0.2 s`."""
    return ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())


class PhaseClock:
    """An event listener that adds up the time of each phase, and of each activity in it.

    An activity lasts until the next activity, step or phase.
    """

    def __init__(self) -> None:
        #: The seconds by phase and then by activity. Time outside any activity is under the empty name.
        self.seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._phase = ""
        self._activity = ""
        self._last_event_time = 0.0

    def __call__(self, event: Event) -> None:
        """Count the time since the last event, then note which phase and activity come next."""
        if self._phase:
            self.seconds[self._phase][self._activity] += event["time"] - self._last_event_time
        self._last_event_time = event["time"]

        if event["kind"] == "phase":
            self._phase = event["name"]
            self._activity = ""
        elif event["kind"] == "advance":
            self._activity = ""
        elif event["kind"] == "activity":
            self._activity = event["name"] or ""

    def __str__(self) -> str:
        summaries = []
        for phase, by_activity in self.seconds.items():
            summary = format_durations({phase: sum(by_activity.values())})
            named_activities = {name: seconds for name, seconds in by_activity.items() if name}
            if named_activities:
                summary += f" ({format_durations(named_activities)})"
            summaries.append(summary)
        return ", ".join(summaries)
