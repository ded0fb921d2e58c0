"""A virtual machine's host can give its cores to others for minutes, which slows a measurement severalfold."""

import sys
from collections.abc import Callable
from typing import Any

import psutil

#: The share of the busy time that the host may take.
MOST_STOLEN = 0.05


def _times() -> tuple[float, float]:
    times = psutil.cpu_times()
    return getattr(times, "steal", 0.0), times.user + times.system


def undisturbed(name: str, measure: Callable[[], Any], most: int) -> Any:
    """Measure again while the host takes too much. The least disturbed attempt counts, whatever its result."""
    attempts: list[tuple[float, Any]] = []
    while len(attempts) < most and all(share > MOST_STOLEN for share, _ in attempts):
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        before, result = _times(), measure()
        stolen, busy = (end - start for start, end in zip(before, _times(), strict=True))
        attempts.append((stolen / max(stolen + busy, 1e-9), result))
        if attempts[-1][0] > MOST_STOLEN:
            print(f"The host took {attempts[-1][0]:.0%} of the processor time.", file=sys.stderr, flush=True)
    return min(attempts, key=lambda attempt: attempt[0])[1]
