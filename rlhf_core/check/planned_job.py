"""The workspace's real job, whose layout the check copies and whose sizes give its measurements a meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.cluster import Cluster
from ..config.files import Settings
from ..config.hardware import NodeSpec
from ..planner.plan import plan_stages, size_text
from ..planner.search.gpu_allocation import with_written_workers
from ..stage_inputs.model_locations import ModelLocations
from ..stages.table import STAGES


@dataclass(frozen=True)
class PlannedJob:
    #: The stage with the largest checkpoint, and the cluster with that stage's layouts.
    stage: str
    cluster: Cluster
    roles: tuple[str, ...]
    checkpoint_bytes: int
    model_bytes: int


def planned_job(root: Path, settings: Settings, nodes: Sequence[NodeSpec]) -> PlannedJob | None:
    """Plan the stages for these nodes. None if no stage trains."""
    sources = ModelLocations(root, settings.params, ahead=True)
    plans = plan_stages(root, settings, [stage.planned(sources) for stage in STAGES.values()], nodes)
    largest = max(plans, key=lambda plan: (plan.checkpoint_bytes, len(plan.forecast.workload.models)))
    if not largest.checkpoint_bytes:
        return None
    roles = tuple(dict.fromkeys(role for plan in plans for role in plan.forecast.workload.roles))
    # The check starts every stage's roles, so it divides the GPUs among those anew.
    cluster = with_written_workers(largest.cluster, settings.cluster)
    return PlannedJob(largest.stage, cluster, roles, largest.checkpoint_bytes, largest.disk.model_bytes)


def rate_text(rate: float) -> str:
    return f"{size_text(rate)}/s"


def time_text(what: str, size: float, rate: float) -> str:
    seconds = size / rate
    duration = f"{seconds / 60:,.0f} min" if seconds >= 120 else f"{seconds:.1f} s"
    return f" At that rate, {what} ({size_text(size)}) takes {duration}."
