"""A stage's checkpoints in the store. One exists only once its manifest is written."""

import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from ..config.cluster import Cluster
from ..errors import require_format
from ..runtime.events import Reporter
from .store import Store, checksum

FORMAT = 1
MANIFEST = "manifest.json"
#: Checkpoints to keep. If the newest is damaged, the one before it is used.
KEEP = 2
#: Checkpoints of other inputs than the present ones are kept for this long, in case the change is undone.
ABANDONED_SECONDS = 7 * 24 * 3600


class Saveable(Protocol):
    def save(self, target: Store) -> dict[str, Any]:
        """Write the state to `target`. Returns what `restore` needs, with each file's checksum under `files`."""

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None: ...


def _manifest(place: Store) -> dict[str, Any] | None:
    """Read a checkpoint's manifest and verify its files. None if any part is missing or damaged."""
    try:
        manifest = json.loads((place / MANIFEST).read_text())
        require_format(f"The checkpoint {place.url}", manifest["format"], FORMAT)
        for name, saved in manifest["learners"].items():
            for file, expected in saved["files"].items():
                with (place / name / file).local_file() as path:
                    if checksum(path) != expected:
                        return None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return manifest


def open_store(root: Path, cluster: Cluster) -> Store:
    address = cluster.store if "://" in cluster.store else str(root / Path(cluster.store).expanduser())
    return Store(address, cluster.store_wait_seconds)


def checkpoint_place(store: Store, stage: str, inputs: Mapping[str, Any]) -> Store:
    return store / "checkpoints" / stage / hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def prune_abandoned(store: Store, stage: str) -> None:
    def saved_at(place: Store) -> float:
        try:
            return json.loads((place / MANIFEST).read_text())["time"]
        except (FileNotFoundError, ValueError, KeyError):
            return 0.0

    for place in (store / "checkpoints" / stage).children():
        # With no manifest at all, its first checkpoint may be being written by another workspace.
        if 0 < max(map(saved_at, place.children()), default=0) < time.time() - ABANDONED_SECONDS:
            place.remove()


class Checkpoints:
    def __init__(self, place: Store, cluster: Cluster, report: Reporter) -> None:
        """Keep checkpoints in `place`. It is named by a hash of the stage's inputs, so other inputs never use it."""
        self.place, self.cluster, self.report = place, cluster, report
        self._saved_at = time.monotonic()

    def restore(self, learners: Mapping[str, Saveable]) -> tuple[int, Any]:
        """Load the newest whole checkpoint. Returns its step and the driver's state, or 0 and None."""
        for place in reversed(self.place.children()):
            if (place / MANIFEST).exists():
                self.report.phase("restoring", len(learners), "models")
                if manifest := _manifest(place):
                    for name, learner in learners.items():
                        learner.restore(place / name, manifest["learners"][name])
                        self.report.advance()
                    self.report.note(f"Resuming after step {manifest['step']}.")
                    self._saved_at = time.monotonic()
                    return manifest["step"], manifest["state"]
                self.report.warn(f"The checkpoint {place.name} is damaged, so an earlier one is used if there is one.")
            place.remove()
        return 0, None

    def offer(self, step: int, state: Any, learners: Mapping[str, Saveable]) -> None:
        """Save a checkpoint if one is due, and delete the older ones. `state` must be JSON."""
        every = self.cluster.checkpoint_every_steps
        elapsed = time.monotonic() - self._saved_at
        too_early = step % every != 0 if every else elapsed < self.cluster.checkpoint_every_seconds
        if too_early:
            return
        place = self.place / f"step-{step:08d}"
        self.report.emit("activity", name="saving")
        saved = {name: learner.save(place / name) for name, learner in learners.items()}
        manifest = {"format": FORMAT, "time": time.time(), "step": step, "state": state, "learners": saved}
        (place / MANIFEST).write_text(json.dumps(manifest))
        for old in self.place.children()[:-KEEP]:
            (old / MANIFEST).remove()
            old.remove()
        self.report.emit("activity", name=None)
        self._saved_at = time.monotonic()
