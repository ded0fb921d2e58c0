"""The curriculum of `ppo.curriculum: difficulty`, which draws most the prompts that the policy sometimes solves.

A prompt teaches as far as its answers' rewards differ, so its measure is their standard deviation, its *spread*. That
is 0 if it is always or never solved, and highest at half. It needs no pass mark, and suits rewards on any scale.

Each task fills its share of a batch from two places. *Revisits* are prompts whose spread is above the task's mean.
The rest come from the task's shuffled rows, which brings every unseen prompt once and then all the others again.
"""

import json
import math
import zipfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import require_format
from ..runtime.threads import in_background as run_in_background
from ..storage.chunks import DamagedError, damage_or_outage
from ..storage.samples import Outcome
from ..storage.store import Store
from ..training.data_order import Stream
from .prompt_source import Draw, PromptSource

FORMAT = 1
FILE = "curriculum.npz"
#: The largest share of a task's prompts that are revisits. The rest explore.
MOST_REVISITS = 0.8
#: A batch revisits at most one in so many of the promising prompts. Without this limit, the first few that are found
#: fill every step, and the policy collapses onto their answers.
PROMISING_PER_REVISIT = 4


@dataclass(frozen=True)
class TaskRecord:
    """What the curriculum knows of one task. It takes 16 bytes for each row that has been seen."""

    #: How many rows have been taken from the task's shuffled rows.
    position: int = 0
    #: The rows that have been seen, in ascending order.
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    #: The spreads of each row's last two visits. One tie may be chance, so it takes two to drop a prompt.
    spreads: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), dtype=np.float32))

    def including(self, spread_by_row: Mapping[int, float]) -> Self:
        """Return the record after one more visit to each of these rows."""
        visited = np.array(sorted(spread_by_row), dtype=np.int64)
        latest = np.array([spread_by_row[row] for row in visited], dtype=np.float32)

        is_new = np.searchsorted(self.rows, visited) == np.searchsorted(self.rows, visited, side="right")
        new_places = np.searchsorted(self.rows, visited[is_new])
        rows = np.insert(self.rows, new_places, visited[is_new])
        spreads = np.insert(self.spreads, new_places, latest[is_new, None], axis=0)

        places = np.searchsorted(rows, visited)
        spreads[places, 0] = spreads[places, 1]
        spreads[places, 1] = latest
        return replace(self, rows=rows, spreads=spreads)

    def revisits(self, count: int, excluded: Sequence[int], random: np.random.Generator) -> list[int]:
        """Choose the revisits among `count` prompts. None is chosen twice, and a larger spread is more likely."""
        spreads = self.spreads[:, 0].astype(np.float64) + self.spreads[:, 1]
        if not spreads.any():
            return []
        typical = spreads.mean()
        promising = np.flatnonzero(spreads > typical)
        promising = promising[~np.isin(self.rows[promising], excluded)]
        if not len(promising):
            return []

        # Where all prompts teach about as much, a new one is as good as a revisit, and so there are few revisits.
        weights = spreads[promising]
        share = min(MOST_REVISITS, 1 - typical / weights.mean())
        expected = min(share * count, len(promising) / PROMISING_PER_REVISIT)
        wanted = max(0, math.floor(expected + random.random()))
        chosen = random.choice(promising, wanted, replace=False, p=weights / weights.sum())
        return self.rows[chosen].tolist()


@dataclass(frozen=True)
class _Snapshot:
    """The curriculum's state between two steps."""

    records: dict[str, TaskRecord]
    drawn_ahead: dict[int, list[Draw]]

    def write(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        for number, record in enumerate(self.records.values()):
            arrays[f"rows-{number}"] = record.rows
            arrays[f"spreads-{number}"] = record.spreads
        index = {
            "positions": {task: record.position for task, record in self.records.items()},
            "drawn_ahead": {step: [astuple(draw) for draw in draws] for step, draws in self.drawn_ahead.items()},
        }
        np.savez(path, index=np.frombuffer(json.dumps(index).encode(), dtype=np.uint8), **arrays)

    @classmethod
    def read(cls, file: Store) -> Self:
        records = {}
        with file.local_file() as path, np.load(path) as arrays:
            index = json.loads(arrays["index"].tobytes())
            for number, (task, position) in enumerate(index["positions"].items()):
                records[task] = TaskRecord(position, arrays[f"rows-{number}"], arrays[f"spreads-{number}"])

        drawn_ahead = {}
        for step, draws in index["drawn_ahead"].items():
            drawn_ahead[int(step)] = [Draw(*fields) for fields in draws]
        return cls(records, drawn_ahead)


class DifficultyCurriculum(PromptSource):
    """Draws each task's prompts by their earlier rewards. A checkpoint saves and restores it as it does a model.

    It hears of a step's rewards only as that step ends, so what it draws does not depend on how long anything takes.
    """

    def __init__(
        self,
        rows_by_task: Mapping[str, np.ndarray],
        weights: Mapping[str, float],
        size: int,
        most_batches: int,
        seed: Sequence[int],
    ) -> None:
        super().__init__(rows_by_task, weights, size, most_batches, seed)
        self._writing: Future[None] | None = None
        self.records: dict[str, TaskRecord] = {}
        #: The first batch of each step that has been drawn and not yet learnt from.
        self.drawn_ahead: dict[int, list[Draw]] = {}
        self.reset()

    def first_batch(self, step: int) -> list[Draw]:
        """Draw a step's prompts, unless they were drawn before the checkpoint that holds their answers."""
        if step not in self.drawn_ahead:
            self.drawn_ahead[step] = super().first_batch(step)
        return self.drawn_ahead[step]

    def observe(self, step: int, outcomes: Sequence[Outcome]) -> None:
        """Take note of the rewards of a step's prompts, and make the result the state that a checkpoint saves."""
        spreads: dict[str, dict[int, float]] = {}
        for outcome in outcomes:
            spreads.setdefault(outcome.task, {})[outcome.row] = outcome.spread
        for task, spread_by_row in spreads.items():
            self.records[task] = self.records[task].including(spread_by_row)

        self.drawn_ahead.pop(step, None)
        # A stop during the next step saves this one, and by then more has been drawn.
        self._snapshot = _Snapshot(dict(self.records), dict(self.drawn_ahead))

    def _draw_task(self, task: str, count: int, step: int, number: int, earlier: Collection[Draw]) -> list[Draw]:
        stream = self.streams[task]
        record = self.records[task]
        random = np.random.default_rng([*stream.seed, Stream.CURRICULUM, step, number])
        revisits = record.revisits(count, [draw.row for draw in earlier], random)

        explored = stream.take(record.position, count - len(revisits))
        self.records[task] = replace(record, position=record.position + len(explored))
        return [Draw(task, row) for row in explored] + [Draw(task, row, is_revisit=True) for row in revisits]

    def start_save(self, target: Store, in_background: bool) -> dict[str, Any]:
        """Start to write the state after the last finished step. Returns what `restore` needs."""
        snapshot = self._snapshot
        self._writing = run_in_background(lambda: (target / FILE).write(snapshot.write))
        self.finish_save(block=not in_background)
        return {"format": FORMAT, "indexes": [FILE]}

    def finish_save(self, block: bool = True) -> None:
        """Wait for the writing to end, and raise its error if it had one."""
        if self._writing and (block or self._writing.done()):
            self._writing.result()

    def restore(self, source: Store, saved: Mapping[str, Any]) -> None:
        """Read the state from a checkpoint."""
        require_format(f"The curriculum in {source.url}", saved["format"], FORMAT)
        try:
            self._continue_from(_Snapshot.read(source / FILE))
        except FileNotFoundError as error:
            raise damage_or_outage(source / FILE, error) from None
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            raise DamagedError("its curriculum cannot be read") from None

    def reset(self) -> None:
        """Forget all rewards."""
        self._continue_from(_Snapshot({task: TaskRecord() for task in self.streams}, {}))

    def _continue_from(self, snapshot: _Snapshot) -> None:
        self._snapshot = snapshot
        self.records = dict(snapshot.records)
        self.drawn_ahead = dict(snapshot.drawn_ahead)


#: The source of prompts for each value of `ppo.curriculum`.
CURRICULA: dict[str, type[PromptSource]] = {"none": PromptSource, "difficulty": DifficultyCurriculum}
