"""Stores the answers that RL runs sampled, under `.rlhf/samples`: a folder for each run, and a file for each step.

A file's first line is a header. The answers follow in the order in which they are worth keeping: the best, the worst,
the median, the quartiles, and so on. So a file that is cut short still covers the whole range of rewards.
A row's `fields` are stored with the first of its answers only.

Beside each such file lies one of outcomes. It has a short line for every prompt of the step, and is never cut.
"""

import json
import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from ..config.yaml_files import write_atomically
from ..errors import require_format
from .journal import FOLDER
from .runs import digest_of

FORMAT = 2
OUTCOMES_FORMAT = 1
SAMPLES_FOLDER = f"{FOLDER}/samples"
#: Runs whose answers are kept.
KEPT_RUNS = 3
#: The two kinds of file. Each name is also the start of the file's name.
TRAINING = "step"
VALIDATION = "validation"
#: A field whose JSON is longer, such as a row's test cases, is stored as the two ends of that text.
LONGEST_FIELD = 2000

#: One stored answer, with at least its `prompt`, `text` and `reward`.
Answer = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """The rewards that one prompt's answers got in one step."""

    id: str
    task: str
    #: Its index in the training split, or among the validation prompts.
    row: int
    #: How many of its answers have a reward. With none, the mean and the best are None.
    scored: int
    mean: float | None
    best: float | None
    #: The standard deviation of the rewards. It is exactly 0 if they are equal.
    spread: float


def by_reward(answers: Sequence[Answer]) -> list[Answer]:
    """Sort answers from the best to the worst. Unscored ones come last."""
    scored = [answer for answer in answers if answer["reward"] is not None]
    unscored = [answer for answer in answers if answer["reward"] is None]
    return sorted(scored, key=lambda answer: -answer["reward"]) + unscored


def _evenly_spread(count: int) -> Iterator[int]:
    """Yield 0 to `count - 1`: the ends first, and then the middle of each gap. For 5, that is 0, 4, 2, 1, 3."""
    last = count - 1
    yield 0
    if last > 0:
        yield last

    gaps = deque([(0, last)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield middle
            gaps.append((low, middle))
            gaps.append((middle, high))


def _json_line(value: Mapping[str, Any]) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode() + "\n"  # UTF-8 cannot hold a lone surrogate


def _ends_of(text: str, end_length: int) -> str:
    if len(text) <= 2 * end_length:
        return text
    return f"{text[:end_length]} [...] {text[len(text) - end_length :]}"


def _fields_cut(fields: Mapping[str, Any], end_length: int) -> dict[str, Any]:
    """Copy a row's fields, with each long one replaced by the two ends of its text or of its JSON."""
    shortened = dict(fields)
    for name, value in fields.items():
        if isinstance(value, str):
            shortened[name] = _ends_of(value, end_length)
        elif isinstance(value, list | dict):
            text = json.dumps(value, ensure_ascii=False)
            if len(text) > 2 * end_length:
                shortened[name] = _ends_of(text, end_length)
    return shortened


def stored_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's fields as a sample keeps them, with none much longer than `LONGEST_FIELD`."""
    return _fields_cut(fields, LONGEST_FIELD // 2)


def _with_fields_once(answers: Sequence[Answer]) -> Iterator[Answer]:
    """Yield the answers, with the `fields` of each group in its first answer only."""
    groups = set()
    for answer in answers:
        copy = dict(answer)
        if "fields" in answer:
            del copy["fields"]
            if answer["group"] not in groups:
                copy["fields"] = stored_fields(answer["fields"])
            groups.add(answer["group"])
        yield copy


def _share_fields(answers: Sequence[Answer]) -> None:
    """Give each stored answer the `fields` of its group."""
    fields_by_group = {answer["group"]: answer["fields"] for answer in answers if "fields" in answer}
    for answer in answers:
        if answer.get("group") in fields_by_group:
            answer["fields"] = fields_by_group[answer["group"]]


def _with_texts_cut(answer: Answer, end_length: int) -> Answer:
    """Copy an answer, keeping only `end_length` characters at each end of its prompt, its text and each field."""
    shortened = dict(answer)
    shortened.pop("messages", None)  # an episode's `text` says the same
    shortened.pop("other_conversations", None)
    for key in ("prompt", "text"):
        shortened[key] = _ends_of(answer[key], end_length)
    if "fields" in answer:
        shortened["fields"] = _fields_cut(answer["fields"], end_length)
    return shortened


def _line_within(answer: Answer, max_bytes: int) -> str:
    """Encode an answer, and cut the middle out of its texts until it fits in `max_bytes` or nothing is left."""
    line = _json_line(answer)
    end_length = max_bytes // 2
    while len(line.encode()) > max_bytes and end_length:
        end_length //= 2
        line = _json_line(_with_texts_cut(answer, end_length))
    return line


@dataclass(frozen=True)
class StepSamples:
    """The stored answers of one step."""

    step: int
    #: How many answers the step sampled. `answers` may hold fewer.
    sampled: int
    answers: list[Answer]


@dataclass(frozen=True)
class SampleLog:
    """The stored answers of one run. In its methods, `room` is the most bytes that one step's file may take."""

    folder: Path

    def _file(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:08d}.jsonl"

    def _outcomes_file(self, kind: str, step: int) -> Path:
        return self._file(f"outcomes-{kind}", step)

    def outcome_steps(self, kind: str = TRAINING) -> list[int]:
        """List the steps that have stored outcomes, in order."""
        return self.steps(f"outcomes-{kind}")

    def read_outcomes(self, kind: str, step: int) -> list[Outcome]:
        """Read the outcome of every prompt of one step."""
        file = self._outcomes_file(kind, step)
        header, *rows = [json.loads(line) for line in file.read_bytes().splitlines()]
        require_format(file, header["format"], OUTCOMES_FORMAT)
        return [Outcome(*row) for row in rows]

    def write_outcomes(self, kind: str, step: int, outcomes: Sequence[Outcome]) -> None:
        """Store the outcome of every prompt of one step."""
        lines = [_json_line({"format": OUTCOMES_FORMAT, "step": step})]
        lines += [json.dumps(astuple(outcome), separators=(",", ":")) + "\n" for outcome in outcomes]
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._outcomes_file(kind, step), "".join(lines))

    def steps(self, kind: str = TRAINING) -> list[int]:
        """List the steps that have stored answers, in order."""
        files = self.folder.glob(f"{kind}-*.jsonl")
        return sorted(int(file.stem.rpartition("-")[2]) for file in files)

    def read(self, kind: str, step: int) -> StepSamples:
        """Read the stored answers of one step."""
        file = self._file(kind, step)
        header, *answers = [json.loads(line) for line in file.read_bytes().splitlines()]
        require_format(file, header["format"], FORMAT)
        _share_fields(answers)
        return StepSamples(step, header["sampled"], answers)

    def write(self, kind: str, step: int, answers: Sequence[Answer], room: int) -> None:
        """Store a step's answers in `room` bytes: the best, the worst, and as many between them as fit."""
        if not room or not answers:
            return
        ranked = by_reward(answers)
        in_keeping_order = [ranked[rank] for rank in _evenly_spread(len(ranked))]
        self._write_file(kind, StepSamples(step, len(ranked), in_keeping_order), room)

    def _write_file(self, kind: str, samples: StepSamples, room: int) -> None:
        """Write a step's file with as many of its answers as fit, in the order given."""
        header = _json_line({"format": FORMAT, "step": samples.step, "sampled": samples.sampled})
        bytes_left = room - len(header)
        bytes_per_answer = max(0, bytes_left) // 2  # so that both the best and the worst fit

        lines = [header]
        for answer in _with_fields_once(samples.answers):
            line = _line_within(answer, bytes_per_answer)
            bytes_left -= len(line.encode())
            if bytes_left < 0:
                break
            lines.append(line)

        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file(kind, samples.step), "".join(lines))

    def begin(self, earlier: "SampleLog", done: int, room: int) -> None:
        """Start this log with the first `done` steps of `earlier`, and delete the logs of the oldest runs.

        `earlier` is the log of the run that is being resumed or extended. It may be this very log.
        """
        for kind in (TRAINING, VALIDATION):
            self._take_over(earlier, kind, done, room)
            self._take_over_outcomes(earlier, kind, done, room)

        other_logs = [log for log in _logs_in(self.folder.parent) if log != self]
        for old in other_logs[KEPT_RUNS - 1 :]:
            shutil.rmtree(old.folder)

    def _take_over(self, earlier: "SampleLog", kind: str, done: int, room: int) -> None:
        """Make this log's files of one kind those of the first `done` steps of `earlier`, each within `room`."""
        is_same_run = earlier == self
        for step in self.steps(kind):
            if step > done or not room or not is_same_run:
                self._file(kind, step).unlink()
        if not room:
            return

        for step in earlier.steps(kind):
            if step > done:
                continue
            is_in_place = is_same_run and self._file(kind, step).stat().st_size <= room
            if not is_in_place:
                self._write_file(kind, earlier.read(kind, step), room)

    def _take_over_outcomes(self, earlier: "SampleLog", kind: str, done: int, room: int) -> None:
        """Make this log's outcomes of one kind those of the first `done` steps of `earlier`."""
        is_same_run = earlier == self
        for step in self.outcome_steps(kind):
            if step > done or not room or not is_same_run:
                self._outcomes_file(kind, step).unlink()
        if is_same_run or not room:
            return

        for step in earlier.outcome_steps(kind):
            if step <= done:
                self.write_outcomes(kind, step, earlier.read_outcomes(kind, step))


def _logs_in(folder: Path) -> list[SampleLog]:
    """List the logs in a folder, the latest first."""
    run_folders = sorted(folder.glob("*"), key=lambda path: -path.stat().st_mtime_ns)
    return [SampleLog(run_folder) for run_folder in run_folders]


def sample_logs(root: Path) -> list[SampleLog]:
    """List the logs that the workspace holds, the latest first."""
    return _logs_in(root / SAMPLES_FOLDER)


def sample_log(root: Path, inputs: Mapping[str, Any]) -> SampleLog:
    """Return the log of the run that has these inputs."""
    return SampleLog(root / SAMPLES_FOLDER / digest_of(inputs))
