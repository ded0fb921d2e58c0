"""Plans the workspace's real job. The check copies its layouts, and scales its own measurements to its sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.cluster import Cluster
from ..config.files import Settings
from ..config.hardware import NodeSpec
from ..planner.plan import plan_stages, size_text
from ..planner.search.forecast import roles_of
from ..planner.search.gpu_allocation import with_written_workers
from ..stage_inputs.model_locations import ModelLocations
from ..stages.table import STAGES


@dataclass(frozen=True)
class PlannedJob:
    """The real job, represented by its stage with the largest checkpoint."""

    stage: str
    #: The cluster with that stage's layouts.
    cluster: Cluster
    #: The roles of all the job's stages.
    roles: tuple[str, ...]
    checkpoint_bytes: int
    model_bytes: int

    def time_estimate(self, action: str, size: float, bytes_per_second: float) -> str:
        """Write a sentence that says how long an action on `size` bytes would take at a measured rate."""
        seconds = size / bytes_per_second
        duration = f"{seconds / 60:,.0f} min" if seconds >= 120 else f"{seconds:.1f} s"
        return f"At that rate, {action} of {self.stage} ({size_text(size)}) takes {duration}."


def plan_job(root: Path, settings: Settings, nodes: Sequence[NodeSpec]) -> PlannedJob | None:
    """Plan all the stages for these nodes. Return None if no stage trains."""
    locations = ModelLocations(root, settings.params, ahead=True)
    stages = [stage.planned(locations) for stage in STAGES.values()]
    plans = plan_stages(root, settings, stages, nodes)

    largest = max(plans, key=lambda plan: (plan.checkpoint_bytes, len(plan.forecast.workload.models)))
    if not largest.checkpoint_bytes:
        return None

    return PlannedJob(
        stage=largest.stage,
        # The check starts every stage's roles, so it divides the GPUs among those anew.
        cluster=with_written_workers(largest.cluster, settings.cluster),
        roles=tuple(roles_of(plan.forecast for plan in plans)),
        checkpoint_bytes=largest.checkpoint_bytes,
        model_bytes=largest.disk.model_bytes,
    )
