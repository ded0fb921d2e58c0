"""Pairs to judge without a model that samples them, and programs that stand in for people."""

import csv
import itertools
import json

from typer.testing import CliRunner

from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.labelling_queue import LabellingQueue, sides_for
from rlhf_core.feedback.questions import (
    Question,
    QuestionBatch,
    batch_files,
    gate_questions,
    next_batch_file,
    read_batch,
    write_batch,
)
from rlhf_core.feedback.statistics import status
from rlhf_core.storage.lineage import record_id
from rlhf_flows.cli import build_app


def rlhf(*arguments):
    return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).output


def bare_workspace(folder):
    """Make a folder with only what the log of judgements needs, for tests that run neither git nor DVC."""
    (folder / ".git").mkdir(parents=True)
    (folder / "data/raw").mkdir(parents=True)
    return folder


def question(prompt, *answers, **details):
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    details = {"finished": (True, True), "rewards": (1.0, 0.0), "purpose": "random", "model": "secret-model"} | details
    return Question(prompt=turns, answers=answers, **details)


def numbered(count, **details):
    return [question(f"Question {n}?", f"good {n}", f"bad {n}", **details) for n in range(count)]


def ask(root, questions):
    """Store a batch as if the SFT model had answered, so that `rlhf label` samples none."""
    (sft := root / "models/sft").mkdir(parents=True, exist_ok=True)
    if not (sft / "config.json").exists():
        (sft / "config.json").write_text("{}")
        (sft / "rlhf.json").write_text('{"format": 1}')
    write_batch(
        root / next_batch_file(root), QuestionBatch(model=record_id(sft), size=len(questions), questions=questions)
    )


def questions_of(root, every_batch=False):
    """The gate's questions and those of the last batch, or of every one, by subject."""
    sampled = [each for file in batch_files(root)[0 if every_batch else -1 :] for each in read_batch(file).questions]
    return {each.subject: each for each in [*gate_questions(root), *sampled]}


def called(name, arguments, result, answer):
    """An episode's turns: a tool call, its result and the final answer."""
    call = {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "tool_call_id": "call00000", "content": result},
        {"role": "assistant", "content": answer},
    ]


def tool(name, description, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def choose(queue, labeller, asked, choice):
    """Make a choice on a pair as the page shows it to this person."""
    queue.choose(labeller, asked.subject, choice, asked.screen(sides_for(labeller, asked)))


def label(root, labeller, score, count=None):
    """Judge pairs as the page does, preferring the answer with the higher `score`. Returns how many."""
    queue = LabellingQueue(root)
    for done in itertools.count():
        if done == count or (asked := queue.next_pair(labeller).question) is None:
            return done
        left, right = (score(asked.answers[side]) for side in sides_for(labeller, asked))
        choose(queue, labeller, asked, "tie" if left == right else "first" if left > right else "second")


def stored(root):
    """The live judgements, oldest first."""
    with open_index(root) as index:
        return list(index.read(index.column("SELECT id FROM live ORDER BY time")))


def verdicts(root):
    """The text of the preferred answer of each live judgement, or else its choice."""
    return [each.choice if each.winner is None else each.answers[each.winner][0]["content"] for each in stored(root)]


def write_rows(path, rows):
    """Write rows as JSON Lines, JSON or CSV, by the file's suffix."""
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            table = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            table.writeheader()
            table.writerows(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))


def counts(root):
    with open_index(root) as index:
        return status(index)
