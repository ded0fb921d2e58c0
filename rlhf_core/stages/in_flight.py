"""The batches that were sampled ahead, as a part of a checkpoint. The weights that sampled them are gone by then."""

import gzip
import json
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from ..cluster.group import Pending
from ..errors import require_format
from ..modeling.groups import Trajectory, Transcript
from ..runtime import threads
from ..storage.chunks import DamagedError
from ..storage.store import Store
from .answering import Samples

FORMAT = 1
FILE = "batches.json.gz"


def _trajectory(stored: dict[str, Any]) -> Trajectory:
    transcript = stored.pop("transcript")
    return Trajectory(**stored, transcript=transcript and Transcript(**transcript))


def _finished(stored: list[list[dict[str, Any]]]) -> Pending[Samples]:
    samples = [list(map(_trajectory, group)) for group in stored]
    return Pending(lambda: samples)


class InFlight:
    """Is saved and restored as a model is. Only answers are kept, and a resumed run scores them again."""

    def __init__(self, staleness: int) -> None:
        self.staleness = staleness
        #: By step.
        self.batches: dict[int, Pending[Samples]] = {}
        self._done = 0
        self._writing: Future[None] | None = None

    def advance(self, done: int) -> None:
        """Note that a save would now be of the state after this many steps."""
        self._done = done
        self.batches = {step: batch for step, batch in self.batches.items() if step >= done}

    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        # The next step may have started one more, which a resumed run samples with the same weights.
        batches = {step: batch.result() for step, batch in self.batches.items() if step < self._done + self.staleness}

        def write() -> None:
            text = json.dumps(batches, default=vars)
            (target / FILE).write_bytes(gzip.compress(text.encode(), compresslevel=1))

        self._writing = threads.in_background(write)
        self.finish_save(block=not in_background)
        return {"format": FORMAT, "indexes": [FILE]}

    def finish_save(self, block: bool = True) -> None:
        if self._writing and (block or self._writing.done()):
            self._writing.result()

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        require_format(f"The batches in {source.url}", saved["format"], FORMAT)
        try:
            stored = json.loads(gzip.decompress((source / FILE).read_bytes()))
        except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, ValueError):
            raise DamagedError("its batches in flight cannot be read") from None
        self.batches = {int(step): _finished(groups) for step, groups in stored.items()}

    def reset(self) -> None:
        self.batches = {}
