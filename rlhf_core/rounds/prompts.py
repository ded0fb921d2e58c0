"""Chooses the prompts that a round trains on, and the held-out ones that its gate and RL's validation use.

A prompt is identified by its messages and not by its row number, so files can be added, split or sorted between rounds.
"""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ..config.params import Params
from ..config.ppo import PpoSettings
from ..config.round import Round
from ..config.tasks import Task
from ..datasets.prepared import PreparedRow, PreparedSplit
from ..errors import InputError
from .history import round_folder
from .task_shares import TaskOrder, even_counts

PREPARED_PROMPTS = "data/prepared/prompts"
#: In a round's folder: the ids of the prompts that it trained on, and of those that its gate used.
PROMPTS_FILE = "prompts.txt"
HELD_OUT_FILE = "held_out.txt"
#: Rows that are read into memory at a time.
CHUNK_ROWS = 4096


def digest(text: str) -> str:
    """Return a short hash of a text."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def prompt_id_of(record: PreparedRow) -> str:
    """Return a prompt's id, which is a hash of its messages and tools."""
    return digest(json.dumps([record.prompt, record.tools], sort_keys=True))


def _prompt_ids(prompts: PreparedSplit, rows: Sequence[int]) -> Iterator[str]:
    """Yield the id of each of these rows, in order."""
    for start in range(0, len(rows), CHUNK_ROWS):
        for record in prompts.take(rows[start : start + CHUNK_ROWS]):
            yield prompt_id_of(record)


def _read_ids(path: Path) -> set[str]:
    return set(path.read_text(encoding="utf-8").split())


def _held_out_prompts(root: Path) -> PreparedSplit:
    return PreparedSplit(root / PREPARED_PROMPTS, "held_out")


def require_held_out(root: Path) -> None:
    """Refuse a round if there are no held-out prompts for its gate."""
    if len(_held_out_prompts(root)) == 0:
        raise InputError(
            "A round's gate compares the models on held-out prompts, and there are none. Put prompts in "
            "data/raw/prompts, and set data.held_out above 0 or name a held-out split."
        )


def used_prompts(root: Path, first: int, number: int) -> set[str]:
    """Return the ids of the prompts that rounds `first` to `number - 1` trained on."""
    used: set[str] = set()
    for earlier in range(first, number):
        path = round_folder(root, earlier) / PROMPTS_FILE
        if not path.exists():
            raise InputError(f"{path} is missing, so it is unknown which prompts are fresh. `git restore` it.")
        used.update(_read_ids(path))
    return used


def _shuffled_prompts(prompts: PreparedSplit, rows: Sequence[int], seed: int) -> dict[str, int]:
    """Map the id of each prompt among these rows to its first row, in a shuffled order.

    The order comes from a hash of each prompt, so adding other prompts does not disturb it.
    """
    first_rows: dict[str, int] = {}
    for row, prompt_id in zip(rows, _prompt_ids(prompts, rows), strict=True):
        first_rows.setdefault(prompt_id, row)

    shuffled_ids = sorted(first_rows, key=lambda prompt_id: digest(f"{seed} {prompt_id}"))
    return {prompt_id: first_rows[prompt_id] for prompt_id in shuffled_ids}


def count_fresh(prompts: PreparedSplit, used: set[str], task: str) -> int:
    """Count a task's distinct training prompts that are not in `used`."""
    rows = training_rows(prompts.rows_by_task(), task).tolist()
    return len(set(_prompt_ids(prompts, rows)) - used)


def prompts_in_round(params: Params, candidate: Literal["dpo", "ppo"]) -> Counter[str]:
    """Count the prompts of each task that a round draws, if its candidate comes from this stage."""
    total = params.rollout.prompts
    if candidate == "ppo":
        total = params.ppo.steps * (params.ppo.rollout_batch_size // params.ppo.group_size)
    return TaskOrder({task.name: task.weight for task in params.tasks_of(candidate)}).counts(total)


def round_rows(
    prompts: PreparedSplit,
    used: set[str],
    seed: int,
    tasks: Sequence[Task],
    count: int,
    recorded: Mapping[str, int] | None = None,
) -> list[int]:
    """Return the row numbers of a round's prompts, in which each task has its weight's share.

    There are `count`, or as many as are not in `used` if those are fewer. A task gives its fresh prompts first. If it
    has too few, it repeats those of earlier rounds, and then all of them. `recorded` counts, by task, the places among
    the `count` that recorded prompts take.
    """
    order = TaskOrder({task.name: task.weight for task in tasks})
    rows_by_task = prompts.rows_by_task()
    # Each round has used other prompts, so each repeats other ones.
    random = np.random.default_rng([seed, len(used)])
    streams = {}
    fresh_count = 0
    for task in order.shares:
        shuffled = _shuffled_prompts(prompts, training_rows(rows_by_task, task).tolist(), seed)
        fresh = [row for prompt_id, row in shuffled.items() if prompt_id not in used]
        repeated = [row for prompt_id, row in shuffled.items() if prompt_id in used]
        random.shuffle(repeated)
        streams[task] = itertools.cycle(fresh + repeated)
        fresh_count += len(fresh)

    places_taken = Counter(recorded)
    rows = []
    for task in order.names(0, min(count, fresh_count + places_taken.total())):
        if places_taken[task]:
            places_taken[task] -= 1
        else:
            rows.append(next(streams[task]))
    return rows


def training_rows(rows_by_task: Mapping[str, np.ndarray], task: str) -> np.ndarray:
    """Return the rows of a task that is trained on. Raises `InputError` if it has none."""
    if not len(rows_by_task.get(task, ())):
        raise InputError(
            f"The task {task} has no prompts to train on. Add some, lower data.held_out, or set its weight to 0."
        )
    return rows_by_task[task]


def held_out_uses(root: Path, this_round: Round, count: int) -> Counter[str]:
    """Count, by prompt id, how many earlier gates of this line used each held-out prompt.

    A round that stored no list of its held-out prompts used the first `count`.
    """
    prompts = _held_out_prompts(root)
    uses: Counter[str] = Counter()
    for earlier in range(this_round.first, this_round.number):
        path = round_folder(root, earlier) / HELD_OUT_FILE
        if path.exists():
            uses.update(_read_ids(path))
        else:
            first_prompts = prompts.take(range(min(count, len(prompts))))
            uses.update({prompt_id_of(record) for record in first_prompts})
    return uses


def kept_for_validation(held_out: int, ppo: PpoSettings) -> int:
    """Return how many of a task's `held_out` prompts RL may validate on. No evaluation or gate uses those."""
    if not ppo.validate_every:
        return 0
    return min(ppo.validation_prompts, held_out // 2)


def _divide_held_out(prompts: PreparedSplit, ppo: PpoSettings) -> tuple[list[int], dict[str, list[int]]]:
    """Return the rows for validation, which are the last of each task, and each task's other rows."""
    rows_by_task = prompts.rows_by_task()
    available = {task: kept_for_validation(len(rows), ppo) for task, rows in rows_by_task.items()}
    counts = even_counts(available, ppo.validation_prompts)

    for_validation = []
    others = {}
    for task, rows in rows_by_task.items():
        first = len(rows) - counts[task]
        for_validation += rows[first:].tolist()
        others[task] = rows[:first].tolist()
    return sorted(for_validation), others


def validation_prompts(root: Path, ppo: PpoSettings) -> list[PreparedRow]:
    """Return the held-out prompts that RL validates on. The tasks share them evenly."""
    prompts = _held_out_prompts(root)
    rows, _ = _divide_held_out(prompts, ppo)
    return prompts.take(rows)


def gate_prompts(root: Path, this_round: Round, params: Params) -> list[PreparedRow]:
    """Return the held-out prompts that a model is evaluated on.

    The tasks share them evenly. Within a task, those that earlier rounds used least are preferred.
    """
    prompts = _held_out_prompts(root)
    validation_rows, rows_by_task = _divide_held_out(prompts, params.ppo)
    validation_ids = set(_prompt_ids(prompts, validation_rows))
    counts = even_counts({task: len(rows) for task, rows in rows_by_task.items()}, params.evaluate.prompts)
    uses = held_out_uses(root, this_round, params.evaluate.prompts)

    records = []
    for task in sorted(rows_by_task):
        least_used = _least_used_first(prompts, rows_by_task[task], uses)
        chosen = prompts.take(sorted(least_used[: counts[task]]))
        # Rows can repeat a prompt, so a chosen one may also be among those of validation.
        unseen = [record for record in chosen if prompt_id_of(record) not in validation_ids]
        # If they all are, the data was split by row, and no prompt is unseen anyway.
        records += unseen or chosen
    return records


def _least_used_first(prompts: PreparedSplit, rows: list[int], uses: Counter[str]) -> list[int]:
    if not uses:
        return rows
    ids = dict(zip(rows, _prompt_ids(prompts, rows), strict=True))
    return sorted(rows, key=lambda row: uses[ids[row]])
