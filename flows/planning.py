"""Plans the memory and disk of a job's stages, for `rlhf plan` and for the Python API."""

from pathlib import Path

from rlhf_core.config.files import Settings
from rlhf_core.models.remote_code import consent_to_code
from rlhf_core.planner.plan import MemoryPlan, plan_stages
from rlhf_core.runtime.process_setup import import_quickly
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.dvc.repository import require_known


def plan_job(root: Path, settings: Settings, stage: str | None) -> list[MemoryPlan]:
    """Plan one stage, or else all. The stages' inputs need not exist yet."""
    stages = list(STAGES)
    if stage:
        require_known(stage, stages)
        stages = [stage]

    consent_to_code(settings.cluster.trust_remote_code)
    import_quickly("rlhf_core.planner.measure.model_builder")
    locations = ModelLocations(root, settings.params, ahead=True)
    return list(plan_stages(root, settings, [STAGES[name].planned(locations) for name in stages]))
