"""The pairs that labellers are asked to compare. They come in batches, each a file under `.rlhf/feedback`."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..config.yaml_files import write_atomically
from ..errors import InputError, require_format
from .events import Choice, Judgement, Purpose, Turns, digest, key_of, subject_of
from .index import STATE, Index

#: The folder of the batches that were sampled for training.
BATCHES = f"{STATE}/questions"
#: The batch that a round's promotion gate is waiting for.
VERDICT = f"{STATE}/verdict.json"
#: The gates' batches of rounds that have ended. A file may still bring a judgement of one, which is never trained on.
ENDED_VERDICTS = f"{STATE}/verdicts"
#: The instructions for the job that samples a batch.
REQUEST = f"{STATE}/request.json"
#: Since format 2, an answer may be a whole episode.
FORMAT = 2


def as_turns(answer: str | Turns) -> Turns:
    """Return an answer as messages. A text becomes one message of the assistant."""
    if isinstance(answer, str):
        return [{"role": "assistant", "content": answer}]
    return answer


def split_shared(one: Turns, other: Turns) -> tuple[Turns, tuple[Turns, Turns]]:
    """Split two whole episodes into the opening messages that they share, and the rest of each.

    Each rest begins with a turn of the assistant, even if only the environment's reply to that turn differs.
    """
    most_shared = min(len(one), len(other)) - 1
    shared = 0
    while shared < most_shared and one[shared] == other[shared]:
        shared += 1

    start = shared
    for position in range(shared + 1):
        if one[position]["role"] == other[position]["role"] == "assistant":
            start = position
    return one[:start], (one[start:], other[start:])


class Question(BaseModel, frozen=True):
    """A prompt and two answers, for labellers to compare."""

    prompt: Turns
    tools: list[dict[str, Any]] | None = None
    #: Each is a text, or the messages of an episode. For the gate, the candidate's answer is the first.
    answers: tuple[str | Turns, str | Turns]
    finished: tuple[bool, bool]
    rewards: tuple[float, float] | None
    purpose: Purpose
    #: The record id of the model that answered.
    model: str
    #: How many labellers should judge it.
    wanted: int = 1
    #: The prompt in the data, if `prompt` is the start of an episode and so differs from it.
    row_prompt: Turns | None = None
    #: The task of the prompt, in a workspace with `tasks`.
    task: str | None = None

    def turns(self, order: Sequence[int] = (0, 1)) -> list[Turns]:
        """Return the answers as messages, in this order."""
        return [as_turns(self.answers[side]) for side in order]

    def screen(self, order: Sequence[int]) -> str:
        """Return a hash of exactly what a labeller sees when the answers are shown in this order."""
        return digest(self.prompt, self.tools, self.turns(order))

    @property
    def prompt_key(self) -> str:
        """The hash of the prompt as it is in the data."""
        return key_of(self.row_prompt or self.prompt)

    @functools.cached_property
    def subject(self) -> str:
        """The hash of the prompt and the answers, whatever their order."""
        return subject_of(self.prompt, self.turns())

    def judgement(
        self, id_: str, labeller: str, order: Sequence[int], choice: Choice, comment: str | None = None
    ) -> Judgement:
        """Build the judgement of a labeller who saw the answers in this order."""
        rewards = None
        if self.rewards:
            rewards = [self.rewards[side] for side in order]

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
            rewards=rewards,
            task=self.task,
            comment=comment,
        )


class QuestionBatch(BaseModel, frozen=True):
    """The questions that were sampled together from one model."""

    format: int = FORMAT
    model: str
    #: How many pairs were requested. There may be fewer.
    size: int
    questions: list[Question]
    #: The round whose promotion gate asks, if one does.
    round: int | None = None


class PairRequest(BaseModel, frozen=True):
    """The instructions for the job that samples a batch."""

    #: The model's folder, and the file that the batch goes to.
    model: str
    output: str
    pairs: int
    #: Whether the answers get rewards. Before the first judgements there may be no reward model.
    is_scored: bool

    @property
    def prompts(self) -> int:
        """The number of prompts to answer. It is more than `pairs`, so that there are some to choose from."""
        return 2 * self.pairs


def read_request(root: Path) -> PairRequest:
    """Read the instructions for the sampling job. Raises `InputError` if there are none."""
    path = root / REQUEST
    if not path.exists():
        raise InputError("No pairs have been asked for. `rlhf label` does that.")
    return PairRequest.model_validate_json(path.read_bytes())


def batch_files(root: Path) -> list[Path]:
    """List the files of the batches that were sampled for training, oldest first."""
    return sorted((root / BATCHES).glob("[0-9]*.json"))


def next_batch_file(root: Path) -> str:
    """Return the path for the next training batch, relative to the workspace."""
    last_number = max((int(file.stem) for file in batch_files(root)), default=0)
    return f"{BATCHES}/{last_number + 1:06d}.json"


@functools.lru_cache(maxsize=4)
def _parse_batch(path: Path, _modified: int) -> QuestionBatch:
    """Parse a batch's file. Its time of modification is an argument only so that a changed file misses the cache."""
    stored = json.loads(path.read_bytes())
    require_format(path, stored.get("format"), FORMAT)
    return QuestionBatch.model_validate(stored)


def read_batch(path: Path) -> QuestionBatch | None:
    """Read a batch, or return None if its file does not exist."""
    try:
        return _parse_batch(path, path.stat().st_mtime_ns)
    except FileNotFoundError:
        return None


def write_batch(path: Path, batch: QuestionBatch) -> None:
    """Write a batch so that its file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, batch.model_dump_json())


def last_batch(root: Path) -> QuestionBatch | None:
    """Read the newest batch that was sampled for training, if there is one."""
    files = batch_files(root)
    if not files:
        return None
    return read_batch(files[-1])


def gate_questions(root: Path) -> list[Question]:
    """Return the questions that a round's promotion gate is waiting for."""
    batch = read_batch(root / VERDICT)
    if batch is None:
        return []
    return batch.questions


def unjudged(index: Index, questions: Sequence[Question]) -> list[Question]:
    """Return the questions that nobody has judged or skipped."""
    rows = index.live_rows_on(question.subject for question in questions)
    seen = {row["subject"] for row in rows}
    return [question for question in questions if question.subject not in seen]
