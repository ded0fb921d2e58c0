"""Makes up answers to real prompts, so that a reward can be tried before any model has been trained."""

import functools
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config.params import Params
from ..datasets.prepared import PreparedRow, PreparedSplit
from ..rewards.interface import RewardInput
from .reward_inputs import prompt_text, reward_input

#: A trial chooses its prompts among this many, which are spread evenly over the data.
SCANNED_ROWS = 1000
MOST_TRIAL_ROWS = 16
#: A field with no more values than this sorts the rows into kinds, as `data_source` does.
MOST_KINDS = 8
#: The ways in which reward functions look for the right answer, and one wrong answer.
STYLES = ("{}", "<think>\nLet me see.\n</think>\n<answer>{}</answer>", "So it is \\boxed{{{0}}}.\n#### {0}", "No idea.")


def _evenly_spaced(rows: PreparedSplit, indices: Sequence[int] | np.ndarray, count: int) -> list[PreparedRow]:
    spacing = max(1, len(indices) // count)
    return rows.take(list(indices[::spacing][:count]))


def varied_prompts(root: Path, tasks: Collection[str] | None = None) -> list[PreparedRow]:
    """Choose a few training prompts from each of these tasks, or from all. The choice depends only on the data.

    A task that is only evaluated may have no training prompts, and gives held-out ones.
    """
    train = PreparedSplit(root / "data/prepared/prompts", "train")
    held_out = PreparedSplit(root / "data/prepared/prompts", "held_out")
    records = []
    for task, indices in train.rows_by_task().items():
        if tasks is not None and task not in tasks:
            continue
        scanned = _evenly_spaced(train, indices, SCANNED_ROWS)
        if not scanned:
            scanned = _evenly_spaced(held_out, held_out.rows_by_task()[task], SCANNED_ROWS)
        records += _one_of_each_kind(scanned)
    return records


def _one_of_each_kind(records: list[PreparedRow]) -> list[PreparedRow]:
    field_names = dict.fromkeys(name for record in records for name in record.fields)

    chosen = list(range(min(2, len(records))))
    for name in field_names:
        values = [json.dumps(record.fields.get(name)) for record in records]
        kinds = list(dict.fromkeys(values))
        if len(kinds) <= MOST_KINDS:
            chosen += [values.index(kind) for kind in kinds]
        elif "null" in kinds:  # a row that lacks the field is a kind of its own
            chosen.append(values.index("null"))

    distinct = list(dict.fromkeys(chosen))
    return [records[index] for index in distinct[:MOST_TRIAL_ROWS]]


@functools.lru_cache(maxsize=4)
def _field_names(folder: Path, version: tuple[int, ...]) -> dict[str, set[str]]:
    """Read every row once. `version` changes with the rows, and is only the key of the cache."""
    return PreparedSplit(folder, "train").field_names_by_task()


def prompt_fields(root: Path, tasks: Collection[str] | None = None) -> tuple[str, ...]:
    """Name each field that any prompt of these tasks has, so that a rare field can be told from a misspelt one."""
    folder = root / "data/prepared/prompts"
    status = (folder / "rows.arrow").stat()
    names: set[str] = set()
    for task, task_names in _field_names(folder, (status.st_ino, status.st_size, status.st_mtime_ns)).items():
        if tasks is None or task in tasks:
            names |= task_names
    return tuple(sorted(names))


def _styled_answers(record: PreparedRow) -> list[str]:
    """Write the row's reference answer in each of the `STYLES`."""
    references = reward_input(prompt_text(record), record, "").references
    reference = str(next(iter(references), 1))
    return [style.format(reference) for style in STYLES]


class TrialAnswers:
    """Stand-in answers to a few of the workspace's prompts: those of `tasks`, or of all."""

    def __init__(self, root: Path, tokenizer: Any, tasks: Collection[str] | None = None) -> None:
        self.root = root
        self.tokenizer = tokenizer
        self.records = varied_prompts(root, tasks)
        self.known_fields = prompt_fields(root, tasks)

    def made_up(self) -> list[RewardInput]:
        """Answer each prompt rightly in several styles, and once wrongly."""
        inputs = []
        for record in self.records:
            inputs += self._answered(record, _styled_answers(record))
        return inputs

    def batches(self, params: Params) -> list[list[RewardInput]]:
        """Make batches for a trial. A function that works in training should cope with at least one of them."""
        # The SFT data is the best guess at what the policy will write.
        sft_data = PreparedSplit(self.root / "data/prepared/sft", "train")
        sft_rows = _evenly_spaced(sft_data, range(len(sft_data)), 16)
        sft_texts = [row.answers[0][-1]["content"] for row in sft_rows if row.answers]
        likely = itertools.cycle([text for text in sft_texts if text] or _styled_answers(self.records[0]))
        digits = itertools.cycle("123456789")

        rl_size = params.ppo.group_size
        rollout_size = params.rollout.samples_per_prompt
        prompts_per_step = params.ppo.rollout_batch_size // rl_size
        whole_step = list(itertools.islice(itertools.cycle(self.records), prompts_per_step))
        return [
            self._batch(self.records, likely, max(2, rl_size)),
            self.made_up(),
            self._batch(self.records, digits, rollout_size),
            self._batch(self.records, likely, rollout_size),
            self._batch(whole_step, likely, rl_size),
        ]

    def _batch(
        self, records: Sequence[PreparedRow], texts: Iterator[str], answers_per_prompt: int
    ) -> list[RewardInput]:
        inputs = []
        for record in records:
            inputs += self._answered(record, list(itertools.islice(texts, answers_per_prompt)))
        return inputs

    def _answered(self, record: PreparedRow, texts: Sequence[str]) -> list[RewardInput]:
        question = prompt_text(record)
        details = {"rendered_prompt": self.tokenizer.decode(record.group.prompt), "known_fields": self.known_fields}
        encoded = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        inputs = []
        for text, ids in zip(texts, encoded, strict=True):
            inputs.append(reward_input(question, record, text, completion_ids=ids, **details))
        return inputs
