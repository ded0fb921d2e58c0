"""The batches that were sampled ahead, as a part of a checkpoint. The weights that sampled them are gone by then."""

import functools
import gzip
import json
import zipfile
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..cluster.worker_group import Pending
from ..datasets.render.renderer import Renderer
from ..errors import require_format
from ..runtime import threads
from ..storage.chunks import DamagedError, damage_or_outage
from ..storage.store import Store
from ..trajectories import Trajectory, Transcript
from ..workers.sampler import with_text
from .generation import Samples

FORMAT = 2
#: The answers' arrays, and as `index` a JSON of all else: by step and prompt, each answer with its arrays' names.
FILE = "batches.npz"
ARRAYS = ("tokens", "log_probs", "trained")

#: By step and prompt, the fields of each trajectory.
Stored = dict[str, list[list[dict[str, Any]]]]


def _write(batches: Mapping[int, Samples], path: Path) -> None:
    arrays: dict[str, Any] = {}

    def described(sample: Trajectory) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt": sample.prompt, "version": sample.version}
        fields["transcript"] = sample.transcript and asdict(sample.transcript)
        for name in ARRAYS:
            if (values := getattr(sample, name)) is not None:
                fields[name] = f"{name}-{len(arrays)}"
                arrays[fields[name]] = values
        return fields

    index = {step: [list(map(described, drawn)) for drawn in samples] for step, samples in batches.items()}
    np.savez(path, index=np.frombuffer(json.dumps(index).encode(), dtype=np.uint8), **arrays)


def _read(source: Store) -> Stored:
    with (source / FILE).local_file() as path, np.load(path) as arrays:
        stored = json.loads(arrays["index"].tobytes())
        for fields in (fields for groups in stored.values() for group in groups for fields in group):
            fields.update({name: arrays[fields[name]] for name in ARRAYS if name in fields})
    return stored


def _read_format_1(source: Store) -> Stored:
    return json.loads(gzip.decompress((source / "batches.json.gz").read_bytes()))


_READERS = {1: _read_format_1, 2: _read}


class InFlight:
    """Is saved and restored as a model is. Only answers are kept, and a resumed run scores them again."""

    def __init__(self, staleness: int, renderer: Renderer) -> None:
        self.renderer = renderer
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
        self._writing = threads.in_background(lambda: (target / FILE).write(functools.partial(_write, batches)))
        self.finish_save(block=not in_background)
        return {"format": FORMAT, "indexes": [FILE]}

    def finish_save(self, block: bool = True) -> None:
        if self._writing and (block or self._writing.done()):
            self._writing.result()

    def _trajectory(self, fields: dict[str, Any]) -> Trajectory:
        transcript = fields.pop("transcript")
        sample = Trajectory.of(**fields, transcript=transcript and Transcript(**transcript))
        return with_text(sample, self.renderer)

    def _finished(self, groups: list[list[dict[str, Any]]]) -> Pending[Samples]:
        samples = [list(map(self._trajectory, group)) for group in groups]
        return Pending(lambda: samples)

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        require_format(f"The batches in {source.url}", saved["format"], FORMAT)
        try:
            stored = _READERS[saved["format"]](source)
        except FileNotFoundError as error:
            raise damage_or_outage(source / saved["indexes"][0], error) from None
        except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error, ValueError):
            raise DamagedError("its batches in flight cannot be read") from None
        self.batches = {int(step): self._finished(groups) for step, groups in stored.items()}

    def reset(self) -> None:
        self.batches = {}
