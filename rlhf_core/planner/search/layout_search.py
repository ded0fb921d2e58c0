"""Choosing one option for each role."""

import math
from collections.abc import Callable, Mapping, Sequence

from ..memory.footprints import Footprint, PhaseMemory
from ..memory.usage import Load, MemoryUsage
from .model_options import Option

Choice = Mapping[str, Option]
Options = Mapping[str, Sequence[Option]]
#: The most bytes that a site may hold in a phase.
Ceiling = Callable[[Load], float]

#: A slower layout is not worth it for less than this share of a node or device.
LEAST_GAIN = 0.01


def footprints_of(choice: Choice) -> dict[str, Footprint]:
    return {name: footprint for option in choice.values() for name, footprint in option.footprints.items()}


def _least(footprints: Sequence[Footprint]) -> Footprint:
    """A lower bound on these footprints: their minimum in each phase and place."""
    by_phase = {}
    for phase in footprints[0].by_phase:
        held = [footprint.by_phase[phase] for footprint in footprints]
        once = {key: min(each.once.get(key, 0) for each in held) for key in held[0].once}
        by_phase[phase] = PhaseMemory((), min(each.device for each in held), min(each.host for each in held), once)
    return Footprint(by_phase, min(f.vllm_needs for f in footprints), max(f.vllm_gets for f in footprints))


def fastest_within(options: Options, usage: MemoryUsage, ceiling: Ceiling) -> Choice | None:
    """Find the choice of least cost that stays under the ceiling, by branch and bound. Options come fastest first."""
    best: Choice | None = None
    bound = math.inf

    def holds(footprints: Mapping[str, Footprint]) -> bool:
        return all(load.used <= ceiling(load) for load in usage.loads(footprints))

    def extend(chosen: Choice, cost: float, left: Options) -> None:
        nonlocal best, bound
        if not left:
            best, bound = chosen, cost
            return
        # An option is out if it does not fit even beside the least that each undecided role could take.
        least = footprints_of(chosen)
        for each in left.values():
            least |= {name: _least([option.footprints[name] for option in each]) for name in each[0].footprints}
        lowest = cost + sum(each[0].cost for each in left.values())
        if lowest >= bound or not holds(least):
            return
        left = {
            role: [o for o in each if lowest + o.cost - each[0].cost < bound and holds({**least, **o.footprints})]
            for role, each in left.items()
        }
        if all(left.values()):
            role = max(left, key=lambda role: left[role][-1].cost - left[role][0].cost)
            rest = {other: each for other, each in left.items() if other != role}
            for option in left[role]:
                if cost + option.cost + sum(each[0].cost for each in rest.values()) < bound:
                    extend({**chosen, role: option}, cost + option.cost, rest)

    fastest = {role: each[0] for role, each in options.items()}
    if holds(footprints_of(fastest)):
        return fastest
    extend({}, 0.0, options)
    return best


def least_over(options: Options, usage: MemoryUsage) -> Choice:
    """Find a choice that overfills the sites little: in three passes, each role in turn takes its best option."""

    def excess(choice: Choice) -> float:
        # Every phase counts, or two roles that are as large as each other would both see nothing to gain.
        over: dict[str, list[float]] = {"host": [], "device": []}
        for load in usage.loads(footprints_of(choice)):
            over[load.site.place].append(max(0.0, load.share - 1))
        # Each kind of memory counts by itself, so that a host that is far too small does not hide a gain on the GPUs.
        return sum(math.hypot(*shares) for shares in over.values())

    choice = {role: each[0] for role, each in options.items()}
    for _ in range(3):
        for role, each in options.items():
            excesses = [excess({**choice, role: option}) for option in each]
            choice[role] = next(o for o, over in zip(each, excesses, strict=True) if over <= min(excesses) + LEAST_GAIN)
    return choice
