"""The Python API for experiments and sweeps, which is also behind `rlhf sweep` and `rlhf experiments`.

Imports are inside the functions, so that `import rlhf_flows` is quick.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from rlhf_core.runtime.process_setup import prepare_environment

from .api_types import AnyPath
from .experiment_types import CellResult, ExperimentSummary
from .user_functions import plain_value, sharing_module_path


@sharing_module_path()
def sweep(
    workspace: AnyPath,
    stage: str,
    grid: Mapping[str, Sequence[Any]],
    *,
    settings: Mapping[str, Any] | None = None,
    name: str | None = None,
    jobs: int | None = None,
    seed_from: str | None = None,
) -> list[CellResult]:
    """Run up to `stage` once for each combination of the grid's values, and keep each run as an experiment.

    `grid` maps dotted keys to lists, as in `{"seed": [0, 1]}`, and `settings` holds for all cells. The workspace's
    own files stay as they are. A cell that fails raises nothing: its result has an `error`.
    """
    from rlhf_core.workspace.experiments.cells import Sweep
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    # Mistakes are reported before the seconds that Prefect takes to start.
    root = find_workspace(Path(workspace))
    values = plain_value(grid, root)
    changes = plain_value(settings or {}, root)
    Sweep(root, stage, values, changes, name, seed_from).check()

    from .server import prefect_server
    from .sweeps import sweep as sweep_flow

    lists = {key: list(items) for key, items in values.items()}
    with prefect_server(root):
        return cast(list[CellResult], sweep_flow(str(root), stage, lists, changes, name, jobs, seed_from))


def experiments(workspace: AnyPath = ".") -> list[ExperimentSummary]:
    """Return each experiment's name, settings and metrics, the oldest first."""
    from rlhf_core.workspace.experiments.reading import list_experiments
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    found = list_experiments(find_workspace(Path(workspace)))
    return [{"name": one.name, "settings": one.settings, "metrics": one.metrics} for one in found]


def remove_experiments(workspace: AnyPath, names: Sequence[str]) -> None:
    """Remove these experiments, or none if one is unknown. `rlhf clean` then frees their space."""
    from rlhf_core.workspace.experiments import refs
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    refs.remove_experiments(find_workspace(Path(workspace)), names)
