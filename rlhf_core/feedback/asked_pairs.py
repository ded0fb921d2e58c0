"""Every pair that people were ever asked, kept in the index, so that one is found without reading its batch."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from .index import Index, stamp_of
from .questions import ENDED_VERDICTS, VERDICT, Question, QuestionBatch, batch_files, read_batch

#: A batch is that of a round that waits, was sampled for training, or is that of a round that has ended.
Kind = Literal["gate", "training", "ended"]


def _files(root: Path) -> dict[Path, Kind]:
    files: dict[Path, Kind] = {root / VERDICT: "gate"}
    files |= dict.fromkeys(batch_files(root), "training")
    files |= dict.fromkeys((root / ENDED_VERDICTS).glob("*.json"), "ended")
    return files


def _forget(index: Index, name: str) -> None:
    index.rows("DELETE FROM batches WHERE name = ?", name)
    index.rows("DELETE FROM asked WHERE batch = ?", name)


def _insert(index: Index, name: str, stamp: str, kind: Kind, batch: QuestionBatch) -> None:
    index.rows("INSERT INTO batches VALUES (?, ?, ?, ?)", name, stamp, kind, batch.model)
    for position, question in enumerate(batch.questions):
        row = (name, position, question.subject, question.prompt_key, question.wanted, question.model_dump_json())
        index.rows("INSERT INTO asked VALUES (?, ?, ?, ?, ?, 0, ?)", *row)


def follow_batches(index: Index) -> None:
    """Bring the index up to date with the files of the batches."""
    with index.transaction():
        found = {}
        for path, kind in _files(index.root).items():
            with suppress(FileNotFoundError):
                found[f"{path.parent.name}/{path.name}"] = (str(stamp_of(path)), path, kind)
        known = dict(index.rows("SELECT name, stamp FROM batches"))
        for name, stamp in known.items():
            if name not in found or found[name][0] != stamp:
                _forget(index, name)
        for name, (stamp, path, kind) in found.items():
            if known.get(name) != stamp and (batch := read_batch(path)):
                _insert(index, name, stamp, kind, batch)


def questions_on(index: Index, subject: str, with_ended: bool = False) -> list[Question]:
    """Return each time that these answers were asked: for a gate first, and then the newest first."""
    query = """
        SELECT question FROM asked JOIN batches ON name = batch
        WHERE subject = ? AND (kind != 'ended' OR ?) ORDER BY kind = 'training', batch DESC
    """
    return [Question.model_validate_json(text) for text in index.column(query, subject, with_ended)]
