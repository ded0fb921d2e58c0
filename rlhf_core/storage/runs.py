"""A workspace's part of the store, which other workspaces and clones may share.

Each run of a stage has a folder for its checkpoints. Its label says whose it is, and which inputs the run has. A
workspace may read any run's checkpoints, and deletes only its own.
"""

import copy
import hashlib
import json
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.cluster import Cluster
from ..config.files import PARAMS_FILE
from ..config.yaml_files import write_whole
from ..errors import require_format
from .checkpoints import MANIFEST, has_ended, steps_in
from .journal import FOLDER
from .store import Store

LABEL = "run.json"
FORMAT = 1
#: A random name, which git does not carry into a clone.
TOKEN_FILE = f"{FOLDER}/workspace-id"
#: The folders for files on their way to or from the nodes.
AREAS = ("models", "exports", "checks")
#: Checkpoints of other inputs than the present ones are kept for this long, in case the change is undone.
ABANDONED_SECONDS = 7 * 24 * 3600


def digest_of(inputs: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def family_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a run's inputs without the settings in which it may differ from a run that it goes on from."""
    family = copy.deepcopy(dict(inputs))
    for name in ("steps", "extend"):
        family.get(PARAMS_FILE, {}).get("ppo", {}).pop(name, None)
    return family


def open_store(root: Path, cluster: Cluster) -> Store:
    address = cluster.store if "://" in cluster.store else str(root / Path(cluster.store).expanduser())
    return Store(address, cluster.store_wait_seconds)


@dataclass(frozen=True)
class Run:
    """The folder of one run's checkpoints."""

    place: Store
    is_own: bool
    #: DVC's hashes and the settings. None for a folder with no label.
    inputs: Mapping[str, Any] | None

    def saved_at(self) -> float:
        """When its newest checkpoint was written, or 0 if it has none."""
        times = [0.0]
        for step in steps_in(self.place):
            with suppress(FileNotFoundError, ValueError, KeyError):
                times.append(json.loads((step / MANIFEST).read_text())["time"])
        return max(times)


@dataclass(frozen=True)
class WorkspaceStore:
    root: Path
    store: Store

    @cached_property
    def is_private(self) -> bool:
        """Whether the store lies in the workspace. It then moves with it, and all that it holds is the workspace's."""
        return self.store.is_local and Path(self.store.url).resolve().is_relative_to(self.root.resolve())

    @cached_property
    def owner(self) -> str:
        """The workspace's name in the store. A copy has the same token, so the name includes the path."""
        if self.is_private:
            return "local"
        token = self.root / TOKEN_FILE
        if not token.exists():
            token.parent.mkdir(exist_ok=True)
            write_whole(token, uuid.uuid4().hex)
        return digest_of({"token": token.read_text(), "path": str(self.root.resolve())})[:12]

    def area(self, name: str) -> Store:
        """The workspace's own folder within one of `AREAS`."""
        return self.store / name if self.is_private else self.store / name / self.owner

    def run_at(self, place: Store) -> Run:
        """Read a folder's label."""
        if LABEL not in place.sizes():
            return Run(place, self.is_private, None)
        label = json.loads((place / LABEL).read_text())
        require_format((place / LABEL).url, label["format"], FORMAT)
        return Run(place, self.is_private or label["owner"] == self.owner, label["inputs"])

    def runs(self, stage: str) -> list[Run]:
        """List the stage's runs, whoever's they are."""
        return [self.run_at(place) for place in (self.store / "checkpoints" / stage).children()]

    def own_runs(self, stage: str) -> list[Run]:
        return [run for run in self.runs(stage) if run.is_own]

    def label(self, place: Store, inputs: Mapping[str, Any]) -> None:
        """Mark a folder as that of this workspace's run with these inputs."""
        (place / LABEL).write_text(json.dumps({"format": FORMAT, "owner": self.owner, "inputs": inputs}))

    def place_for(self, stage: str, inputs: Mapping[str, Any]) -> Store:
        """Find the folder of this workspace's run with these inputs, or name a new one."""
        for run in self.own_runs(stage):
            if run.inputs == inputs:
                return run.place
        return self.store / "checkpoints" / stage / f"{digest_of(inputs)}-{self.owner}"

    def prune(self, stage: str, latest: Store) -> None:
        """Delete what the stage's earlier finished runs have left, and the runs that were abandoned long ago."""
        for run in self.own_runs(stage):
            if run.place != latest and (has_ended(run.place) or run.saved_at() < time.time() - ABANDONED_SECONDS):
                run.place.remove()
