"""Where a stage's time goes."""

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


def in_words(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items())


class PhaseClock:
    """A listener that adds up the time of each phase, and of the activities in it. A step's end ends its activity."""

    def __init__(self) -> None:
        self.seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._phase, self._activity, self._since = "", "", 0.0

    def __call__(self, event: Event) -> None:
        if self._phase:
            self.seconds[self._phase][self._activity] += event["time"] - self._since
        self._since = event["time"]
        if event["kind"] == "phase":
            self._phase = event["name"]
        if event["kind"] in ("phase", "advance", "activity"):
            self._activity = (event["kind"] == "activity" and event["name"]) or ""

    def __str__(self) -> str:
        phases = []
        for phase, parts in self.seconds.items():
            named = in_words({name: seconds for name, seconds in parts.items() if name})
            phases.append(in_words({phase: sum(parts.values())}) + (f" ({named})" if named else ""))
        return ", ".join(phases)
