"""A stage's checkpoints in the store. One exists only once its manifest is written."""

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
#: An empty file in the checkpoint that a finished stage has left, from which a longer run can go on.
ENDED = "ended"
#: Checkpoints to keep. If the newest is damaged, the one before it is used.
KEEP = 2


class Saveable(Protocol):
    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        """Start writing the state. Returns what `restore` needs, with the files that come last under `indexes`."""

    def finish_save(self, block: bool = True) -> None:
        """Wait for the writing to end, and raise its error if it had one."""

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None: ...

    def reset(self) -> None:
        """Go back to the model that training started from."""


@dataclass(frozen=True)
class _Step:
    number: int
    state: Any
    learners: Mapping[str, Saveable]


def read_manifest(place: Store) -> dict[str, Any]:
    try:
        manifest = json.loads((place / MANIFEST).read_text())
        require_format(f"The checkpoint {place.url}", manifest["format"], FORMAT)
        return {key: manifest[key] for key in ("step", "state", "learners")}
    except (ValueError, KeyError, TypeError):
        raise DamagedError("its manifest cannot be read") from None


def steps_in(place: Store) -> list[Store]:
    """List the checkpoints in a place, whole or not, oldest first."""
    return [child for child in place.children() if child.name.startswith("step-")]


def has_ended(place: Store) -> bool:
    return any((step / ENDED).exists() for step in steps_in(place))


def keep_as_ended(place: Store) -> None:
    """Mark the newest whole checkpoint as the end of its run, and delete the others."""
    steps = steps_in(place)
    newest = next((step for step in reversed(steps) if (step / MANIFEST).exists()), None)
    for step in steps:
        if step != newest:
            (step / MANIFEST).remove()
            step.remove()
    if newest:
        (newest / ENDED).write_text("")
    else:
        place.remove()


class Checkpoints:
    """The checkpoints of one attempt at a stage. Training goes on while the ranks write one."""

    def __init__(self, place: Store, cluster: Cluster, report: Reporter, others: Sequence[Store] = ()) -> None:
        """Keep checkpoints in `place`. The run may also go on from one of the `others`, which it only reads."""
        self.place, self.cluster, self.report = place, cluster, report
        self.others = list(others)
        self._saved_at = time.monotonic()
        #: The last step that was offered, unless it is saved or being saved.
        self._unsaved: _Step | None = None
        self._writing: tuple[_Step, Future[None]] | None = None
        self._abandoned = threading.Event()
        self.has_saved = False
        self.restored_from: Store | None = None

    def _load(self, place: Store, learners: Mapping[str, Saveable]) -> tuple[int, Any]:
        self.report.phase("restoring", len(learners), "models")
        manifest = read_manifest(place)
        for name, learner in learners.items():
            learner.restore(place / name, manifest["learners"][name])
            self.report.advance()
        self.report.note(f"Resuming after step {manifest['step']}.")
        self._saved_at = time.monotonic()
        return manifest["step"], manifest["state"]

    def restore(self, learners: Mapping[str, Saveable]) -> tuple[int, Any]:
        """Load the newest whole checkpoint. Returns its step and the state, or 0 and None."""
        own = steps_in(self.place)
        is_half_loaded = False
        for place in sorted([*own, *self.others], key=lambda place: place.name, reverse=True):
            files = place.sizes()
            try:
                if MANIFEST in files:
                    loaded, self.restored_from = self._load(place, learners), place
                    return loaded
            except DamagedError as error:
                is_half_loaded = True
                self.report.warn(
                    f"The checkpoint {place.name} is damaged ({error}), so an earlier one is used if there is one."
                )
            if files and place in own:  # an empty listing may be the store's fault
                place.remove()
        if is_half_loaded:
            for learner in learners.values():
                learner.reset()
        return 0, None

    @contextmanager
    def taking_step(self) -> Iterator[None]:
        """Change the learners inside the block, which ends by offering the step.

        A stop waits for the block's end. After an error inside it they are between two steps, and are not saved.
        """
        with signals.deferred():
            self._unsaved = None
            yield

    def offer(self, step: int, state: Any, learners: Mapping[str, Saveable], is_last: bool = False) -> None:
        """Note a finished step, and start to save it if a checkpoint is due. `state` must be JSON.

        A stop saves the last step that was offered. So until the next one is, `state` and the learners may change
        only inside `taking_step`.
        """
        self._unsaved = _Step(step, state, learners)
        self.finish(block=False)
        every = self.cluster.checkpoint_every_steps
        elapsed = time.monotonic() - self._saved_at
        is_due = step % every == 0 if every else elapsed >= self.cluster.checkpoint_every_seconds
        if is_due and not is_last:
            self.report.emit("activity", name="saving")
            self.start_saving()
            self.report.emit("activity", name=None)

    def start_saving(self) -> None:
        """Start to save the last step that was offered, once the save before it has ended."""
        if (step := self._unsaved) is None:
            return
        with signals.deferred():
            self.finish()
            self._unsaved, self.has_saved = None, True
            place, background = self.place / f"step-{step.number:08d}", self.cluster.checkpoint_in_background
            saved = {name: each.start_save(place / name, background) for name, each in step.learners.items()}
            manifest = {"format": FORMAT, "time": time.time(), "step": step.number, "state": step.state}
            text = json.dumps({**manifest, "learners": saved})
            self._writing = step, in_background(functools.partial(self._commit, place, saved, text))
            self._saved_at = time.monotonic()

    def _commit(self, place: Store, saved: Mapping[str, Any], manifest: str) -> None:
        """Write the manifest once every rank has written its index, and delete the older checkpoints."""
        pause = 0.01
        for name, each in saved.items():
            while not set(each["indexes"]) <= {file.name for file in (place / name).children()}:
                if self._abandoned.wait(pause):
                    return
                pause = min(2.0, 1.3 * pause)
        (place / MANIFEST).write_text(manifest)
        for old in steps_in(self.place)[:-KEEP]:
            (old / MANIFEST).remove()
            old.remove()

    def finish(self, block: bool = True) -> None:
        """Wait until the checkpoint that is being written is whole. Without `block`, only raise its error."""
        if self._writing is None:
            return
        step, committed = self._writing
        for learner in step.learners.values():
            learner.finish_save(block)
        if block or committed.done():
            committed.result()
            self._writing = None

    def states(self) -> list[Any]:
        """The driver's state in each checkpoint here that is whole, is being written, or would be on a stop."""
        states = [step.state for step in (self._unsaved, self._writing and self._writing[0]) if step]
        for place in steps_in(self.place):
            with suppress(FileNotFoundError, DamagedError):
                states.append(read_manifest(place)["state"])
        return states

    def save_now(self) -> int | None:
        """Save the last step that was offered, and wait until it is whole. Returns it, if it was not saved already."""
        self.start_saving()
        number = self._writing[0].number if self._writing else None
        self.finish()
        return number

    def close(self) -> None:
        """Give up a checkpoint that is still being written. No worker is asked, as one may be dead."""
        if self._writing:
            self._abandoned.set()
            wait([self._writing[1]], 5)
