"""What the Python API returns for experiments and sweeps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict


class ExperimentSummary(TypedDict):
    """An experiment, as `rlhf experiments --json` prints it."""

    name: str
    #: All of its `params.yaml`, by dotted key.
    settings: dict[str, Any]
    #: The metrics of each of its stages, by the stage's name.
    metrics: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class CellResult:
    """How one cell of a sweep ended."""

    #: The name of its experiment, which exists unless the cell failed.
    name: str
    #: Its value for each key of the grid.
    settings: dict[str, Any]
    #: The metrics of each of its stages, by the stage's name.
    metrics: dict[str, dict[str, Any]]
    #: Why it failed, if it did.
    error: str | None = None
    #: A failed cell's workspace, with its logs. `rlhf explain` works there.
    folder: Path | None = None
