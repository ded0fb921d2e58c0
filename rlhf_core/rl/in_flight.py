"""Saves the batches that were sampled ahead in a checkpoint. The weights that sampled them are gone by then."""

import functools
import gzip
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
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
from ..trajectories import Branch, Trajectory, Transcript
from ..workers.sampler import with_text
from .generation import Samples

FORMAT = 3
#: Holds the answers' arrays. Its entry `index` is JSON with all other fields, and with the name of each array.
FILE = "batches.npz"
ARRAYS = ("tokens", "log_probs", "trained")

#: The fields of one trajectory.
Fields = dict[str, Any]
#: The fields of all trajectories, by step and by prompt.
Stored = dict[str, list[list[Fields]]]


def _write(batches: Mapping[int, Samples], path: Path) -> None:
    arrays: dict[str, Any] = {}

    def index_entry(sample: Trajectory) -> Fields:
        fields: Fields = {"prompt": sample.prompt, "version": sample.version, "transcript": None}
        if sample.branches:
            fields["branches"] = [[int(start), int(parent)] for start, parent in sample.branches]
        if sample.transcript:
            fields["transcript"] = asdict(sample.transcript)
        for name in ARRAYS:
            values = getattr(sample, name)
            if values is not None:
                array_name = f"{name}-{len(arrays)}"
                arrays[array_name] = values
                fields[name] = array_name
        return fields

    index = {}
    for step, samples in batches.items():
        index[step] = [[index_entry(sample) for sample in answers] for answers in samples]
    index_bytes = np.frombuffer(json.dumps(index).encode(), dtype=np.uint8)
    np.savez(path, index=index_bytes, **arrays)


def _all_fields(stored: Stored) -> Iterator[Fields]:
    for groups in stored.values():
        for group in groups:
            yield from group


def _read(source: Store) -> Stored:
    with (source / FILE).local_file() as path, np.load(path) as arrays:
        stored = json.loads(arrays["index"].tobytes())
        for fields in _all_fields(stored):
            for name in ARRAYS:
                if name in fields:
                    fields[name] = arrays[fields[name]]
    return stored


def _read_format_1(source: Store) -> Stored:
    compressed = (source / "batches.json.gz").read_bytes()
    return json.loads(gzip.decompress(compressed))


#: Format 3 adds the branches and the other conversations of an agent's episode.
_READERS = {1: _read_format_1, 2: _read, 3: _read}


class InFlight:
    """The batches that have been sampled and not yet learnt from.

    A checkpoint saves and restores them as it does a model. It keeps only the answers, which are then scored again.
    """

    def __init__(self, staleness: int, renderer: Renderer) -> None:
        self.renderer = renderer
        self.staleness = staleness
        #: The answers, by step.
        self.batches: dict[int, Pending[Samples]] = {}
        self._steps_done = 0
        self._writing: Future[None] | None = None

    def advance(self, steps_done: int) -> None:
        """Drop the batches of finished steps."""
        self._steps_done = steps_done
        self.batches = {step: batch for step, batch in self.batches.items() if step >= steps_done}

    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        """Wait for the batches, and start to write them. Returns what `restore` needs."""
        # The next step may have started one more batch. A resumed run samples that one with the same weights.
        end = self._steps_done + self.staleness
        batches = {step: batch.result() for step, batch in self.batches.items() if step < end}
        write_batches = functools.partial(_write, batches)
        self._writing = threads.in_background(lambda: (target / FILE).write(write_batches))
        self.finish_save(block=not in_background)
        return {"format": FORMAT, "indexes": [FILE]}

    def finish_save(self, block: bool = True) -> None:
        """Wait for the writing to end, and raise its error if it had one."""
        if self._writing and (block or self._writing.done()):
            self._writing.result()

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        """Read the batches from a checkpoint."""
        require_format(f"The batches in {source.url}", saved["format"], FORMAT)
        read = _READERS[saved["format"]]
        try:
            stored = read(source)
        except FileNotFoundError as error:
            raise damage_or_outage(source / saved["indexes"][0], error) from None
        except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error, ValueError):
            raise DamagedError("its batches in flight cannot be read") from None
        self.batches = {int(step): self._finished_batch(groups) for step, groups in stored.items()}

    def reset(self) -> None:
        """Drop all batches."""
        self.batches = {}

    def _finished_batch(self, groups: list[list[Fields]]) -> Pending[Samples]:
        samples = [[self._trajectory(fields) for fields in group] for group in groups]
        return Pending(lambda: samples)

    def _trajectory(self, fields: Fields) -> Trajectory:
        if fields["transcript"]:
            fields["transcript"] = Transcript(**fields["transcript"])
        fields["branches"] = tuple(Branch(*branch) for branch in fields.get("branches", ()))
        return with_text(Trajectory.of(**fields), self.renderer)
