"""Picks one option for each role, so that together they fit and are as fast as can be."""

import math
from collections.abc import Callable, Mapping, Sequence

from ..memory.footprints import Footprint, PhaseMemory
from ..memory.usage import Footprints, Load, MemoryUsage
from .model_options import RoleOption

#: One option for each role.
Choice = Mapping[str, RoleOption]
#: Each role's options, fastest first.
OptionsByRole = Mapping[str, Sequence[RoleOption]]
#: Returns the most bytes that a load may have.
Ceiling = Callable[[Load], float]

#: A slower layout is not worth it for less than this share of a node or device.
LEAST_GAIN = 0.01
#: The times that `least_overfull` goes through all roles.
_ROUNDS = 3


def footprints_of(choice: Choice) -> dict[str, Footprint]:
    """Collect the footprints of all the models of a choice, by name."""
    footprints: dict[str, Footprint] = {}
    for option in choice.values():
        footprints.update(option.footprints)
    return footprints


def fastest_within(options: OptionsByRole, usage: MemoryUsage, ceiling: Ceiling) -> Choice | None:
    """Find the choice of least cost that stays under the ceiling. Return None if there is none."""
    search = _BranchAndBound(usage, ceiling)
    fastest = _fastest_choice(options)
    if search.fits(footprints_of(fastest)):
        return fastest
    search.extend({}, 0.0, options)
    return search.best


class _BranchAndBound:
    """Decides the roles one by one, and gives up on a branch that cannot fit or cannot beat the best so far."""

    def __init__(self, usage: MemoryUsage, ceiling: Ceiling) -> None:
        self.usage = usage
        self.ceiling = ceiling
        self.best: Choice | None = None
        self.best_cost = math.inf

    def fits(self, footprints: Footprints) -> bool:
        """Check whether these footprints keep every load under the ceiling."""
        return all(load.used <= self.ceiling(load) for load in self.usage.loads(footprints))

    def extend(self, chosen: Choice, cost: float, undecided: OptionsByRole) -> None:
        """Try the ways to complete a choice that has `cost` so far, and keep the best in `self.best`."""
        if not undecided:
            self.best = chosen
            self.best_cost = cost
            return

        viable = self._viable_options(chosen, cost, undecided)
        if viable is None:
            return

        # Decide next the role whose options differ most in cost.
        role = max(viable, key=lambda role: viable[role][-1].cost - viable[role][0].cost)
        role_options = viable.pop(role)
        for option in role_options:
            if cost + option.cost + _least_cost(viable) < self.best_cost:
                self.extend({**chosen, role: option}, cost + option.cost, viable)

    def _viable_options(
        self, chosen: Choice, cost: float, undecided: OptionsByRole
    ) -> dict[str, list[RoleOption]] | None:
        """Drop each option that is too slow, or that does not fit even beside the least that the others could take.

        Return None if a role has no option left.
        """
        least_cost = cost + _least_cost(undecided)
        if least_cost >= self.best_cost:
            return None

        smallest = footprints_of(chosen)
        for options in undecided.values():
            for name in options[0].footprints:
                smallest[name] = _lower_bound([option.footprints[name] for option in options])
        if not self.fits(smallest):
            return None

        viable: dict[str, list[RoleOption]] = {}
        for role, options in undecided.items():
            viable[role] = []
            for option in options:
                could_be_best = least_cost + option.cost - options[0].cost < self.best_cost
                if could_be_best and self.fits({**smallest, **option.footprints}):
                    viable[role].append(option)
            if not viable[role]:
                return None
        return viable


def _fastest_choice(options: OptionsByRole) -> dict[str, RoleOption]:
    return {role: role_options[0] for role, role_options in options.items()}


def _least_cost(options: OptionsByRole) -> float:
    return sum(role_options[0].cost for role_options in options.values())


def _lower_bound(footprints: Sequence[Footprint]) -> Footprint:
    """Return a footprint that is nowhere larger than any of these: their minimum in each phase and place."""
    by_phase = {}
    for phase in footprints[0].by_phase:
        memories = [footprint.by_phase[phase] for footprint in footprints]
        shared = {}
        for key in memories[0].shared:
            shared[key] = min(memory.shared.get(key, 0) for memory in memories)
        device = min([memory.device for memory in memories])
        host = min([memory.host for memory in memories])
        by_phase[phase] = PhaseMemory((), device, host, shared)

    return Footprint(
        by_phase,
        vllm_needs=min(footprint.vllm_needs for footprint in footprints),
        vllm_gets=max(footprint.vllm_gets for footprint in footprints),
    )


def least_overfull(options: OptionsByRole, usage: MemoryUsage) -> Choice:
    """Find a choice that overfills the sites little. In a few rounds, each role in turn takes its best option."""
    choice = _fastest_choice(options)
    for _ in range(_ROUNDS):
        before = dict(choice)
        for role, role_options in options.items():
            excesses = [_excess({**choice, role: option}, usage) for option in role_options]
            good_enough = min(excesses) + LEAST_GAIN
            for option, excess in zip(role_options, excesses, strict=True):
                if excess <= good_enough:
                    choice[role] = option
                    break

        if all(choice[role] is before[role] for role in options):  # another round would choose the same
            break
    return choice


def _excess(choice: Choice, usage: MemoryUsage) -> float:
    """Measure by how much a choice overfills the sites."""
    # Every phase counts, or two roles that are as large as each other would both see nothing to gain.
    shares_over: dict[str, list[float]] = {"host": [], "device": []}
    for load in usage.loads(footprints_of(choice)):
        shares_over[load.site.place].append(max(0.0, load.share - 1))

    # Each kind of memory counts by itself, so that a host that is far too small does not hide a gain on the GPUs.
    return math.hypot(*shares_over["host"]) + math.hypot(*shares_over["device"])
