"""Measures how long the learner and the sampler wait for each other."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class WaitClock:
    """Adds up the learner's waits for answers and rewards, and the sampler's waits for work."""

    def __init__(self) -> None:
        self._learner_seconds = 0.0
        self._sampler_seconds = 0.0
        self._sampler_idle_since: float | None = None

    def wait_for(self, result: Callable[[], T]) -> T:
        """Call `result`, and count its time as a wait of the learner."""
        began = time.monotonic()
        value = result()
        self._learner_seconds += time.monotonic() - began
        return value

    def sampler_finished(self) -> None:
        """Note that the sampler has written a batch. Any thread may call this."""
        self._sampler_idle_since = time.monotonic()

    def sampler_started(self) -> None:
        """Note that the sampler has been given a batch."""
        if self._sampler_idle_since is not None:
            self._sampler_seconds += time.monotonic() - self._sampler_idle_since
        self._sampler_idle_since = None

    def take(self) -> dict[str, float]:
        """Return the seconds waited since the last call."""
        waits = {"learner_waited": self._learner_seconds, "sampler_waited": self._sampler_seconds}
        self._learner_seconds = 0.0
        self._sampler_seconds = 0.0
        return waits
