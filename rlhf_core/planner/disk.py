"""Counts what a stage writes, and checks whether the disks have room for it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ..storage.checkpoints import KEEP, has_ended
from ..storage.runs import open_store
from ..storage.store import Store
from .search.forecast import Forecast


@dataclass(frozen=True)
class Disk:
    """One disk, with the bytes that a stage needs of it at its peak."""

    folder: Path
    needed: int
    #: None where the plan is for other machines.
    room: int | None

    @property
    def is_short(self) -> bool:
        """Whether the stage would fill it."""
        return self.room is not None and self.needed > self.room


@dataclass(frozen=True)
class DiskPlan:
    """What one stage writes."""

    #: One checkpoint of all the stage's learners.
    checkpoint_bytes: int
    #: The models that it publishes.
    model_bytes: int
    #: The workspace's disk, and the store's if that is another.
    disks: tuple[Disk, ...]
    #: What it takes in a store on S3.
    remote_bytes: int = 0

    @property
    def disk_bytes(self) -> int:
        """The bytes that it needs on all local disks together."""
        return sum(disk.needed for disk in self.disks)

    @property
    def shares_store(self) -> bool:
        """Whether the store is on the workspace's disk."""
        return len(self.disks) == 1 and not self.remote_bytes

    @property
    def short_disk(self) -> Disk | None:
        """The first disk that the stage would fill, if there is one."""
        for disk in self.disks:
            if disk.is_short:
                return disk
        return None


def plan_disk(root: Path, stage: str, forecast: Forecast, earlier_bytes: int, is_this_machine: bool) -> DiskPlan:
    """Plan a stage's peak on disk, beside the `earlier_bytes` that the stages before it have yet to write."""
    checkpoint_bytes = sum(model.checkpoint_bytes for model in forecast.workload.models)

    model_bytes = 0
    policy = forecast.workload.trained_policy
    if policy:
        model_bytes = forecast.conditions.model_bytes(policy.shape)
        if policy.keeps_average:
            model_bytes *= 2

    # DVC copies the model into its cache once the checkpoints are gone. The two then become one file.
    in_workspace = earlier_bytes + 2 * model_bytes

    checkpoints = KEEP + 1  # those that are kept, and the one that is being written
    in_store = checkpoints * checkpoint_bytes + model_bytes
    if policy and policy.keeps_best:  # each of those checkpoints may have another best step
        in_store += checkpoints * model_bytes

    def disk(folder: Path, needed: int, reused: int = 0) -> Disk:
        if not is_this_machine:
            return Disk(folder, needed, room=None)
        free = shutil.disk_usage(_nearest_existing(folder)).free
        return Disk(folder, needed, room=free + reused)

    store = open_store(root, forecast.cluster)
    if not store.is_local:
        return DiskPlan(checkpoint_bytes, model_bytes, (disk(root, in_workspace),), remote_bytes=in_store)

    store_folder = Path(store.url)
    resumable = _resumable_bytes(store, stage)
    if _nearest_existing(store_folder).stat().st_dev == root.stat().st_dev:
        needed = max(in_workspace, earlier_bytes + in_store)
        return DiskPlan(checkpoint_bytes, model_bytes, (disk(root, needed, resumable),))
    return DiskPlan(checkpoint_bytes, model_bytes, (disk(root, in_workspace), disk(store_folder, in_store, resumable)))


def _resumable_bytes(store: Store, stage: str) -> int:
    """Count the checkpoints of the stage's unfinished runs in a local store. Their room is the stage's to use."""
    total = 0
    for run in (store / "checkpoints" / stage).children():
        if not has_ended(run):
            total += sum(file.stat().st_size for file in Path(run.url).rglob("*") if file.is_file())
    return total


def _nearest_existing(folder: Path) -> Path:
    """Return the folder or, if it has yet to be made, its nearest parent that exists."""
    return next(path for path in (folder, *folder.parents) if path.exists())
