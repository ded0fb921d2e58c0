"""The search for one stage's layouts on given hardware."""

import functools
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ...config.cluster import Cluster
from ...config.files import Settings
from ...config.hardware import NodeSpec
from ...errors import InputError
from ..measure.hardware import cpu_has_bf16
from ..memory.footprints import Conditions
from ..memory.overheads import MIB
from ..memory.usage import MARGIN, Load, MemoryUsage
from ..model_uses import StageModels
from ..placement import Placement, placements
from ..pools import pool_of, pool_sizes, transport_of
from ..workload import Workload, measure_workload
from .forecast import Forecast
from .gpu_allocation import GpuAllocation, gpu_allocations, gpu_count
from .layout_search import Ceiling, Choice, fastest_within, footprints_of, least_overfull
from .model_options import LAYOUT_KEYS, RoleOption, model_options
from .sampler_options import SAMPLER_KEYS, sampler_options

#: Every key of a role that the search can change to save memory.
ALL_KEYS = (*LAYOUT_KEYS, *SAMPLER_KEYS)
#: The shares of each site's room that a choice should stay under, tried in this order. The first is not marginal.
_TARGET_SHARES = [1 - MARGIN * quarters / 4 for quarters in (4, 3, 2, 1)]


def forecast_stage(root: Path, settings: Settings, stage: StageModels, nodes: Sequence[NodeSpec]) -> Forecast:
    """Choose a stage's layouts: the fastest that fit or, if none do, those that come closest."""
    scenario = Scenario(root, settings, stage, nodes)
    return scenario.fastest_that_fits() or scenario.closest_to_fitting()


class Scenario:
    """One stage under given settings on given nodes, with all the layouts that it could take.

    The search keeps every value that the user wrote, except for a role's keys that are in `free_keys`.
    """

    def __init__(
        self,
        root: Path,
        settings: Settings,
        stage: StageModels,
        nodes: Sequence[NodeSpec],
        free_keys: tuple[str, ...] = (),
    ) -> None:
        precision = _resolve_precision(settings.params.precision, nodes)
        workload = measure_workload(root, settings.params, stage.under(settings.params), precision)
        cluster = _resolve_engine(settings.cluster)

        self.searches: list[_AllocationSearch] = []
        refusals = []
        for allocation in gpu_allocations(cluster, workload, nodes):
            try:
                self.searches.append(_AllocationSearch(allocation, workload, nodes, precision, free_keys))
            except InputError as refusal:  # such as engines that the nodes cannot hold
                refusals.append(refusal)
        if not self.searches:
            raise refusals[0]
        self.searches.sort(key=lambda search: search.least_cost)

    def fastest_within(self, ceiling: Ceiling) -> Forecast | None:
        """Return the fastest choice that keeps every site under its ceiling, or None."""
        best = None
        for search in self.searches:
            if best and best.cost <= search.least_cost:
                break
            candidate = search.fastest_within(ceiling)
            if candidate and (best is None or candidate.cost < best.cost):
                best = candidate
        return best

    def fastest_that_fits(self) -> Forecast | None:
        """Return the fastest choice that is not marginal or, failing that, leaves some room. None if none fits."""
        fastest = self.fastest_within(lambda load: load.site.room)
        if fastest is None:
            return None

        for share in _TARGET_SHARES:
            if fastest.share <= share:
                break
            roomier = self.fastest_within(functools.partial(_share_of_room, share))
            if roomier:
                return roomier
        return fastest

    def closest_to_fitting(self) -> Forecast:
        """Return the choice that overfills its sites least, for a job that does not fit."""
        candidates = []
        for search in self.searches:
            candidates += search.least_overfull()
        return min(candidates, key=lambda forecast: forecast.share)


class _AllocationSearch:
    """The search for the roles' layouts, once the number of each role's workers is settled."""

    def __init__(
        self,
        allocation: GpuAllocation,
        workload: Workload,
        nodes: Sequence[NodeSpec],
        precision: str,
        free_keys: tuple[str, ...],
    ) -> None:
        self.allocation = allocation
        self.cluster = allocation.cluster
        self.workload = workload
        self.conditions = _conditions(self.cluster, workload, nodes, precision)

        machines: list[NodeSpec] = []
        for spec in nodes:
            machines += [spec] * spec.count
        #: One for each way to place the pools on the nodes.
        self.usages = [
            MemoryUsage(workload, self.cluster, machines, placement, self.conditions)
            for placement in self._placements(machines)
        ]

        self.options = {role: self._options_of(role, free_keys) for role in workload.roles}
        #: No choice can cost less than each role's fastest option does.
        self.least_cost = allocation.cost + sum(options[0].cost for options in self.options.values())

    def _placements(self, machines: Sequence[NodeSpec]) -> list[Placement]:
        if not self.workload.models:
            return [{}]
        block_sizes = {}
        if self.workload.sampler:  # an engine's GPUs have to be on one node
            block_sizes[pool_of(self.cluster, "sampler")] = self.cluster.roles.sampler.layout().tensor_parallel
        return placements(pool_sizes(self.cluster, self.workload.roles), machines, block_sizes)

    def _options_of(self, role: str, free_keys: tuple[str, ...]) -> list[RoleOption]:
        models = tuple(model for model in self.workload.models if model.role == role)
        models_in_pool = self.usages[0].pools[pool_of(self.cluster, role)]
        takes_turns = len(models_in_pool) > 1

        if role != "sampler":
            return model_options(getattr(self.cluster.roles, role), models, self.conditions, takes_turns, free_keys)

        sync = "store" if self.conditions.transport == "store" else "direct"
        sampler = self.cluster.roles.sampler.model_copy(update={"sync": sync})
        return sampler_options(sampler, models[0], self.conditions, takes_turns, free_keys)

    def fastest_within(self, ceiling: Ceiling) -> Forecast | None:
        """Return the fastest choice that keeps every site under its ceiling. Pools change nodes only if they must."""
        for usage in self.usages:
            choice = fastest_within(self.options, usage, ceiling)
            if choice is not None:
                return self._forecast(usage, choice)
        return None

    def least_overfull(self) -> list[Forecast]:
        """Return, for each placement, a choice that overfills the sites little."""
        return [self._forecast(usage, least_overfull(self.options, usage)) for usage in self.usages]

    def _forecast(self, usage: MemoryUsage, choice: Choice) -> Forecast:
        choice = {role: choice[role] for role in self.options}  # in the order of the workload's roles
        return Forecast(
            workload=self.workload,
            cluster=self.cluster.with_roles({role: dict(option.settings) for role, option in choice.items()}),
            placement=usage.placement,
            choice=choice,
            loads=list(usage.loads(footprints_of(choice))),
            conditions=self.conditions,
            cost=self.allocation.cost + sum(option.cost for option in choice.values()),
        )


def _resolve_precision(precision: str, nodes: Sequence[NodeSpec]) -> str:
    if precision != "auto":
        return precision
    if gpu_count(nodes) or cpu_has_bf16():
        return "bf16"
    return "fp32"


def _resolve_engine(cluster: Cluster) -> Cluster:
    """Resolve the sampler's engine. GPUs that the settings describe are taken to have vLLM, even if it is not here."""
    sampler = cluster.roles.sampler
    if sampler.engine != "auto":
        return cluster
    uses_vllm = sampler.needs_vllm or gpu_count(cluster.nodes) or find_spec("vllm")
    engine = "vllm" if uses_vllm else "builtin"
    return cluster.with_roles({"sampler": {"engine": engine}})


def _conditions(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec], precision: str) -> Conditions:
    gpu_memory = min((node.gpu_memory for node in nodes if node.gpus), default=0)
    if not workload.syncs:
        return Conditions(precision, gpu_memory, sync_bucket=0, agents_at_once=cluster.agents_at_once)
    sync_bucket = cluster.roles.sampler.sync_bucket_mib * MIB
    transport = transport_of(cluster, on_gpu=gpu_memory > 0)
    return Conditions(precision, gpu_memory, sync_bucket, transport, cluster.agents_at_once)


def _share_of_room(share: float, load: Load) -> float:
    """Return a ceiling at this share of a site's room. What vLLM fills on purpose may be full."""
    site = load.site
    if site.is_filled_on_purpose or site.is_vllm_share:
        return site.room
    return share * site.room
