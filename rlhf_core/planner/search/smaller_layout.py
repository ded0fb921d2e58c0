"""Finds a layout that needs less memory, after a worker has run out of it although the plan said that it fits."""

import functools

from ..memory.footprints import IDLE, STARTED, Place
from ..memory.usage import Load
from .forecast import Forecast
from .scenario import Scenario

#: The shares of the planned peak that a new layout should stay under, tried in order.
CLEARLY_LOWER = (0.85, 0.95)


def find_smaller_layout(scenario: Scenario, failed: Forecast, limit: Place, role: str | None) -> Forecast | None:
    """Return the fastest choice that needs clearly less `limit` memory than `failed`, where `role` ran out of it.

    The role that dies of a full host need not be the one that filled it, so `role` counts only on GPUs. There the
    phases in which it works have to shrink.
    """
    full_place = limit if failed.peak(limit) else "host"
    names = {model.name for model in failed.workload.models if model.role == role}

    def has_to_shrink(load: Load) -> bool:
        if load.site.place != full_place or load.site.is_vllm_share:
            return False
        if full_place == "host" or not names:
            return True
        # A smaller share for a sampler that sleeps meanwhile would do nothing for the role that ran out.
        return any(name in load.site.residents and load.states[name] not in (IDLE, STARTED) for name in names)

    failed_peak = max((load.used for load in failed.loads if has_to_shrink(load)), default=0)
    if not failed_peak:
        return None

    # No load may go over its room, or further over than the worst one was.
    allowed_share = {"host": 1.0, "device": 1.0}
    for load in failed.loads:
        place = load.site.place
        allowed_share[place] = max(allowed_share[place], 1.001 * load.share)

    def ceiling(lower_peak: float, load: Load) -> float:
        allowed = allowed_share[load.site.place] * load.site.room
        if has_to_shrink(load):
            return min(allowed, lower_peak)
        return allowed

    for share in CLEARLY_LOWER:
        smaller = scenario.fastest_within(functools.partial(ceiling, share * failed_peak))
        if smaller:
            return smaller
    return None
