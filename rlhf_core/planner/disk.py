"""What a stage writes, and whether the disks have room for it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ..storage.checkpoints import KEEP, has_ended
from ..storage.runs import open_store
from .search.forecast import Forecast


@dataclass(frozen=True)
class Disk:
    folder: Path
    needed: int
    #: None where the plan is for other machines.
    room: int | None

    @property
    def is_short(self) -> bool:
        return self.room is not None and self.needed > self.room


@dataclass(frozen=True)
class DiskPlan:
    #: One checkpoint of all the stage's learners, and the models that it publishes.
    checkpoint_bytes: int
    model_bytes: int
    #: The workspace's disk, and the store's if that is another.
    disks: tuple[Disk, ...]
    #: What it takes in a store on S3.
    remote_bytes: int = 0

    @property
    def disk_bytes(self) -> int:
        return sum(disk.needed for disk in self.disks)

    @property
    def shares_store(self) -> bool:
        """Whether the store is on the workspace's disk."""
        return len(self.disks) == 1 and not self.remote_bytes

    @property
    def short(self) -> Disk | None:
        return next((disk for disk in self.disks if disk.is_short), None)


def _existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if each.exists())


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def plan_disk(root: Path, stage: str, forecast: Forecast, earlier_bytes: int, is_here: bool) -> DiskPlan:
    """Plan a stage's peak on disk, beside the `earlier_bytes` that the stages before it have yet to write."""
    models = forecast.workload.models
    checkpoint = sum(model.checkpoint_bytes for model in models)
    published = [model for model in models if model.name == "policy" and model.learns]
    model = sum(forecast.conditions.width * each.shape.elements * (1 + each.keeps_average) for each in published)

    def disk(folder: Path, needed: int, reused: int = 0) -> Disk:
        return Disk(folder, needed, shutil.disk_usage(_existing(folder)).free + reused if is_here else None)

    # DVC copies the model into its cache once the checkpoints are gone. The two then become one file.
    in_workspace = earlier_bytes + 2 * model
    # The kept checkpoints, the one being written, and the exported model.
    in_store = (KEEP + 1) * checkpoint + model
    # Each of those checkpoints may have another best step.
    in_store += (KEEP + 1) * model * any(each.keeps_best for each in published)
    store = open_store(root, forecast.cluster)
    if not store.is_local:
        return DiskPlan(checkpoint, model, (disk(root, in_workspace),), in_store)
    folder = Path(store.url)
    resumable = sum(_size(Path(each.url)) for each in (store / "checkpoints" / stage).children() if not has_ended(each))
    if _existing(folder).stat().st_dev == root.stat().st_dev:
        return DiskPlan(checkpoint, model, (disk(root, max(in_workspace, earlier_bytes + in_store), resumable),))
    return DiskPlan(checkpoint, model, (disk(root, in_workspace), disk(folder, in_store, resumable)))
