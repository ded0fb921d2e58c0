"""The result of the search for one stage: the layouts that it would run with, and how full each node and GPU gets."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ...config.cluster import Cluster
from ..memory.footprints import LOADING, Conditions, Place
from ..memory.usage import MARGIN, Load, Site
from ..placement import Placement
from ..workload import Workload
from .layout_search import Choice


@dataclass(frozen=True)
class Forecast:
    """One stage on given hardware, with a layout chosen for each role."""

    workload: Workload
    #: The settings' cluster, with the choices in place of `auto`.
    cluster: Cluster
    placement: Placement
    choice: Choice
    loads: Sequence[Load]
    conditions: Conditions
    #: The rough share that its choices add to a step's time.
    cost: float = 0.0

    @functools.cached_property
    def tightest(self) -> Load | None:
        """The load that is fullest for its site, or None without workers. In a tie, loading comes last."""
        return max(self.loads, key=lambda load: (load.tightness, load.phase != LOADING), default=None)

    @property
    def share(self) -> float:
        """The share of the tightest site's room that is used. Above 1 the stage does not fit."""
        return self.tightest.tightness if self.tightest else 0.0

    @property
    def fits(self) -> bool:
        """Whether the stage fits in memory."""
        return self.share <= 1

    @property
    def changes(self) -> dict[str, Any]:
        """The values that the choice sets in place of the user's, by dotted key."""
        changes = {}
        for role, option in self.choice.items():
            for key, value in option.changes.items():
                changes[f"roles.{role}.{key}"] = list(value) if isinstance(value, tuple) else value
        return changes

    @property
    def saves_in_background(self) -> bool:
        """Whether the user wants that, and it leaves every node clear of its limit. No layout is made slower for it."""
        if not self.cluster.checkpoint_in_background:
            return False
        for load in self.loads:
            site = load.site
            if site.place == "host" and load.used + self.checkpoint_copy(site) > (1 - MARGIN) * site.room:
                return False
        return True

    def checkpoint_copy(self, site: Site) -> float:
        """Return the host memory in which a node's ranks hold their shares of a checkpoint while they write it."""
        bytes_per_rank = {}
        for model in self.workload.models:
            ranks = getattr(self.cluster.roles, model.role).worker_count
            bytes_per_rank[model.name] = model.checkpoint_bytes / ranks
        return sum(workers * bytes_per_rank[name] for name, workers in site.residents.items())

    def peak(self, place: Place) -> Load | None:
        """Return the largest load of any node's host memory, or of any GPU. Return None if there is none."""
        loads = [load for load in self.loads if load.site.place == place and not load.site.is_vllm_share]
        return max(loads, key=lambda load: load.used, default=None)


def peak_bytes(forecasts: Iterable[Forecast], place: Place) -> int:
    """Return the most bytes that any of these stages takes of one node's host memory, or of one GPU."""
    peaks = [forecast.peak(place) for forecast in forecasts]
    return round(max((peak.used for peak in peaks if peak), default=0))


def roles_of(forecasts: Iterable[Forecast]) -> list[str]:
    """List the roles that any of these stages uses, each once."""
    roles = []
    for forecast in forecasts:
        roles += forecast.workload.roles
    return list(dict.fromkeys(roles))
