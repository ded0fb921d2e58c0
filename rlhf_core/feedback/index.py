"""An SQLite index of the log of judgements. It follows the files, and may be deleted at any time."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..errors import InputError, RunError
from ..storage import journal
from .events import AnyEvent, Judgement, Undo, key_of, subject_of
from .lines import LINE, read_events
from .log import FOLDER, files_in, log_folder, merge_copy
from .names import Names

STATE = f"{journal.FOLDER}/feedback"
#: A release that changes the tables takes another name.
FILE = f"{STATE}/index-2.sqlite"
_TABLES = """
CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, inode, modified, size, read);
CREATE TABLE IF NOT EXISTS judgements (
    id TEXT PRIMARY KEY, kind, labeller, time, prompt, subject, choice, verdict, purpose, model,
    first_won, longer_won, reward_agrees, file, offset
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_subject ON judgements (subject, labeller, verdict);
CREATE INDEX IF NOT EXISTS by_labeller ON judgements (labeller, time);
CREATE TABLE IF NOT EXISTS undone (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS retractions (labeller, time, kind);
CREATE VIEW IF NOT EXISTS retracted AS
    SELECT labeller FROM (SELECT labeller, kind, max(time) FROM retractions GROUP BY labeller) WHERE kind = 'retract';
CREATE VIEW IF NOT EXISTS live AS SELECT * FROM judgements WHERE id NOT IN undone AND labeller NOT IN retracted;
CREATE TABLE IF NOT EXISTS batches (name TEXT PRIMARY KEY, stamp, kind, model);
CREATE TABLE IF NOT EXISTS asked (batch, position, subject, prompt, wanted, is_settled, question);
CREATE INDEX IF NOT EXISTS asked_by_subject ON asked (subject);
CREATE INDEX IF NOT EXISTS asked_by_state ON asked (is_settled, subject, batch, position, wanted);
"""
#: A pair is settled once it has all of its judgements. The pool looks again at those that may have lost one.
_REOPEN = "UPDATE asked SET is_settled = 0"


def _higher_won(values: list[float] | None, winner: int | None) -> bool | None:
    if values is None or winner is None or values[0] == values[1]:
        return None
    return values[winner] > values[1 - winner]


def _row(judgement: Judgement, file: str, offset: int) -> tuple[Any, ...]:
    """A row of the table `judgements`. `verdict` is the same for all who agree, whichever side they saw first."""
    winner, answers = judgement.winner, judgement.answers
    rated = judgement.choice if judgement.kind == "rating" else None
    lengths = [float(sum(len(turn["content"]) for turn in answer)) for answer in answers]
    return (
        *(judgement.id, judgement.kind, judgement.labeller, judgement.time),
        *(key_of(judgement.prompt), subject_of(judgement.prompt, answers), judgement.choice),
        rated if winner is None else key_of(answers[winner]),
        *(judgement.purpose, judgement.model),
        winner == 0 if judgement.as_shown and winner is not None else None,
        *(_higher_won(lengths, winner), _higher_won(judgement.rewards, winner)),
        *(file, offset),
    )


class Index:
    def __init__(self, root: Path, database: sqlite3.Connection) -> None:
        self.root = root
        self.database = database
        database.row_factory = sqlite3.Row
        database.executescript(_TABLES)

    def rows(self, query: str, *values: Any) -> list[Any]:
        return self.database.execute(query, values).fetchall()

    def column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self.rows(query, *values)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.database:
            self.rows("BEGIN IMMEDIATE")
            yield

    def names(self) -> Names:
        return Names(self.column("SELECT DISTINCT labeller FROM judgements"))

    def retracted(self) -> set[str]:
        return set(self.column("SELECT labeller FROM retracted"))

    def on_subjects(self, subjects: Iterable[str]) -> list[Any]:
        """The judgements that stand on these pairs, oldest first."""
        query = "SELECT * FROM live WHERE subject IN (SELECT value FROM json_each(?)) ORDER BY time"
        return self.rows(query, json.dumps(list(subjects)))

    def read(self, ids: Iterable[str]) -> Iterator[Judgement]:
        for id_ in ids:
            if not (found := self.rows("SELECT file, offset FROM judgements WHERE id = ?", id_)):
                raise InputError(f"The judgement {id_} is not in {FOLDER}. In a clone, `dvc pull` fetches that folder.")
            with (self.root / found[0]["file"]).open("rb") as file:
                file.seek(found[0]["offset"])
                yield Judgement.model_validate_json(LINE.findall(file.readline())[0])

    def _insert(self, event: AnyEvent, name: str, offset: int) -> None:
        if isinstance(event, Judgement):
            row = _row(event, name, offset)
            self.rows(f"INSERT OR IGNORE INTO judgements VALUES ({', '.join('?' * len(row))})", *row)
        elif isinstance(event, Undo):
            self.rows("INSERT OR IGNORE INTO undone VALUES (?)", event.id)
            self.rows(f"{_REOPEN} WHERE subject IN (SELECT subject FROM judgements WHERE id = ?)", event.id)
        else:
            self.rows("INSERT INTO retractions VALUES (?, ?, ?)", event.labeller, event.time, event.kind)
            self.rows(_REOPEN)

    def _read_on(self, name: str, offset: int) -> int:
        """Index a file from `offset`, and return the end of its last whole event."""
        with (self.root / name).open("rb") as file:
            file.seek(offset)
            for event, start, end in read_events(file, name):
                self._insert(event, name, start)
                offset = end
        return offset

    def update(self) -> None:
        """Bring the index up to date with the log."""
        self.follow([log_folder(self.root)])

    def follow(self, folders: list[Path]) -> None:
        """Read what was appended to the files in these folders. If one has changed in any other way, start over."""
        with self.transaction():
            paths = [path for folder in folders for path in files_in(folder)]
            found = {os.path.relpath(path, self.root.resolve()): stamp_of(path) for path in map(Path.resolve, paths)}
            known = {name: (tuple(stamp), read) for name, *stamp, read in self.rows("SELECT * FROM files")}
            if not all(_is_same_or_longer(stamp, found.get(name)) for name, (stamp, _) in known.items()):
                for table in ("files", "judgements", "undone", "retractions"):
                    self.rows(f"DELETE FROM {table}")
                self.rows(_REOPEN)
                known = {}
            for name, stamp in sorted(found.items()):
                before, read = known.get(name, (None, 0))
                if stamp != before:
                    self.rows("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", name, *stamp, self._read_on(name, read))


def stamp_of(path: Path) -> tuple[int, int, int]:
    """Return what tells whether a file has changed: its inode, its time and its size."""
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _is_same_or_longer(before: tuple[int, ...], now: tuple[int, ...] | None) -> bool:
    return now is not None and (now == before or (now[0] == before[0] and now[2] > before[2]))


@contextmanager
def open_index(root: Path) -> Iterator[Index]:
    """Open the index, brought up to date with the log and with what has turned up in `data/raw/feedback`."""
    merge_copy(root)
    (root / STATE).mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(root / FILE, timeout=600, isolation_level=None)) as database:
            index = Index(root, database)
            index.update()
            yield index
    except sqlite3.DatabaseError as error:
        raise RunError(f"{FILE} cannot be used ({error}). It is only an index, so it is safe to delete.") from None


@contextmanager
def index_in_memory(root: Path) -> Iterator[Index]:
    """Index the judgements without writing anything."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        index = Index(root, database)
        index.follow([log_folder(root), root / FOLDER])
        yield index
