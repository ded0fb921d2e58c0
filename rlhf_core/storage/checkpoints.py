"""Saves and restores a stage's checkpoints in the store.

A checkpoint is a folder such as `step-00000040`, with a subfolder for each model that is trained. Its manifest is
written last and deleted first, so a checkpoint is complete exactly when it has one.
"""

import functools
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from ..config.cluster import Cluster
from ..errors import require_format
from ..runtime import signals
from ..runtime.events import Reporter
from ..runtime.threads import in_background
from .chunks import DamagedError
from .store import Store

FORMAT = 2
MANIFEST = "manifest.json"
#: An empty file that marks the last checkpoint of a finished stage. A longer run can continue from that checkpoint.
ENDED = "ended"
#: Checkpoints to keep. If the newest is damaged, the one before it is used.
KEEP = 2


class Saveable(Protocol):
    """Something whose state goes into a checkpoint, such as a model with its optimizer."""

    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        """Start writing the state, and return what `restore` will need.

        The result lists under `indexes` the files that are written last. The save is complete once they all exist.
        """

    def finish_save(self, block: bool = True) -> None:
        """Wait for the writing to end, and raise its error if it had one."""

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        """Load the state from a checkpoint. `saved` is what `start_save` returned."""

    def reset(self) -> None:
        """Go back to the model that training started from."""


@dataclass(frozen=True)
class _FinishedStep:
    """A training step that can be saved."""

    number: int
    #: The driver's state, as JSON values.
    state: Any
    learners: Mapping[str, Saveable]


@dataclass(frozen=True)
class _PendingSave:
    """A checkpoint that is being written."""

    step: _FinishedStep
    #: Done once the manifest is written.
    committed: Future[None]


def read_manifest(place: Store) -> dict[str, Any]:
    """Read a checkpoint's `step`, `state` and `learners`. Raises `DamagedError` if the manifest is garbled."""
    try:
        manifest = json.loads((place / MANIFEST).read_text())
        require_format(f"The checkpoint {place.url}", manifest["format"], FORMAT)
        return {key: manifest[key] for key in ("step", "state", "learners")}
    except (ValueError, KeyError, TypeError):
        raise DamagedError("its manifest cannot be read") from None


def checkpoints_in(place: Store) -> list[Store]:
    """List the checkpoints in a run's folder, complete or not, oldest first."""
    return [child for child in place.children() if child.name.startswith("step-")]


def has_ended(place: Store) -> bool:
    """Return whether the run in this folder trained to its end."""
    return any((checkpoint / ENDED).exists() for checkpoint in checkpoints_in(place))


def _newest_complete(checkpoints: Sequence[Store]) -> Store | None:
    for checkpoint in reversed(checkpoints):
        if (checkpoint / MANIFEST).exists():
            return checkpoint
    return None


def _delete(checkpoint: Store) -> None:
    """Delete a checkpoint. The manifest goes first, so that a half-deleted one never looks complete."""
    (checkpoint / MANIFEST).remove()
    checkpoint.remove()


def keep_as_ended(place: Store) -> None:
    """Mark the newest complete checkpoint as the end of its run, and delete the others."""
    checkpoints = checkpoints_in(place)
    newest = _newest_complete(checkpoints)
    for checkpoint in checkpoints:
        if checkpoint != newest:
            _delete(checkpoint)

    if newest:
        (newest / ENDED).write_text("")
    else:
        place.remove()


def _has_files(folder: Store, names: Sequence[str]) -> bool:
    present = {file.name for file in folder.children()}
    return present.issuperset(names)


class Checkpoints:
    """Saves and restores the checkpoints of one attempt at a stage. Training goes on while the ranks write one.

    A training loop uses it like this:

        done, state = checkpoints.restore(learners)
        for step in range(done + 1, steps + 1):
            with checkpoints.taking_step():
                state = train_one_step()
                checkpoints.offer(step, state, learners)
    """

    def __init__(self, place: Store, cluster: Cluster, report: Reporter, others: Sequence[Store] = ()) -> None:
        """Keep checkpoints in `place`. The run may also resume from one of the `others`, which it only reads."""
        self.place = place
        self.cluster = cluster
        self.report = report
        self.others = list(others)
        self.has_saved = False
        self.restored_from: Store | None = None

        self._saved_at = time.monotonic()
        #: The last step that was offered, unless it is saved or being saved.
        self._unsaved: _FinishedStep | None = None
        self._pending: _PendingSave | None = None
        self._abandoned = threading.Event()

    def restore(self, learners: Mapping[str, Saveable]) -> tuple[int, Any]:
        """Load the newest complete checkpoint, and return its step and state. Returns 0 and None if there is none.

        This run's newer checkpoints that turn out to be incomplete or damaged are deleted.
        """
        own_checkpoints = checkpoints_in(self.place)
        newest_first = sorted([*own_checkpoints, *self.others], key=lambda checkpoint: checkpoint.name, reverse=True)

        is_half_loaded = False
        for checkpoint in newest_first:
            files = checkpoint.sizes()
            if MANIFEST in files:
                try:
                    return self._load(checkpoint, learners)
                except DamagedError as error:
                    is_half_loaded = True
                    self.report.warn(
                        f"The checkpoint {checkpoint.name} is damaged ({error}), "
                        "so an earlier one is used if there is one."
                    )
            if files and checkpoint in own_checkpoints:  # an empty listing may be the store's fault
                checkpoint.remove()

        if is_half_loaded:
            for learner in learners.values():
                learner.reset()
        return 0, None

    def _load(self, checkpoint: Store, learners: Mapping[str, Saveable]) -> tuple[int, Any]:
        """Restore every learner from one checkpoint, and return its step and state."""
        self.report.phase("restoring", len(learners), "models")
        manifest = read_manifest(checkpoint)
        for name, learner in learners.items():
            learner.restore(checkpoint / name, manifest["learners"][name])
            self.report.advance()

        self.report.note(f"Resuming after step {manifest['step']}.")
        self._saved_at = time.monotonic()
        self.restored_from = checkpoint
        return manifest["step"], manifest["state"]

    @contextmanager
    def taking_step(self) -> Iterator[None]:
        """Guard a block that updates the learners. The block must end by calling `offer`.

        A stop signal waits for the block's end. If the block fails, the learners are between two steps, so they are
        not saved.
        """
        with signals.deferred():
            self._unsaved = None
            yield

    def offer(self, step: int, state: Any, learners: Mapping[str, Saveable], is_last: bool = False) -> None:
        """Note a finished step, and start to save it if a checkpoint is due. `state` must be JSON.

        A stop saves the last step that was offered. So until the next one is, `state` and the learners may change
        only inside `taking_step`.
        """
        self._unsaved = _FinishedStep(step, state, learners)
        self.finish(block=False)

        if self._is_due(step) and not is_last:
            self.report.emit("activity", name="saving")
            self.start_saving()
            self.report.emit("activity", name=None)

    def _is_due(self, step: int) -> bool:
        every_steps = self.cluster.checkpoint_every_steps
        if every_steps:
            return step % every_steps == 0
        return time.monotonic() - self._saved_at >= self.cluster.checkpoint_every_seconds

    def start_saving(self) -> None:
        """Start to save the last step that was offered, once the save before it has ended."""
        step = self._unsaved
        if step is None:
            return

        with signals.deferred():
            self.finish()
            self._unsaved = None
            self.has_saved = True

            checkpoint = self.place / f"step-{step.number:08d}"
            saved = {}
            for name, learner in step.learners.items():
                saved[name] = learner.start_save(checkpoint / name, self.cluster.checkpoint_in_background)

            # Encoded now, because training changes the state while the files are being written.
            manifest = json.dumps(
                {"format": FORMAT, "time": time.time(), "step": step.number, "state": step.state, "learners": saved}
            )
            committed = in_background(functools.partial(self._commit, checkpoint, saved, manifest))
            self._pending = _PendingSave(step, committed)
            self._saved_at = time.monotonic()

    def _commit(self, checkpoint: Store, saved: Mapping[str, Any], manifest: str) -> None:
        """Write the manifest once every rank has written its index, and delete the older checkpoints."""
        pause = 0.01
        for name, details in saved.items():
            while not _has_files(checkpoint / name, details["indexes"]):
                if self._abandoned.wait(pause):
                    return
                pause = min(2.0, 1.3 * pause)

        (checkpoint / MANIFEST).write_text(manifest)
        for old in checkpoints_in(self.place)[:-KEEP]:
            _delete(old)

    def finish(self, block: bool = True) -> None:
        """Wait until the checkpoint that is being written is complete. Without `block`, only raise its error."""
        pending = self._pending
        if pending is None:
            return

        for learner in pending.step.learners.values():
            learner.finish_save(block)
        if block or pending.committed.done():
            pending.committed.result()
            self._pending = None

    def states(self) -> list[Any]:
        """Return the driver's state at every step that this run could resume from.

        These are the step that a stop would save, the one being saved, and those of the complete checkpoints.
        """
        states = []
        if self._unsaved:
            states.append(self._unsaved.state)
        if self._pending:
            states.append(self._pending.step.state)
        for checkpoint in checkpoints_in(self.place):
            with suppress(FileNotFoundError, DamagedError):
                states.append(read_manifest(checkpoint)["state"])
        return states

    def save_now(self) -> int | None:
        """Save the last step that was offered, and wait. Returns its number, or None if it was saved already."""
        self.start_saving()
        if self._pending is None:
            return None

        number = self._pending.step.number
        self.finish()
        return number

    def close(self) -> None:
        """Give up a checkpoint that is still being written. No worker is asked, as one may be dead."""
        if self._pending:
            self._abandoned.set()
            wait([self._pending.committed], timeout=5)
