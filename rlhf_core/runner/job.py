"""One run of a stage, as the command line describes it to the supervisor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import Settings, load_settings
from ..config.params import Params
from ..config.round import ROUND_FILE, Round, load_round
from ..stage_inputs.model_locations import ModelLocations
from ..stage_inputs.requests import SideJobLocations, StoredRequest
from ..stages.table import JOBS, SIDE_JOBS, StageDef

#: DVC's hash of each of a stage's dependencies, by path. A settings file has its values in place of a hash.
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A stage to run in a workspace, or a side job."""

    root: Path
    stage: str
    outputs: Sequence[str]
    #: Returns the stage's inputs as they are at the time of the call.
    input_hashes: Callable[[], Inputs]
    #: This stage and those that are known to follow it. It is None under plain DVC, which does not say.
    planned: Collection[str] | None
    #: Whether DVC has started the stage, and will record its outputs.
    is_under_dvc: bool = False
    #: Whether DVC was told to run it with `--force`.
    is_forced: bool = False
    #: What a side job was asked for. A stage has none.
    request: StoredRequest | None = None

    @property
    def definition(self) -> StageDef:
        """The job's row in the table of stages."""
        return (JOBS | SIDE_JOBS)[self.stage]

    @property
    def home(self) -> Path:
        """The folder of its settings, journal and outputs: the workspace, or a side job's own folder."""
        if self.request:
            return self.request.home
        return self.root

    def settings(self) -> Settings:
        """Read the settings that the job runs under."""
        return load_settings(self.home)

    def round(self) -> Round:
        """Read the workspace's present round. A side job may run outside a workspace, where there is none."""
        if self.request and not (self.root / ROUND_FILE).exists():
            return Round()
        return load_round(self.root)

    def locations(self, params: Params) -> ModelLocations:
        """Locate the models that the job may load."""
        if self.request:
            return SideJobLocations(self.root, params, self.request)
        return ModelLocations(self.root, params)
