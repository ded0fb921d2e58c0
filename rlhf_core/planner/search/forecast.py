"""A stage on given hardware: the layouts that it would run with, and how full each node and device gets."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...config.cluster import Cluster
from ...config.files import Settings
from ...config.hardware import NodeSpec
from ...errors import InputError
from ..measure.hardware import cpu_has_bf16
from ..memory.footprints import LOADING, Conditions, Place
from ..memory.usage import MARGIN, Load, MemoryUsage, Site
from ..model_uses import StageModels
from ..placement import Placement, placements
from ..pools import pool_of, pool_sizes, transport_of
from ..workload import Workload, workload_of
from .gpu_allocation import Spread, spreads
from .layout_search import Ceiling, Choice, fastest_within, footprints_of, least_over
from .model_options import Option, model_options
from .sampler_options import sampler_options


@dataclass(frozen=True)
class Forecast:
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
        return max(self.loads, key=lambda load: (load.tightness, load.phase != LOADING), default=None)

    @property
    def share(self) -> float:
        """The share of the tightest site's room that is used. Above 1 the stage does not fit."""
        return self.tightest.tightness if self.tightest else 0.0

    @property
    def changes(self) -> dict[str, Any]:
        """The values that the choice sets in place of the user's, by dotted key."""
        return {
            f"roles.{role}.{key}": list(value) if isinstance(value, tuple) else value
            for role, option in self.choice.items()
            for key, value in option.changes.items()
        }

    def checkpoint_copy(self, site: Site) -> float:
        """The host memory in which a node's ranks hold their shares of a checkpoint while they write it."""
        roles = self.cluster.roles
        shares = {
            model.name: model.checkpoint_bytes / getattr(roles, model.role).worker_count
            for model in self.workload.models
        }
        return sum(count * shares[name] for name, count in site.residents.items())

    @property
    def saves_in_background(self) -> bool:
        """Whether that is wanted, and leaves every node clear of its limit. No layout is made slower for it."""
        hosts = (load for load in self.loads if load.site.place == "host")
        has_room = all(x.used + self.checkpoint_copy(x.site) <= (1 - MARGIN) * x.site.room for x in hosts)
        return self.cluster.checkpoint_in_background and has_room

    def peak(self, place: Place) -> Load | None:
        loads = (load for load in self.loads if load.site.place == place and not load.site.is_vllm_share)
        return max(loads, key=lambda load: load.used, default=None)


def _with_engine(cluster: Cluster) -> Cluster:
    """Resolve the sampler's engine. GPUs that the settings describe are taken to have vLLM, whatever is here."""
    role = cluster.roles.sampler
    if role.engine != "auto":
        return cluster
    are_described = any(node.gpus for node in cluster.nodes)
    uses_vllm = role.needs_vllm or are_described or find_spec("vllm")
    return cluster.with_roles({"sampler": {"engine": "vllm" if uses_vllm else "builtin"}})


def _part_of_room(share: float, load: Load) -> float:
    """A ceiling at this share of a site's room. What vLLM fills on purpose may be full."""
    site = load.site
    return site.room if site.sizes_itself or site.is_vllm_share else share * site.room


class _Layouts:
    """The search for the roles' layouts, once their workers are settled."""

    def __init__(
        self, spread: Spread, workload: Workload, nodes: Sequence[NodeSpec], precision: str, free: tuple[str, ...]
    ) -> None:
        self.spread = spread
        self.workload = workload
        cluster, sampler = spread.cluster, spread.cluster.roles.sampler
        gpu_memory = min((node.gpu_memory for node in nodes if node.gpus), default=0)
        transport = transport_of(cluster, gpu_memory > 0) if workload.syncs else "store"
        conditions = Conditions(precision, gpu_memory, workload.syncs * sampler.sync_bucket_mib * 2**20, transport)
        self.conditions = conditions
        block = {}
        if workload.sampler:
            sampler = sampler.model_copy(update={"sync": "store" if transport == "store" else "direct"})
            block[pool_of(cluster, "sampler")] = sampler.layout().tensor_parallel
        machines = [node for node in nodes for _ in range(node.count)]
        ways = placements(pool_sizes(cluster, workload.roles), machines, block) if workload.models else [{}]
        self.usages = [MemoryUsage(workload, cluster, machines, placement, conditions) for placement in ways]
        self.options: dict[str, list[Option]] = {}
        for role in workload.roles:
            models = tuple(model for model in workload.models if model.role == role)
            turns = len(self.usages[0].pools[pool_of(cluster, role)]) > 1
            if role == "sampler":
                self.options[role] = sampler_options(sampler, models[0], conditions, turns, free)
            else:
                self.options[role] = model_options(getattr(cluster.roles, role), models, conditions, turns, free)

    @property
    def least_cost(self) -> float:
        return self.spread.cost + sum(options[0].cost for options in self.options.values())

    def _outcome(self, usage: MemoryUsage, choice: Choice) -> Forecast:
        choice = {role: choice[role] for role in self.options}
        cluster = self.spread.cluster.with_roles({role: dict(option.settings) for role, option in choice.items()})
        loads = list(usage.loads(footprints_of(choice)))
        cost = self.spread.cost + sum(option.cost for option in choice.values())
        return Forecast(self.workload, cluster, usage.placement, choice, loads, self.conditions, cost)

    def within(self, ceiling: Ceiling) -> Forecast | None:
        """The fastest choice that keeps every site under its ceiling. Pools change nodes only if they have to."""
        for usage in self.usages:
            if (choice := fastest_within(self.options, usage, ceiling)) is not None:
                return self._outcome(usage, choice)
        return None

    def nearest(self) -> list[Forecast]:
        return [self._outcome(usage, least_over(self.options, usage)) for usage in self.usages]


class Scenario:
    """The search for a stage's layouts on given nodes. A role's keys in `free` may change even if the user set them."""

    def __init__(
        self, root: Path, settings: Settings, stage: StageModels, nodes: Sequence[NodeSpec], free: tuple[str, ...] = ()
    ) -> None:
        precision = settings.params.precision
        if precision == "auto":
            precision = "bf16" if any(node.gpus for node in nodes) or cpu_has_bf16() else "fp32"
        workload = workload_of(root, settings.params, stage.under(settings.params), precision)
        self.searches: list[_Layouts] = []
        refusals = []
        for spread in spreads(_with_engine(settings.cluster), workload, nodes):
            try:
                self.searches.append(_Layouts(spread, workload, nodes, precision, free))
            except InputError as refusal:  # such as engines that the nodes cannot hold
                refusals.append(refusal)
        if not self.searches:
            raise refusals[0]
        self.searches.sort(key=lambda search: search.least_cost)

    def within(self, ceiling: Ceiling) -> Forecast | None:
        """The fastest choice that keeps every site under its ceiling."""
        best = None
        for search in self.searches:
            if best and best.cost <= search.least_cost:
                break
            found = search.within(ceiling)
            if found and (best is None or found.cost < best.cost):
                best = found
        return best

    def fitting(self) -> Forecast | None:
        """The fastest choice that is not marginal or, failing that, one that leaves some room. None if none fits."""
        fits = self.within(lambda load: load.site.room)
        for share in (1 - MARGIN * quarters / 4 for quarters in (4, 3, 2, 1)):
            if fits is None or fits.share <= share:
                break
            if clearer := self.within(functools.partial(_part_of_room, share)):
                return clearer
        return fits

    def nearest(self) -> Forecast:
        """The choice that comes closest to fitting, for a job that does not fit."""
        attempts = (each for search in self.searches for each in search.nearest())
        return min(attempts, key=lambda forecast: forecast.share)


def forecast(root: Path, settings: Settings, stage: StageModels, nodes: Sequence[NodeSpec]) -> Forecast:
    scenario = Scenario(root, settings, stage, nodes)
    return scenario.fitting() or scenario.nearest()
