"""Finds a workspace's folders in the store, which other workspaces and clones may share.

Each run of a stage has a folder for its checkpoints. A label in it names the workspace that owns it, and the run's
inputs. A workspace may read any run's checkpoints, and deletes only its own.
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
from ..config.yaml_files import write_atomically
from ..errors import require_format
from .checkpoints import MANIFEST, checkpoints_in, has_ended
from .journal import FOLDER
from .store import Store

LABEL = "run.json"
FORMAT = 1
#: Holds a random name for the workspace. git does not carry it into a clone.
TOKEN_FILE = f"{FOLDER}/workspace-id"
#: The folders for files on their way to or from the nodes.
AREAS = ("models", "exports", "checks")
#: Checkpoints of other inputs than the present ones are kept for this long, in case the change is undone.
ABANDONED_SECONDS = 7 * 24 * 3600


def digest_of(inputs: Mapping[str, Any]) -> str:
    """Return a hash of a run's inputs that is short enough to name a folder."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def family_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a run's inputs without `ppo.steps` and `ppo.extend`.

    Runs that differ only in these are one family: a longer one can continue from a shorter one's checkpoint.
    """
    family = copy.deepcopy(dict(inputs))
    ppo = family.get(PARAMS_FILE, {}).get("ppo", {})
    ppo.pop("steps", None)
    ppo.pop("extend", None)
    return family


def open_store(root: Path, cluster: Cluster) -> Store:
    """Return the store that the settings name. A relative path starts at the workspace."""
    url = cluster.store
    if "://" not in url:
        url = str(root / Path(url).expanduser())
    return Store(url, patience=cluster.store_wait_seconds)


@dataclass(frozen=True)
class Run:
    """The folder of one run's checkpoints."""

    place: Store
    #: Whether it belongs to this workspace.
    is_own: bool
    #: DVC's hashes and the settings. None for a folder with no label.
    inputs: Mapping[str, Any] | None

    def saved_at(self) -> float:
        """Return the time at which its newest checkpoint was written, or 0 if it has none."""
        times = [0.0]
        for checkpoint in checkpoints_in(self.place):
            with suppress(FileNotFoundError, ValueError, KeyError):
                manifest = json.loads((checkpoint / MANIFEST).read_text())
                times.append(manifest["time"])
        return max(times)


@dataclass(frozen=True)
class WorkspaceStore:
    """The store as one workspace sees it: which folders are its own, and where its new ones go."""

    root: Path
    store: Store

    @cached_property
    def is_private(self) -> bool:
        """Whether the store lies inside the workspace. It then moves with the workspace, which owns all of it."""
        return self.store.is_local and Path(self.store.url).resolve().is_relative_to(self.root.resolve())

    @cached_property
    def owner(self) -> str:
        """The workspace's name in the store."""
        if self.is_private:
            return "local"

        token_file = self.root / TOKEN_FILE
        if not token_file.exists():
            token_file.parent.mkdir(exist_ok=True)
            write_atomically(token_file, uuid.uuid4().hex)
        # A copy of the workspace has the same token, so the name includes the path.
        return digest_of({"token": token_file.read_text(), "path": str(self.root.resolve())})[:12]

    def area(self, name: str) -> Store:
        """Return the workspace's own folder within one of `AREAS`."""
        if self.is_private:
            return self.store / name
        return self.store / name / self.owner

    def run_at(self, place: Store) -> Run:
        """Describe the run in a folder, from its label."""
        if LABEL not in place.sizes():
            return Run(place, is_own=self.is_private, inputs=None)

        label_file = place / LABEL
        label = json.loads(label_file.read_text())
        require_format(label_file.url, label["format"], FORMAT)
        is_own = self.is_private or label["owner"] == self.owner
        return Run(place, is_own, label["inputs"])

    def runs(self, stage: str) -> list[Run]:
        """List a stage's runs, of all workspaces."""
        return [self.run_at(place) for place in (self.store / "checkpoints" / stage).children()]

    def own_runs(self, stage: str) -> list[Run]:
        """List this workspace's runs of a stage."""
        return [run for run in self.runs(stage) if run.is_own]

    def label(self, place: Store, inputs: Mapping[str, Any]) -> None:
        """Label a folder as this workspace's run with these inputs."""
        (place / LABEL).write_text(json.dumps({"format": FORMAT, "owner": self.owner, "inputs": inputs}))

    def place_for(self, stage: str, inputs: Mapping[str, Any]) -> Store:
        """Find the folder of this workspace's run with these inputs, or name a new one."""
        for run in self.own_runs(stage):
            if run.inputs == inputs:
                return run.place
        return self.store / "checkpoints" / stage / f"{digest_of(inputs)}-{self.owner}"

    def prune(self, stage: str, latest: Store) -> None:
        """Delete this workspace's runs of a stage that have finished or were abandoned long ago, except `latest`."""
        for run in self.own_runs(stage):
            if run.place == latest:
                continue
            if has_ended(run.place) or run.saved_at() < time.time() - ABANDONED_SECONDS:
                run.place.remove()
