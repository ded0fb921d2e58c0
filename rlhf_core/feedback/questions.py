"""The pairs that people are asked to compare. They come in batches, each a file under `.rlhf/feedback`."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..config.yaml_files import write_whole
from ..errors import InputError, require_format
from .events import Choice, Judgement, Purpose, Turns, subject_of
from .index import STATE, Index

BATCHES = f"{STATE}/questions"
#: The batch that a round is waiting for.
VERDICT = f"{STATE}/verdict.json"
#: What the job that samples a batch is to do.
REQUEST = f"{STATE}/request.json"
FORMAT = 1


class Question(BaseModel, frozen=True):
    prompt: Turns
    tools: list[dict[str, Any]] | None = None
    #: For the gate, the candidate's answer is the first.
    answers: tuple[str, str]
    finished: tuple[bool, bool]
    rewards: tuple[float, float] | None
    purpose: Purpose
    #: The record id of the model that answered.
    model: str
    #: How many people should judge it.
    wanted: int = 1

    def turns(self, order: Sequence[int] = (0, 1)) -> list[Turns]:
        return [[{"role": "assistant", "content": self.answers[side]}] for side in order]

    @functools.cached_property
    def subject(self) -> str:
        return subject_of(self.prompt, self.turns())

    def judgement(self, id_: str, labeller: str, order: Sequence[int], choice: Choice) -> Judgement:
        """Make the judgement of someone who saw the answers in this order."""
        return Judgement(
            kind="pair",
            id=id_,
            labeller=labeller,
            prompt=self.prompt,
            tools=self.tools,
            answers=self.turns(order),
            choice=choice,
            as_shown=True,
            purpose=self.purpose,
            model=self.model,
            rewards=[self.rewards[side] for side in order] if self.rewards else None,
        )


class Batch(BaseModel, frozen=True):
    format: int = FORMAT
    model: str
    #: How many pairs were asked for. There may be fewer.
    size: int
    questions: list[Question]
    #: The round whose gate asks.
    round: int | None = None


class Request(BaseModel, frozen=True):
    #: The model's folder, and the file that the batch goes to.
    model: str
    output: str
    pairs: int
    #: Before the first judgements there may be no reward model.
    is_scored: bool

    @property
    def prompts(self) -> int:
        """How many are answered, so that there are some to choose from."""
        return 2 * self.pairs


def read_request(root: Path) -> Request:
    if not (root / REQUEST).exists():
        raise InputError("No pairs have been asked for. `rlhf label` does that.")
    return Request.model_validate_json((root / REQUEST).read_bytes())


def batch_files(root: Path) -> list[Path]:
    """The files of the batches that were sampled for training, oldest first."""
    return sorted((root / BATCHES).glob("[0-9]*.json"))


def next_batch_file(root: Path) -> str:
    return f"{BATCHES}/{max((int(file.stem) for file in batch_files(root)), default=0) + 1:06d}.json"


@functools.lru_cache(maxsize=4)
def _parsed(path: Path, _modified: int) -> Batch:
    stored = json.loads(path.read_bytes())
    require_format(path, stored.get("format"), FORMAT)
    return Batch.model_validate(stored)


def read_batch(path: Path) -> Batch | None:
    try:
        return _parsed(path, path.stat().st_mtime_ns)
    except FileNotFoundError:
        return None


def write_batch(path: Path, batch: Batch) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, batch.model_dump_json())


def questions_of(root: Path, batches: int | None = 1) -> dict[str, Question]:
    """The gate's questions and then those of the last `batches`, or of all, by subject."""
    questions: dict[str, Question] = {}
    for path in (root / VERDICT, *batch_files(root)[::-1][:batches]):
        batch = read_batch(path)
        for question in batch.questions if batch else ():
            questions.setdefault(question.subject, question)
    return questions


def unjudged(index: Index, questions: Sequence[Question]) -> list[Question]:
    """The questions that nobody has judged or skipped."""
    seen = {row["subject"] for row in index.on_subjects(question.subject for question in questions)}
    return [question for question in questions if question.subject not in seen]
