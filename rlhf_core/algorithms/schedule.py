"""Learning rates as a function of the step alone, so that a schedule has no state."""

import math

from ..config.optimisation import Optimisation

#: Where a decaying rate ends, as a share of the peak.
FLOOR = 0.1


def rate_factor(settings: Optimisation, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 0. It is never 0, so no step is wasted."""
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    progress = (step - warmup) / max(1, steps - warmup - 1)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return FLOOR + (1 - FLOOR) * decay[settings.schedule]
