"""Pairs as rows of JSON for other tools. `rlhf feedback add` reads them back."""

from pathlib import Path
from typing import Any

from rlhf_core.feedback.asked_pairs import questions_on
from rlhf_core.feedback.events import Turns
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.labelling_queue import sides_for
from rlhf_core.feedback.names import ANONYMOUS
from rlhf_core.feedback.pool import read_pool

Row = dict[str, Any]
_WINNERS = {"first": "a", "second": "b"}


def _cell(turns: Turns, role: str) -> str | Turns:
    """Return the text of a single plain message of this role, and anything else as messages."""
    if len(turns) == 1 and turns[0].keys() == {"role", "content"} and turns[0]["role"] == role:
        return turns[0]["content"]
    return turns


def _row(prompt: Turns, tools: list[dict[str, Any]] | None, answers: list[Turns]) -> Row:
    row: Row = {"prompt": _cell(prompt, "user")}
    if tools:
        row["tools"] = tools
    return row | {"answer_a": _cell(answers[0], "assistant"), "answer_b": _cell(answers[1], "assistant")}


def open_rows(root: Path) -> list[Row]:
    """Return the pairs that lack a judgement or a second opinion, with what those who skipped them wrote."""
    rows = []
    with open_index(root) as index:
        pool = read_pool(index)
        for subject in pool.missing:
            question = questions_on(index, subject)[0]
            row = _row(question.prompt, question.tools, question.turns(sides_for(ANONYMOUS, question)))
            row["winner"] = None
            skips = index.read(pool.skips.get(subject, {}).values())
            if comments := [skip.comment for skip in skips if skip.comment]:
                row["skip_comments"] = comments
            rows.append(row)
    return rows


def judged_rows(root: Path) -> list[Row]:
    """Return each choice on a pair that stands, oldest first, with the answers in the order that they were shown."""
    rows = []
    with open_index(root) as index:
        for each in index.read(index.column("SELECT id FROM live WHERE kind = 'pair' ORDER BY time")):
            winner = _WINNERS.get(each.choice, each.choice)
            choice = {"winner": winner, "labeller": each.labeller, "comment": each.comment, "time": each.time}
            rows.append(_row(each.prompt, each.tools, each.answers) | choice)
    return rows
