"""Exports pairs as rows of JSON for other labelling tools. `rlhf feedback add` reads them back."""

from pathlib import Path
from typing import Any

from rlhf_core.feedback.events import Turns
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.labelling_queue import sides_for
from rlhf_core.feedback.names import ANONYMOUS
from rlhf_core.feedback.pool import questions_on, read_pool

JsonRow = dict[str, Any]
_WINNERS = {"first": "a", "second": "b"}


def _simplified(turns: Turns, role: str) -> str | Turns:
    """Return the text of a single plain message of this role. Any other messages are returned as they are."""
    if len(turns) == 1 and turns[0].keys() == {"role", "content"} and turns[0]["role"] == role:
        return turns[0]["content"]
    return turns


def _pair_row(prompt: Turns, tools: list[dict[str, Any]] | None, answers: list[Turns], task: str | None) -> JsonRow:
    row: JsonRow = {"prompt": _simplified(prompt, "user")}
    if task:
        row["task"] = task
    if tools:
        row["tools"] = tools
    row["answer_a"] = _simplified(answers[0], "assistant")
    row["answer_b"] = _simplified(answers[1], "assistant")
    return row


def open_rows(root: Path) -> list[JsonRow]:
    """Return the pairs that still need a judgement, with an empty `winner` and any comments from skips."""
    rows = []
    with open_index(root) as index:
        pool = read_pool(index)
        for subject in pool.missing:
            question = questions_on(index, subject)[0]
            answers = question.turns(sides_for(ANONYMOUS, question))
            row = _pair_row(question.prompt, question.tools, answers, question.task)
            row["winner"] = None

            skip_ids = pool.skips.get(subject, {}).values()
            comments = [skip.comment for skip in index.read(skip_ids) if skip.comment]
            if comments:
                row["skip_comments"] = comments
            rows.append(row)
    return rows


def judged_rows(root: Path) -> list[JsonRow]:
    """Return every live judgement of a pair, oldest first, with the answers in the order in which they were shown."""
    rows = []
    with open_index(root) as index:
        for judgement in index.read(index.live_pair_ids()):
            row = _pair_row(judgement.prompt, judgement.tools, judgement.answers, judgement.task)
            row["winner"] = _WINNERS.get(judgement.choice, judgement.choice)
            row["labeller"] = judgement.labeller
            row["comment"] = judgement.comment
            row["time"] = judgement.time
            rows.append(row)
    return rows
