"""The limits past which the host refuses a request."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..endpoint.chat import ApiError

_MINUTE = 60.0


@dataclass(frozen=True)
class Limits:
    """The host's limits, with their defaults. Each is an option of `rlhf host`."""

    max_body_mib: float = 4.0
    #: The most tokens of a prompt and its reply together. None is the model's own length.
    context_length: int | None = None
    requests_per_minute: int = 6000
    #: The most requests that wait for a place in the batch, or for a model to load.
    max_waiting: int = 1024


class RateLimit:
    """Lets a number of requests through in any one minute. Those that it refuses do not count."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_minute = per_minute
        self.clock = clock
        self._arrivals: deque[float] = deque()

    def count(self) -> None:
        """Count a request, or raise an `ApiError` that says when there will be room for it."""
        now = self.clock()
        while self._arrivals and self._arrivals[0] <= now - _MINUTE:
            self._arrivals.popleft()

        if len(self._arrivals) >= self.per_minute:
            seconds = math.ceil(self._arrivals[0] + _MINUTE - now)
            message = f"This host takes {self.per_minute:,} requests a minute (--requests-per-minute)."
            raise ApiError("rate_limit", message, retry_after=seconds)
        self._arrivals.append(now)
