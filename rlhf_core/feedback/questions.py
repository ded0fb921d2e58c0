"""The pairs that people are asked to compare. They come in batches, each a file under `.rlhf/feedback`."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..config.yaml_files import write_whole
from ..errors import InputError, require_format
from .events import Choice, Judgement, Purpose, Turns, digest, key_of, subject_of
from .index import STATE, Index

BATCHES = f"{STATE}/questions"
#: The batch that a round is waiting for.
VERDICT = f"{STATE}/verdict.json"
#: Those of rounds that have ended. A judgement of such a pair may still come in a file, and is never trained on.
ENDED_VERDICTS = f"{STATE}/verdicts"
#: What the job that samples a batch is to do.
REQUEST = f"{STATE}/request.json"
#: Since format 2, an answer may be a whole episode.
FORMAT = 2


def as_turns(answer: str | Turns) -> Turns:
    """Return an answer as messages."""
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer


def split_shared(one: Turns, other: Turns) -> tuple[Turns, tuple[Turns, Turns]]:
    """Split two whole episodes into the messages that they share, and the rest of each.

    The rests begin with a turn of the assistant, even if it was the environment's reply to it that differed.
    """
    shared = 0
    while shared < min(len(one), len(other)) - 1 and one[shared] == other[shared]:
        shared += 1
    starts = [place for place in range(shared + 1) if one[place]["role"] == other[place]["role"] == "assistant"]
    start = max(starts, default=shared)
    return one[:start], (one[start:], other[start:])


class Question(BaseModel, frozen=True):
    """A prompt and two answers, for people to compare."""

    prompt: Turns
    tools: list[dict[str, Any]] | None = None
    #: Each is a text, or the messages of an episode. For the gate, the candidate's answer is the first.
    answers: tuple[str | Turns, str | Turns]
    finished: tuple[bool, bool]
    rewards: tuple[float, float] | None
    purpose: Purpose
    #: The record id of the model that answered.
    model: str
    #: How many people should judge it.
    wanted: int = 1
    #: The prompt in the data, if `prompt` is the start of an episode and so differs from it.
    row_prompt: Turns | None = None

    def turns(self, order: Sequence[int] = (0, 1)) -> list[Turns]:
        """Return the answers as messages, in this order."""
        return [as_turns(self.answers[side]) for side in order]

    def screen(self, order: Sequence[int]) -> str:
        """Identify exactly what a person sees who is shown the answers in this order."""
        return digest(self.prompt, self.tools, self.turns(order))

    @property
    def prompt_key(self) -> str:
        """Identify the prompt in the data that was answered."""
        return key_of(self.row_prompt or self.prompt)

    @functools.cached_property
    def subject(self) -> str:
        return subject_of(self.prompt, self.turns())

    def judgement(
        self, id_: str, labeller: str, order: Sequence[int], choice: Choice, comment: str | None = None
    ) -> Judgement:
        """Make the judgement of someone who saw the answers in this order."""
        return Judgement(
            kind="pair",
            id=id_,
            labeller=labeller,
            prompt=self.prompt,
            row_prompt=self.row_prompt,
            tools=self.tools,
            answers=self.turns(order),
            choice=choice,
            as_shown=True,
            purpose=self.purpose,
            model=self.model,
            rewards=[self.rewards[side] for side in order] if self.rewards else None,
            comment=comment,
        )


class QuestionBatch(BaseModel, frozen=True):
    format: int = FORMAT
    model: str
    #: How many pairs were asked for. There may be fewer.
    size: int
    questions: list[Question]
    #: The round whose gate asks.
    round: int | None = None


class PairRequest(BaseModel, frozen=True):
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


def read_request(root: Path) -> PairRequest:
    if not (root / REQUEST).exists():
        raise InputError("No pairs have been asked for. `rlhf label` does that.")
    return PairRequest.model_validate_json((root / REQUEST).read_bytes())


def batch_files(root: Path) -> list[Path]:
    """The files of the batches that were sampled for training, oldest first."""
    return sorted((root / BATCHES).glob("[0-9]*.json"))


def next_batch_file(root: Path) -> str:
    return f"{BATCHES}/{max((int(file.stem) for file in batch_files(root)), default=0) + 1:06d}.json"


@functools.lru_cache(maxsize=4)
def _parsed(path: Path, _modified: int) -> QuestionBatch:
    stored = json.loads(path.read_bytes())
    require_format(path, stored.get("format"), FORMAT)
    return QuestionBatch.model_validate(stored)


def read_batch(path: Path) -> QuestionBatch | None:
    try:
        return _parsed(path, path.stat().st_mtime_ns)
    except FileNotFoundError:
        return None


def write_batch(path: Path, batch: QuestionBatch) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, batch.model_dump_json())


def last_batch(root: Path) -> QuestionBatch | None:
    """Read the newest batch that was sampled for training."""
    files = batch_files(root)
    return read_batch(files[-1]) if files else None


def gate_questions(root: Path) -> list[Question]:
    """Return the questions that a round is waiting for."""
    batch = read_batch(root / VERDICT)
    return batch.questions if batch else []


def unjudged(index: Index, questions: Sequence[Question]) -> list[Question]:
    """The questions that nobody has judged or skipped."""
    seen = {row["subject"] for row in index.on_subjects(question.subject for question in questions)}
    return [question for question in questions if question.subject not in seen]
