"""An SQLite index of the judgements and of the pairs that were asked. All SQL on them is in this module.

The index only mirrors files, so it may be deleted at any time. Its terms are:

- A *subject* is the hash of a prompt with its answers, in any order.
- A judgement is *live* unless it was undone or its labeller is retracted.
- A *thumb* is an end user's rating. Thumbs have a table of their own, so no query on labellers sees them.
- An asked pair is *settled* once it has all the judgements that it wants.

A `+` before a column stops SQLite from using that column's index, where another way is faster.
"""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..errors import InputError, RunError
from ..storage import journal
from .events import AnyEvent, Judgement, Thumb, Undo, key_of
from .lines import LINE, read_events
from .log import FOLDER, files_in, log_folder, merge_copy
from .names import LabellerNames

STATE = f"{journal.FOLDER}/feedback"
#: A release that changes the tables takes another name.
FILE = f"{STATE}/index-4.sqlite"

#: A batch of pairs belongs to a round that waits at its gate, was sampled for training, or is of a round that ended.
BatchKind = Literal["gate", "training", "ended"]

_TABLES = """
CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, inode, modified, size, read);
CREATE TABLE IF NOT EXISTS judgements (
    id TEXT PRIMARY KEY, kind, labeller, time, prompt, subject, choice, verdict, purpose, model, task,
    first_won, longer_won, reward_agrees, file, offset
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_subject ON judgements (subject, labeller, verdict);
CREATE INDEX IF NOT EXISTS by_labeller ON judgements (labeller, time);
CREATE TABLE IF NOT EXISTS undone (id TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS retractions (labeller, time, kind);
CREATE VIEW IF NOT EXISTS retracted AS
    SELECT labeller FROM (SELECT labeller, kind, max(time) FROM retractions GROUP BY labeller) WHERE kind = 'retract';
CREATE VIEW IF NOT EXISTS live AS SELECT * FROM judgements WHERE id NOT IN undone AND labeller NOT IN retracted;
CREATE TABLE IF NOT EXISTS thumbs (reply TEXT PRIMARY KEY, time, choice) WITHOUT ROWID;
CREATE VIEW IF NOT EXISTS live_thumbs AS SELECT * FROM thumbs WHERE reply NOT IN undone;
CREATE TABLE IF NOT EXISTS batches (name TEXT PRIMARY KEY, stamp, kind, model);
CREATE TABLE IF NOT EXISTS asked (batch, position, subject, prompt, wanted, is_settled, question);
CREATE INDEX IF NOT EXISTS asked_by_subject ON asked (subject);
CREATE INDEX IF NOT EXISTS asked_by_state ON asked (is_settled, subject, batch, position, wanted);
"""

#: Makes the pool count a pair's judgements again, since it may have lost one.
_UNSETTLE = "UPDATE asked SET is_settled = 0"

#: The pairs on offer. Once a newer model has answered, an earlier model's pairs stay only if someone has begun on them.
_OFFERED = """
    asked JOIN batches ON name = batch WHERE (
        kind = 'gate' OR kind = 'training' AND (
            model = (SELECT model FROM batches WHERE kind = 'training' ORDER BY name DESC LIMIT 1)
            OR subject IN (SELECT subject FROM judgements)
        )
    )
"""

#: The gate's pairs answer held-out prompts, so nothing may learn from them.
_TRAINABLE = """
    SELECT id FROM live WHERE purpose IS NOT 'gate' AND choice IN (SELECT value FROM json_each(?)) ORDER BY id
"""

_KEEP_LATEST_THUMB = """
    INSERT INTO thumbs VALUES (?, ?, ?)
    ON CONFLICT (reply) DO UPDATE SET time = excluded.time, choice = excluded.choice WHERE excluded.time >= time
"""

#: `total` counts the judgements for which a column is true, and `count` those for which it is known.
#: `{group}` is the column by which the judgements are grouped, here and in the next query.
_TOTALS = """
    SELECT {group} AS name,
        sum(kind = 'pair' AND choice != 'skip') AS pairs,
        sum(kind = 'rating') AS ratings,
        sum(choice = 'tie') AS ties,
        sum(choice = 'both_bad') AS both_bad,
        sum(choice = 'skip') AS skipped,
        total(first_won) AS first_preferred,
        count(first_won) AS first_preferred_of,
        total(longer_won) AS longer_preferred,
        count(longer_won) AS longer_preferred_of,
        total(CASE purpose WHEN 'random' THEN reward_agrees END) AS reward_agreement,
        count(CASE purpose WHEN 'random' THEN reward_agrees END) AS reward_agreement_of,
        total(CASE purpose WHEN 'unsure' THEN reward_agrees END) AS reward_agreement_when_unsure,
        count(CASE purpose WHEN 'unsure' THEN reward_agrees END) AS reward_agreement_when_unsure_of
    FROM live WHERE +{group} NOT NULL GROUP BY +{group}
"""

#: Compares every two labellers who took a side on the same subject.
_AGREEMENT = """
    WITH shared AS MATERIALIZED (
        SELECT labeller, task, subject, verdict FROM live WHERE verdict NOT NULL
        AND subject IN (SELECT subject FROM judgements GROUP BY subject HAVING count(*) > 1)
    )
    SELECT a.{group}, sum(a.verdict = b.verdict), count(*)
    FROM shared a JOIN shared b ON a.subject = b.subject AND a.labeller != b.labeller
    WHERE a.{group} NOT NULL GROUP BY a.{group}
"""


class FileStamp(NamedTuple):
    """The facts about a file that show whether it has changed."""

    inode: int
    modified: int
    size: int


class AskedPair(NamedTuple):
    """One pair of a batch, as the index stores it."""

    subject: str
    prompt_key: str
    #: How many labellers should judge it.
    wanted: int
    question_json: str


def stamp_of(path: Path) -> FileStamp:
    """Return a file's present stamp."""
    status = path.stat()
    return FileStamp(status.st_ino, status.st_mtime_ns, status.st_size)


def _is_same_or_appended(before: FileStamp, now: FileStamp | None) -> bool:
    if now is None:
        return False
    return now == before or (now.inode == before.inode and now.size > before.size)


def _higher_won(values: Sequence[float] | None, winner: int | None) -> bool | None:
    """Return whether the preferred answer has the higher value, or None if there is no winner or no difference."""
    if values is None or winner is None or values[0] == values[1]:
        return None
    return values[winner] > values[1 - winner]


def _judgement_row(judgement: Judgement, file: str, offset: int) -> tuple[Any, ...]:
    """Return a judgement's row in the table `judgements`."""
    winner = judgement.winner

    # A tie, a skip or "both bad" takes no side, so it has no verdict that two labellers could agree on.
    verdict = None
    if winner is not None or judgement.kind == "rating":
        verdict = judgement.verdict

    first_won = None
    if judgement.as_shown and winner is not None:
        first_won = winner == 0

    lengths = []
    for answer in judgement.answers:
        lengths.append(sum(len(turn["content"]) for turn in answer))

    return (
        judgement.id,
        judgement.kind,
        judgement.labeller,
        judgement.time,
        key_of(judgement.prompt),
        judgement.subject,
        judgement.choice,
        verdict,
        judgement.purpose,
        judgement.model,
        judgement.task,
        first_won,
        _higher_won(lengths, winner),
        _higher_won(judgement.rewards, winner),
        file,
        offset,
    )


class Index:
    """An open index. Get one from `open_index` or `index_in_memory`."""

    def __init__(self, root: Path, database: sqlite3.Connection) -> None:
        self.root = root
        self.database = database
        database.row_factory = sqlite3.Row
        database.executescript(_TABLES)

    def rows(self, query: str, *values: Any) -> list[Any]:
        """Run a statement, and return its rows."""
        return self.database.execute(query, values).fetchall()

    def column(self, query: str, *values: Any) -> list[Any]:
        """Run a query, and return the first value of each row."""
        return [row[0] for row in self.rows(query, *values)]

    def _value(self, query: str, *values: Any) -> Any:
        """Run a query, and return its first value, or None if it has no rows."""
        rows = self.rows(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block as one transaction, while no other process can write."""
        with self.database:
            self.rows("BEGIN IMMEDIATE")
            yield

    # Following the log.

    def update(self) -> None:
        """Bring the index up to date with the log."""
        self.follow([log_folder(self.root)])

    def follow(self, folders: list[Path]) -> None:
        """Index what was appended to the files in these folders. If one has changed in any other way, start over."""
        with self.transaction():
            stamps = self._stamps_on_disk(folders)
            indexed_stamps = {}
            offsets = {}
            for row in self.rows("SELECT * FROM files"):
                indexed_stamps[row["name"]] = FileStamp(row["inode"], row["modified"], row["size"])
                offsets[row["name"]] = row["read"]

            if not all(_is_same_or_appended(stamp, stamps.get(name)) for name, stamp in indexed_stamps.items()):
                self._forget_log()
                indexed_stamps.clear()
                offsets.clear()

            for name, stamp in sorted(stamps.items()):
                if stamp != indexed_stamps.get(name):
                    offset = self._index_file(name, offsets.get(name, 0))
                    self.rows("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", name, *stamp, offset)

    def _stamps_on_disk(self, folders: list[Path]) -> dict[str, FileStamp]:
        """Return the stamp of each file of judgements, by its path from the workspace."""
        root = self.root.resolve()
        stamps = {}
        for folder in folders:
            for path in files_in(folder):
                real_path = path.resolve()
                stamps[os.path.relpath(real_path, root)] = stamp_of(real_path)
        return stamps

    def _forget_log(self) -> None:
        for table in ("files", "judgements", "thumbs", "undone", "retractions"):
            self.rows(f"DELETE FROM {table}")
        self.rows(_UNSETTLE)

    def _index_file(self, name: str, offset: int) -> int:
        """Index a file from `offset` on, and return the end of its last whole event."""
        with (self.root / name).open("rb") as file:
            file.seek(offset)
            for event, start, end in read_events(file, name):
                self._index_event(event, name, start)
                offset = end
        return offset

    def _index_event(self, event: AnyEvent, file_name: str, offset: int) -> None:
        if isinstance(event, Judgement):
            row = _judgement_row(event, file_name, offset)
            placeholders = ", ".join("?" * len(row))
            self.rows(f"INSERT OR IGNORE INTO judgements VALUES ({placeholders})", *row)
        elif isinstance(event, Thumb):
            self.rows(_KEEP_LATEST_THUMB, event.reply, event.time, event.choice)
        elif isinstance(event, Undo):
            self.rows("INSERT OR IGNORE INTO undone VALUES (?)", event.id)
            self.rows(f"{_UNSETTLE} WHERE subject IN (SELECT subject FROM judgements WHERE id = ?)", event.id)
        else:
            self.rows("INSERT INTO retractions VALUES (?, ?, ?)", event.labeller, event.time, event.kind)
            self.rows(_UNSETTLE)

    # Labellers.

    def names(self) -> LabellerNames:
        """Return the names under which judgements are stored."""
        return LabellerNames(self.column("SELECT DISTINCT labeller FROM judgements"))

    def retracted(self) -> set[str]:
        """Return the labellers who are retracted now."""
        return set(self.column("SELECT labeller FROM retracted"))

    def last_retraction_time(self, labeller: str) -> str | None:
        """Return when a labeller was last retracted or restored, or None if never."""
        return self._value("SELECT max(time) FROM retractions WHERE labeller = ?", labeller)

    # Finding judgements.

    def read(self, ids: Iterable[str]) -> Iterator[Judgement]:
        """Yield the judgements with these ids, read from the log. Raises `InputError` for an id that is not there."""
        for id_ in ids:
            places = self.rows("SELECT file, offset FROM judgements WHERE id = ?", id_)
            if not places:
                raise InputError(f"The judgement {id_} is not in {FOLDER}. In a clone, `dvc pull` fetches that folder.")
            file_name, offset = places[0]
            with (self.root / file_name).open("rb") as file:
                file.seek(offset)
                line = LINE.findall(file.readline())[0]
                yield Judgement.model_validate_json(line)

    def live_rows_on(self, subjects: Iterable[str]) -> list[Any]:
        """Return the rows of the live judgements on these subjects, oldest first."""
        query = "SELECT * FROM live WHERE subject IN (SELECT value FROM json_each(?)) ORDER BY time"
        return self.rows(query, json.dumps(list(subjects)))

    def is_live(self, id_: str) -> bool:
        """Return whether a judgement is live."""
        return bool(self.rows("SELECT 1 FROM live WHERE id = ?", id_))

    def live_pair_ids(self) -> list[str]:
        """Return the ids of the live judgements of pairs, oldest first."""
        return self.column("SELECT id FROM live WHERE kind = 'pair' ORDER BY time")

    def trainable_ids(self, choices: Sequence[str]) -> list[str]:
        """Return the sorted ids of the live judgements with one of these choices.

        The gate's pairs answer held-out prompts, so nothing learns from them, and they are left out.
        """
        return self.column(_TRAINABLE, json.dumps(list(choices)))

    def has_trainable(self, choices: Sequence[str]) -> bool:
        """Return whether `trainable_ids` would find any."""
        return bool(self.rows(f"{_TRAINABLE} LIMIT 1", json.dumps(list(choices))))

    def judged_prompts(self) -> set[str]:
        """Return the keys of the prompts that have a live judgement."""
        return set(self.column("SELECT DISTINCT prompt FROM live"))

    def live_verdicts(self, labeller: str, subject: str) -> dict[str, str]:
        """Return the verdict of each live judgement by this labeller on this subject, by its id."""
        query = "SELECT id, coalesce(verdict, choice) FROM live WHERE subject = ? AND +labeller = ?"
        return dict(self.rows(query, subject, labeller))

    def was_ever_given(self, labeller: str, subject: str, verdict: str) -> bool:
        """Return whether a labeller has given this verdict on this subject, even if it was undone since."""
        query = "SELECT 1 FROM judgements WHERE subject = ? AND +labeller = ? AND coalesce(verdict, choice) = ?"
        return bool(self.rows(query, subject, labeller, verdict))

    def last_choice_id(self, labeller: str) -> str | None:
        """Return the id of a labeller's latest live judgement of an asked pair, if there is one."""
        query = "SELECT id FROM live WHERE labeller = ? AND purpose IS NOT NULL ORDER BY time DESC LIMIT 1"
        return self._value(query, labeller)

    def subject_of_choice(self, labeller: str, id_: str) -> str | None:
        """Return the subject of a judgement, or None if this labeller has made no judgement with that id."""
        return self._value("SELECT subject FROM judgements WHERE id = ? AND labeller = ?", id_, labeller)

    # Thumbs.

    def thumbs(self) -> list[str]:
        """Return the live thumbs as a snapshot lists them, in the order of their replies' ids."""
        return self.column("SELECT choice || ':' || reply FROM live_thumbs ORDER BY reply")

    def with_thumbs(self, reply_ids: Sequence[str]) -> list[str]:
        """Return those of these replies that have a live thumb."""
        query = "SELECT reply FROM live_thumbs WHERE reply IN (SELECT value FROM json_each(?))"
        return self.column(query, json.dumps(list(reply_ids)))

    def count_thumbs(self) -> dict[str, int]:
        """Count the live thumbs, under the keys `good` and `bad`."""
        return {"good": 0, "bad": 0} | dict(self.rows("SELECT choice, count(*) FROM live_thumbs GROUP BY choice"))

    # Counting judgements.

    def count_live(self) -> int:
        """Count the live judgements."""
        return self._value("SELECT count(*) FROM live")

    def count_made_by(self, labeller: str) -> int:
        """Count a labeller's judgements, retracted or not, leaving out skips and those that were undone."""
        query = "SELECT count(*) FROM judgements WHERE labeller = ? AND id NOT IN undone AND choice != 'skip'"
        return self._value(query, labeller)

    def count_asked_pairs_judged_by(self, labeller: str) -> int:
        """Count the asked pairs that a labeller has judged."""
        query = """
            SELECT count(DISTINCT subject) FROM live
            WHERE labeller = ? AND choice != 'skip' AND +subject IN (SELECT subject FROM asked)
        """
        return self._value(query, labeller)

    def count_by_labeller(self, ids: Iterable[str], only_live: bool = False) -> dict[str, int]:
        """Count how many of these judgements each labeller has made. The result is sorted by name."""
        wanted = set(ids)
        table = "live" if only_live else "judgements"
        rows = self.rows(f"SELECT id, labeller FROM {table}")
        counts = Counter(labeller for id_, labeller in rows if id_ in wanted)
        return dict(sorted(counts.items()))

    def totals_by(self, group: Literal["labeller", "task"]) -> dict[str, Counter[str]]:
        """Return each labeller's or each task's totals over the live judgements, such as `pairs` and `ties`.

        A share has two totals. For example, the first answer won `first_preferred` times out of `first_preferred_of`.
        """
        totals: dict[str, Counter[str]] = {}
        for row in self.rows(_TOTALS.format(group=group)):
            values = dict(row)
            name = values.pop("name")
            totals[name] = Counter(values)

        for name, agreeing, compared in self.rows(_AGREEMENT.format(group=group)):
            # The first judgement may have arrived between the two queries.
            totals.setdefault(name, Counter()).update(agreement=agreeing, agreement_of=compared)
        return totals

    def count_reward_agreement(self, model: str) -> tuple[float, int]:
        """Return how often the reward agreed with labellers on random pairs of a model's answers, and of how many."""
        query = "SELECT total(reward_agrees), count(reward_agrees) FROM live WHERE purpose = 'random' AND model = ?"
        agreeing, compared = self.rows(query, model)[0]
        return agreeing, compared

    # The pairs that were asked. `pool.follow_batches` keeps these tables up to date.

    def batch_stamps(self) -> dict[str, str]:
        """Return the stamp that each batch's file had when it was indexed, by the batch's name."""
        return dict(self.rows("SELECT name, stamp FROM batches"))

    def add_batch(self, name: str, stamp: str, kind: BatchKind, model: str, pairs: Iterable[AskedPair]) -> None:
        """Index a batch and its pairs."""
        self.rows("INSERT INTO batches VALUES (?, ?, ?, ?)", name, stamp, kind, model)
        for position, pair in enumerate(pairs):
            self.rows("INSERT INTO asked VALUES (?, ?, ?, ?, ?, 0, ?)", name, position, *pair)

    def forget_batch(self, name: str) -> None:
        """Remove a batch and its pairs."""
        self.rows("DELETE FROM batches WHERE name = ?", name)
        self.rows("DELETE FROM asked WHERE batch = ?", name)

    def questions_as_json(self, subject: str, with_ended: bool) -> list[str]:
        """Return every question with this subject: those of a gate first, and then the newest first."""
        query = """
            SELECT question FROM asked JOIN batches ON name = batch
            WHERE subject = ? AND (kind != 'ended' OR ?) ORDER BY kind = 'training', batch DESC
        """
        return self.column(query, subject, with_ended)

    def is_offered(self, subject: str) -> bool:
        """Return whether a pair is on offer, whether or not it is settled."""
        return bool(self.rows(f"SELECT 1 FROM {_OFFERED} AND subject = ?", subject))

    def offered_prompts(self) -> dict[str, str]:
        """Return the key of the prompt of each pair on offer, by subject."""
        return dict(self.rows(f"SELECT subject, prompt FROM {_OFFERED}"))

    def unsettled_pairs(self) -> dict[str, int]:
        """Return how many labellers each unsettled pair on offer wants: the gate's pairs first, and then the oldest."""
        query = f"SELECT subject, wanted FROM {_OFFERED} AND is_settled = 0 ORDER BY kind != 'gate', batch, position"
        wanted: dict[str, int] = {}
        for subject, labellers in self.rows(query):
            wanted.setdefault(subject, labellers)
        return wanted

    def settle(self, subjects: list[str]) -> None:
        """Mark these pairs as settled."""
        statement = "UPDATE asked SET is_settled = 1 WHERE subject IN (SELECT value FROM json_each(?))"
        self.rows(statement, json.dumps(subjects))

    def count_settled(self) -> int:
        """Count the pairs that are marked as settled."""
        return self._value("SELECT count(DISTINCT subject) FROM asked WHERE is_settled = 1")


@contextmanager
def open_index(root: Path) -> Iterator[Index]:
    """Open the index, up to date with the log and with anything new in `data/raw/feedback`."""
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
    """Index the log and its copy without writing anything to the disk."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        index = Index(root, database)
        index.follow([log_folder(root), root / FOLDER])
        yield index
