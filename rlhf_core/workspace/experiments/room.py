"""Finds how many cells of a sweep the hardware has room for."""

from ...config.files import load_settings
from ...errors import InputError
from ...models.remote_code import consent_to_code
from ...planner.measure.hardware import visible_gpus
from ...stage_inputs.model_locations import ModelLocations
from ...stages.table import STAGES
from .cells import Cell


def cells_side_by_side(cell: Cell) -> int:
    """Count the cells like this one that fit at once, by its plan. A larger cell waits its turn in the queue."""
    settings = load_settings(cell.root)
    if settings.cluster.ray_address == "local" and not visible_gpus():  # one cell computes on all the cores
        return 1

    from ...cluster.room import jobs_side_by_side  # it imports Ray

    consent_to_code(settings.cluster.trust_remote_code)
    try:
        locations = ModelLocations(cell.root, settings.params, ahead=True)
        stages = [STAGES[name].planned(locations) for name in cell.seeds if name in STAGES]
        return jobs_side_by_side(cell.root, settings, stages)
    except InputError:  # the cell will fail with this reason, and the others may not
        return 1
