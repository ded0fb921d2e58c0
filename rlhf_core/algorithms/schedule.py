"""Learning rate schedules. The rate is a function of the step alone, so a schedule has no state to save."""

import math

from ..config.optimisation import Optimisation

#: A decaying rate ends at this share of the peak rate.
FLOOR = 0.1


def rate_factor(settings: Optimisation, step: int, steps: int) -> float:
    """Return the share of the peak rate to use at `step`, counted from 0. It is never 0, so no step is wasted."""
    warmup_steps = math.ceil(settings.warmup * steps)
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)

    progress = (step - warmup_steps) / max(1, steps - warmup_steps - 1)
    decay_by_schedule = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return FLOOR + (1 - FLOOR) * decay_by_schedule[settings.schedule]
