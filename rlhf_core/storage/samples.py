"""The answers that RL runs sampled, under `.rlhf/samples`: a folder for each run, and a file for each step.

A file's first line says what it is. Its answers follow in the order in which they are worth keeping, so cutting a
file short thins it evenly.
"""

import json
import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.yaml_files import write_whole
from ..errors import require_format
from .journal import FOLDER
from .runs import digest_of

FORMAT = 1
#: Runs whose answers are kept.
KEPT_RUNS = 3
TRAINING, VALIDATION = "step", "validation"

Answer = dict[str, Any]


def by_reward(answers: Sequence[Answer]) -> list[Answer]:
    """Sort answers from the best to the worst. Unscored ones come last."""
    return sorted(answers, key=lambda answer: (answer["reward"] is None, -(answer["reward"] or 0)))


def _spread(count: int) -> Iterator[int]:
    """Yield all ranks: the first, the last, and then the middle of each gap in turn."""
    yield from sorted({0, count - 1})
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _line(value: Mapping[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode() + "\n"


def _shortened(answer: Answer, room: int) -> Answer:
    """Cut the middle out of an answer's texts until its line takes at most `room` bytes, or nothing is left."""
    shortened, kept = answer, room // 2
    while len(_line(shortened).encode()) > room and kept:
        kept //= 2
        long = {name: answer[name] for name in ("prompt", "text") if len(answer[name]) > 2 * kept}
        # An episode's `text` says what its `messages` do.
        shortened = {name: value for name, value in answer.items() if name != "messages"}
        shortened |= {name: f"{text[:kept]} [...] {text[len(text) - kept :]}" for name, text in long.items()}
    return shortened


@dataclass(frozen=True)
class StepSamples:
    step: int
    #: How many answers the step had, and those that were kept.
    sampled: int
    answers: list[Answer]


@dataclass(frozen=True)
class SampleLog:
    """One run's answers."""

    folder: Path

    def _file(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:08d}.jsonl"

    def steps(self, kind: str = TRAINING) -> list[int]:
        return sorted(int(file.stem.rpartition("-")[2]) for file in self.folder.glob(f"{kind}-*.jsonl"))

    def read(self, kind: str, step: int) -> StepSamples:
        header, *answers = map(json.loads, self._file(kind, step).read_bytes().splitlines())
        require_format(self._file(kind, step), header["format"], FORMAT)
        return StepSamples(step, header["sampled"], answers)

    def _store(self, kind: str, samples: StepSamples, room: int) -> None:
        lines = [_line({"format": FORMAT, "step": samples.step, "sampled": samples.sampled})]
        room -= len(lines[0])
        half = max(0, room) // 2
        for answer in samples.answers:
            line = _line(_shortened(answer, half))
            room -= len(line.encode())
            if room < 0:
                break
            lines.append(line)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self._file(kind, samples.step), "".join(lines))

    def write(self, kind: str, step: int, answers: Sequence[Answer], room: int) -> None:
        """Keep a step's answers in `room` bytes: the best, the worst, and as many between them as fit."""
        if room and answers:
            ranked = by_reward(answers)
            self._store(kind, StepSamples(step, len(ranked), [ranked[rank] for rank in _spread(len(ranked))]), room)

    def begin(self, earlier: "SampleLog", done: int, room: int) -> None:
        """Start with the first `done` steps of `earlier`, which may be this log, and forget the oldest runs."""
        for kind in (TRAINING, VALIDATION):
            for step in self.steps(kind):
                if step > done or not room or earlier != self:
                    self._file(kind, step).unlink()
            for step in earlier.steps(kind) if room else ():
                if step <= done and (earlier != self or self._file(kind, step).stat().st_size > room):
                    self._store(kind, earlier.read(kind, step), room)
        for old in [log for log in _logs_in(self.folder.parent) if log != self][KEPT_RUNS - 1 :]:
            shutil.rmtree(old.folder)


def _logs_in(folder: Path) -> list[SampleLog]:
    return [SampleLog(each) for each in sorted(folder.glob("*"), key=lambda each: -each.stat().st_mtime_ns)]


def sample_logs(root: Path) -> list[SampleLog]:
    """The logs that the workspace holds, the latest first."""
    return _logs_in(root / FOLDER / "samples")


def sample_log(root: Path, inputs: Mapping[str, Any]) -> SampleLog:
    """The log of the run that has these inputs."""
    return SampleLog(root / FOLDER / "samples" / digest_of(inputs))
