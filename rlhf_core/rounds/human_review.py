"""The gate's question to people: is the candidate better than the champion?"""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.params import GateSettings
from ..datasets.prepared import Record
from ..feedback.events import key_of
from ..feedback.index import open_index
from ..feedback.questions import (
    ENDED_VERDICTS,
    VERDICT,
    Question,
    QuestionBatch,
    read_batch,
    split_shared,
    unjudged,
    write_batch,
)
from ..feedback.statistics import share
from .gate import Check
from .history import standing, tag_of

#: More pairs are offered than are needed, since people skip some.
SPARE = 2


class Waiting(Exception):
    """The round cannot end until people have compared more pairs."""


def is_waiting(root: Path) -> bool:
    batch = read_batch(root / VERDICT)
    return batch is not None and batch.round == standing(root).next_number


def stop_waiting(root: Path) -> None:
    """Take the gate's pairs off the page."""
    if (root / VERDICT).exists():
        (root / ENDED_VERDICTS).mkdir(exist_ok=True)
        (root / VERDICT).replace(root / ENDED_VERDICTS / f"{uuid.uuid4().hex[:12]}.json")


def _question(record: Record, new: Mapping[str, Any], old: Mapping[str, Any], model: str) -> Question:
    """Make the question whether the candidate's answer or episode, `new`, is better than `old`."""
    prompt = record.prompt
    answers = (new["text"], old["text"])
    if "messages" in new:
        prompt, answers = split_shared(new["messages"], old["messages"])
    return Question(
        prompt=prompt,
        tools=new.get("tools", record.tools),
        answers=answers,
        finished=(new["finished"] and not new.get("problem"), old["finished"] and not old.get("problem")),
        rewards=None if None in (new["reward"], old["reward"]) else (new["reward"], old["reward"]),
        purpose="gate",
        model=model,
        row_prompt=None if prompt == record.prompt else record.prompt,
    )


def _questions(rows: Sequence[Mapping[str, Any]], prompts: Sequence[Record], model: str) -> list[Question]:
    """A question for each prompt on which the first answers of the two models differ."""
    questions = {}
    for record, row in zip(prompts, rows[:: len(rows) // len(prompts)], strict=True):
        new, old = row["policy"], row.get("champion", row["baseline"])
        if 0 in (new.get("turns"), old.get("turns")):  # the environment failed to open the episode
            continue
        question = _question(record, new, old, model)
        if len(set(map(key_of, question.turns()))) == 2:
            questions[question.subject] = question
    return list(questions.values())


def _wins(root: Path, questions: Sequence[Question]) -> list[float]:
    """For each pair that has been judged, the share of its judges who prefer the candidate. A tie is half."""
    candidates = {question.subject: key_of(question.turns()[0]) for question in questions}
    votes = defaultdict(list)
    with open_index(root) as index:
        for row in index.on_subjects(candidates):
            if row["choice"] != "skip":
                is_won = row["verdict"] == candidates[row["subject"]]
                votes[row["subject"]].append(0.5 if row["verdict"] is None else float(is_won))
    return [sum(own) / len(own) for own in votes.values()]


def _needs_more(root: Path, questions: Sequence[Question], missing: int) -> bool:
    """Whether the gate lacks comparisons, and pairs are left that nobody has judged or skipped."""
    with open_index(root) as index:
        return missing > 0 and bool(unjudged(index, questions))


def awaited_verdict(root: Path) -> str | None:
    """Say how far people are with the pairs that a round waits for, or return None if none waits."""
    batch = read_batch(root / VERDICT)
    if batch is None or not is_waiting(root):
        return None
    compared = len(_wins(root, batch.questions))
    tag = tag_of(standing(root).next_number)
    progress = f"have compared {compared} of the {batch.size} pairs that its gate needs"
    if _needs_more(root, batch.questions, batch.size - compared):
        return f"{tag} is waiting for people, who {progress}. `rlhf label` shows them."
    return f"{tag} is ready for its verdict: people {progress}. `rlhf round` ends it."


def people_check(
    root: Path, rows: Sequence[Mapping[str, Any]], prompts: Sequence[Record], model: str, gate: GateSettings
) -> Check:
    """Ask people about the evaluation's answers. Raises `Waiting` until enough of the pairs are judged."""
    assert gate.people
    questions = _questions(rows, prompts, model)[: SPARE * gate.people]
    if not questions:
        return Check(name="people", passed=False, value=0.5, finding="the two models' answers are all the same")
    wins, needed = _wins(root, questions), min(gate.people, len(questions))
    if _needs_more(root, questions, needed - len(wins)):
        write_batch(
            root / VERDICT,
            QuestionBatch(model=model, size=needed, questions=questions, round=standing(root).next_number),
        )
        raise Waiting(f"people have compared {len(wins)} of the {needed} pairs that its gate needs")
    if not wins:
        return Check(name="people", passed=False, value=0.5, finding="people have skipped every pair")
    found = share(sum(wins), len(wins))
    (low, high), passed = found["interval"], found["share"] > gate.min_people_win_rate
    finding = f"people prefer it in {found['share']:.0%} of {len(wins)} pairs, 95% interval {low:.0%} to {high:.0%}"
    finding += "" if passed else f" (must be above {gate.min_people_win_rate:.0%})"
    return Check(name="people", passed=passed, value=found["share"], low=low, high=high, finding=finding)
