"""Sets up the cells of a sweep: checks each, makes its folder, names it, and finds those that are finished."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE, load_settings
from ...config.yaml_files import read_yaml
from ...errors import InputError
from ...storage.runs import digest_of
from ..dvc.pipeline_file import DVC_FILE
from ..dvc.repository import stages_up_to
from ..dvc.sharing import source_paths
from ..git import git
from ..inputs.judgement_recovery import recover_judgements
from ..inputs.refreshing import refresh_inputs
from ..inputs.start_link import link_start
from ..rounds.steps import require_start
from .cell_folders import make_cell, remove_cell, unfinished_cells
from .grid import Combination, Grid, combinations, first_seeded_stage
from .names import LONGEST_NAME, require_valid_name
from .refs import experiment_refs

#: A larger file is known by its size and its time of change, as hashing a model takes minutes.
_LARGEST_HASHED_BYTES = 2**24
_SHOWN_DIGITS = 6


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    #: The name of the experiment that it becomes.
    name: str
    combination: Combination
    #: Its own workspace.
    root: Path
    #: The stages that it runs, in order, each with its seed.
    seeds: dict[str, int]
    #: A hash of all that its result depends on.
    digest: str

    @property
    def note(self) -> str:
        """The line in its experiment's commit by which a later sweep knows that the cell is finished."""
        return f"Sweep-Cell: {self.digest}"


def _file_stamp(file: Path) -> str:
    status = file.stat()
    if status.st_size > _LARGEST_HASHED_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}"
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _digest(cell: Path, seeds: Mapping[str, int]) -> str:
    """Hash a cell's settings, its pipeline, and the data, code and models that its stages read."""
    files = []
    for path in source_paths(cell, seeds):
        files.append(cell / path)
        for folder, _, names in os.walk(cell / path, followlinks=True):
            files += [Path(folder, name) for name in names]
    stamps = {os.path.relpath(file, cell): _file_stamp(file) for file in files if file.is_file()}
    stamps.pop(PARAMS_FILE, None)  # its comments and its order do not count

    entries = read_yaml(cell / DVC_FILE)["stages"]
    pipeline = {stage: entries.get(stage) for stage in seeds}
    params = load_settings(cell).params.model_dump(mode="json")
    own_params = {key: value for key, value in read_yaml(cell / PARAMS_FILE).items() if key not in params}
    return digest_of({"files": stamps, "pipeline": pipeline, "params": params | own_params, "seeds": dict(seeds)})


def _name(prefix: str | None, combination: Combination, digest: str) -> str:
    """Name a cell by its values. Without a prefix its hash follows, so that the same grid can be run on other data."""
    if prefix is not None:
        return f"{prefix}-{combination.label}"
    label = combination.label[: LONGEST_NAME - _SHOWN_DIGITS - 1].rstrip("-._")
    return f"{label}-{digest[:_SHOWN_DIGITS]}"


def is_finished(root: Path, cell: Cell) -> bool:
    """Return whether a cell's experiment exists. If another experiment has its name, the cell is refused."""
    ref = experiment_refs(root).get(cell.name)
    if ref is None:
        return False
    if cell.note not in git(root, "cat-file", "commit", ref.commit).splitlines():
        raise InputError(
            f"There is already an experiment {cell.name}, made from other settings, data or code. "
            f"Give the sweep another --name, or run `rlhf experiments --remove {cell.name}`."
        )
    return True


@dataclass(frozen=True)
class Sweep:
    """What a sweep is asked to do."""

    root: Path
    #: Each cell runs this stage, and those that it needs.
    stage: str
    grid: Grid
    #: The settings that change alike in all cells, by dotted key.
    settings: Mapping[str, Any]
    #: The start of each experiment's name.
    prefix: str | None = None
    #: The first stage that gets a cell's own seed.
    seed_from: str | None = None

    def check(self) -> list[Combination]:
        """Refuse what is wrong with the grid or the names, and return the combinations. Writes nothing."""
        found = combinations(self.root, self.grid, self.settings)
        stages_up_to(self.root, [self.stage])
        if self.prefix is not None:
            for combination in found:
                require_valid_name(self.root, _name(self.prefix, combination, ""))
        return found

    def make_cells(self, say: Callable[[str], None]) -> list[Cell]:
        """Make the folders of all cells. If one is refused, none is left but those that earlier sweeps began."""
        found = self.check()
        recover_judgements(self.root)
        earlier_cells = set(unfinished_cells(self.root))
        try:
            cells = [self._make_cell(combination, say) for combination in found]
            self._require_own_names(cells)
        except InputError:
            for folder in set(unfinished_cells(self.root)) - earlier_cells:
                remove_cell(self.root, folder)
            raise
        return cells

    def _make_cell(self, combination: Combination, say: Callable[[str], None]) -> Cell:
        folder = make_cell(self.root, combination)
        stages = list(stages_up_to(folder, [self.stage]))
        seeds = self._seeds(folder, stages, combination)
        try:
            params = refresh_inputs(folder, say).params
            if "ppo" in stages:
                require_start(folder, params)
                link_start(folder, params)
        except InputError as error:
            raise InputError(f"The cell {combination.text}: {error}") from None

        digest = _digest(folder, seeds)
        return Cell(_name(self.prefix, combination, digest), combination, folder, seeds, digest)

    def _seeds(self, folder: Path, stages: Sequence[str], combination: Combination) -> dict[str, int]:
        first_seeded = stages.index(first_seeded_stage(folder, stages, self.grid, self.seed_from))
        shared_seed = load_settings(self.root, self.settings).params.seed
        seeds = dict.fromkeys(stages[:first_seeded], shared_seed)
        return seeds | dict.fromkeys(stages[first_seeded:], combination.settings.params.seed)

    def _require_own_names(self, cells: Sequence[Cell]) -> None:
        names = [cell.name for cell in cells]
        for cell in cells:
            if names.count(cell.name) > 1:
                raise InputError(f"Two cells would both be named {cell.name}. Without --name, each gets its own.")
            require_valid_name(self.root, cell.name)
            is_finished(self.root, cell)
