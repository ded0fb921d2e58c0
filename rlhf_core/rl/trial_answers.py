"""Makes up answers to real prompts, so that a reward can be tried before any model has been trained."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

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


def _evenly_spaced_rows(root: Path, kind: str, count: int) -> list[PreparedRow]:
    rows = PreparedSplit(root / "data/prepared" / kind, "train")
    spacing = max(1, len(rows) // count)
    return rows.take(range(0, len(rows), spacing)[:count])


def varied_prompts(root: Path) -> list[PreparedRow]:
    """Choose a few training prompts, with one of each kind. The choice depends on nothing but the data."""
    records = _evenly_spaced_rows(root, "prompts", SCANNED_ROWS)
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
def _field_names(file: Path, version: tuple[int, ...]) -> tuple[str, ...]:
    """Read every row once. `version` changes with the file, and is only the key of the cache."""
    names: set[str] = set()
    with pa.memory_map(str(file)) as mapped:
        rows = pa.ipc.open_file(mapped)
        for number in range(rows.num_record_batches):
            for source in rows.get_batch(number)["source"].to_pylist():
                *_, fields = json.loads(source)
                names.update(fields)
    return tuple(sorted(names))


def prompt_fields(root: Path) -> tuple[str, ...]:
    """Name each field that any prepared prompt has, so that a rare field can be told from a misspelt one."""
    file = root / "data/prepared/prompts/rows.arrow"
    status = file.stat()
    return _field_names(file, (status.st_ino, status.st_size, status.st_mtime_ns))


def _styled_answers(record: PreparedRow) -> list[str]:
    """Write the row's reference answer in each of the `STYLES`."""
    references = reward_input(prompt_text(record), record, "").references
    reference = str(next(iter(references), 1))
    return [style.format(reference) for style in STYLES]


class TrialAnswers:
    """Stand-in answers to a few of the workspace's prompts."""

    def __init__(self, root: Path, tokenizer: Any) -> None:
        self.root = root
        self.tokenizer = tokenizer
        self.records = varied_prompts(root)
        self.known_fields = prompt_fields(root)

    def made_up(self) -> list[RewardInput]:
        """Answer each prompt rightly in several styles, and once wrongly."""
        inputs = []
        for record in self.records:
            inputs += self._answered(record, _styled_answers(record))
        return inputs

    def batches(self, params: Params) -> list[list[RewardInput]]:
        """Make batches for a trial. A function that works in training should cope with at least one of them."""
        # The SFT data is the best guess at what the policy will write.
        sft_rows = _evenly_spaced_rows(self.root, "sft", 16)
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
