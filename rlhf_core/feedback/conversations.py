"""The store of the conversations that `rlhf host --record` has answered.

It lies beside the log of judgements inside `.git`, where no commit can reach it, and only its owner can read it.

- `messages.jsonl` has each distinct message once, however many requests repeat it. Erasing blanks a line in place.
- `index.sqlite` has no text. A *turn* is a message after a parent turn, so a request that resends a history adds only
  its new turns. The first turn of every conversation is its list of tools.

A line counts once the index's transaction has committed. What a kill leaves beyond that is cut off by the next write.
Users' names and prompts appear in the index only as hashes, which are keyed with the store's own secret.
"""

import hashlib
import json
import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..datasets.rows import Message, Tools
from ..errors import RunError, require_format
from .events import now
from .log import log_folder

FORMAT = 1
INDEX_FILE = "index.sqlite"
MESSAGES_FILE = "messages.jsonl"
#: Rows that one query reads. The host cannot write while a query runs.
PAGE_ROWS = 4096

_TABLES = (
    "CREATE TABLE store (secret, messages_end)",
    "CREATE TABLE messages (id INTEGER PRIMARY KEY, hash UNIQUE, start, size)",
    "CREATE TABLE turns (id INTEGER PRIMARY KEY, hash UNIQUE, parent INTEGER, message INTEGER, user)",
    "CREATE INDEX turns_by_message ON turns (message)",
    "CREATE INDEX turns_by_user ON turns (user)",
    "CREATE TABLE replies (number INTEGER PRIMARY KEY, id UNIQUE, time, model, user, prompt, turn, was_cut)",
    "CREATE INDEX replies_by_user ON replies (user)",
    "CREATE TABLE retracted (user PRIMARY KEY)",
    "CREATE TABLE uses (user, batch, PRIMARY KEY (user, batch)) WITHOUT ROWID",
)

#: The places of a turn's message and of all before it, the first one first.
_PATH = """
    WITH RECURSIVE path (parent, message, depth) AS (
        SELECT parent, message, 0 FROM turns WHERE id = ?
        UNION ALL
        SELECT turns.parent, turns.message, depth + 1 FROM turns JOIN path ON turns.id = path.parent
    )
    SELECT start, size FROM path JOIN messages ON messages.id = path.message ORDER BY depth DESC
"""

_MESSAGES_OF_ONE_USER_ALONE = """
    SELECT id, start, size FROM messages
    WHERE id IN (SELECT message FROM turns WHERE user = ?1)
    AND NOT EXISTS (SELECT 1 FROM turns WHERE message = messages.id AND +user IS NOT ?1)
"""

#: A user's replies stop counting as soon as they are retracted, even if the erasing is then interrupted.
_IS_KEPT = "NOT EXISTS (SELECT 1 FROM retracted WHERE retracted.user = replies.user)"


@dataclass(frozen=True)
class Conversation:
    """A request's messages and tools, with the model's reply to them."""

    prompt: list[Message]
    tools: Tools
    reply: Message
    #: Whether a token limit or a stop string ended the reply, and not the model.
    was_cut: bool = False


@dataclass(frozen=True)
class Recording:
    """A conversation that is to be stored."""

    reply_id: str
    model: str
    user: str | None
    conversation: Conversation


class StoredReply(NamedTuple):
    """A reply's entry in the index."""

    id: str
    #: The hash of the user's name, or None if the request named nobody.
    user: bytes | None
    #: The hash of the request's messages and tools. It is the same for all users.
    prompt_id: str


def store_folder(root: Path) -> Path:
    """Return the folder of a workspace's recorded conversations."""
    return log_folder(root).with_name("recorded")


def _line_of(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"  # UTF-8 cannot hold a lone surrogate


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


class Conversations:
    """An open store. Get one from `open_conversations`."""

    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self.database = database
        database.execute("PRAGMA secure_delete = ON")
        if not self._value("PRAGMA user_version"):
            self._create_tables()
        require_format(folder, self._value("PRAGMA user_version"), FORMAT)
        self._secret: bytes = self._value("SELECT secret FROM store")

    def _rows(self, query: str, *values: Any) -> list[Any]:
        return self.database.execute(query, values).fetchall()

    def _value(self, query: str, *values: Any) -> Any:
        """Run a statement, and return its first value, or None if it has no rows."""
        rows = self._rows(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        with self.database:
            self._rows(f"BEGIN {kind}")
            yield

    def _create_tables(self) -> None:
        with self._transaction("EXCLUSIVE"):
            if self._value("PRAGMA user_version"):  # another process was quicker
                return
            for statement in _TABLES:
                self._rows(statement)
            self._rows("INSERT INTO store VALUES (?, 0)", secrets.token_bytes(32))
            self._rows(f"PRAGMA user_version = {FORMAT}")

    def _hash(self, content: bytes) -> bytes:
        return hashlib.blake2b(content, key=self._secret, digest_size=16).digest()

    def _user_hash(self, user: str) -> bytes:
        return self._hash(user.encode(errors="surrogatepass"))

    @contextmanager
    def _changing_messages(self, transaction: str) -> Iterator[BinaryIO]:
        """Open the messages at their committed end, in a transaction that commits once they are on the disk."""
        with self._transaction(transaction), (self.folder / MESSAGES_FILE).open("r+b") as file:
            file.seek(self._value("SELECT messages_end FROM store"))
            file.truncate()
            yield file
            _sync(file)
            self._rows("UPDATE store SET messages_end = ?", file.seek(0, os.SEEK_END))

    # Writing.

    def add(self, recordings: Iterable[Recording]) -> None:
        """Store all of these recordings, or none. Those of a retracted user are left out."""
        with self._changing_messages("IMMEDIATE") as file:
            for recording in recordings:
                if not (recording.user and self.is_retracted(recording.user)):
                    self._add_recording(file, recording)

    def _add_recording(self, file: BinaryIO, recording: Recording) -> None:
        conversation = recording.conversation
        user = None
        if recording.user:
            user = self._user_hash(recording.user)
        lines = [_line_of(value) for value in (conversation.tools or None, *conversation.prompt, conversation.reply)]
        line_hashes = [self._hash(line) for line in lines]

        turn = None
        turn_hash = user or b""
        for line, line_hash in zip(lines, line_hashes, strict=True):
            parent = turn
            turn_hash = self._hash(turn_hash + line_hash)
            turn = self._value("SELECT id FROM turns WHERE hash = ?", turn_hash)
            if turn is None:
                message = self._add_message(file, line, line_hash)
                turn = self._insert("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?)", turn_hash, parent, message, user)

        prompt_id = self._hash(b"".join(line_hashes[:-1])).hex()[:16]
        row = (recording.reply_id, now(), recording.model, user, prompt_id, turn, conversation.was_cut)
        self._rows("INSERT OR IGNORE INTO replies VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", *row)

    def _insert(self, statement: str, *values: Any) -> int | None:
        return self.database.execute(statement, values).lastrowid

    def _add_message(self, file: BinaryIO, line: bytes, line_hash: bytes) -> int | None:
        """Append a message unless it is stored already, and return its id."""
        known = self._value("SELECT id FROM messages WHERE hash = ?", line_hash)
        if known is not None:
            return known
        start = file.tell()
        file.write(line)
        return self._insert("INSERT INTO messages VALUES (NULL, ?, ?, ?)", line_hash, start, len(line))

    # Reading.

    def count(self) -> int:
        """Count the stored replies."""
        return self._value("SELECT count(*) FROM replies")

    def entry(self, reply_id: str) -> StoredReply | None:
        """Return a reply's entry, or None if it was never stored or has been retracted."""
        rows = self._rows(f"SELECT id, user, prompt FROM replies WHERE id = ? AND {_IS_KEPT}", reply_id)
        return StoredReply(*rows[0]) if rows else None

    def kept(self, reply_ids: Sequence[str]) -> Iterator[str]:
        """Yield those of these replies that are stored and not retracted, in order."""
        query = f"SELECT id FROM replies WHERE id IN (SELECT value FROM json_each(?)) AND {_IS_KEPT}"
        for start in range(0, len(reply_ids), PAGE_ROWS):
            page = reply_ids[start : start + PAGE_ROWS]
            found = {reply_id for (reply_id,) in self._rows(query, json.dumps(page))}
            yield from (reply_id for reply_id in page if reply_id in found)

    def newest_first(self) -> Iterator[StoredReply]:
        """Yield the entry of every reply."""
        query = f"SELECT number, id, user, prompt FROM replies WHERE number < ? AND {_IS_KEPT} ORDER BY number DESC"
        before = 2**63 - 1
        while page := self._rows(f"{query} LIMIT {PAGE_ROWS}", before):
            before = page[-1][0]
            yield from (StoredReply(*row[1:]) for row in page)

    def read(self, reply_id: str) -> Conversation | None:
        """Return the conversation that ends with a reply, or None if it was never stored or has been retracted."""
        with self._transaction("DEFERRED"):
            rows = self._rows(f"SELECT turn, was_cut FROM replies WHERE id = ? AND {_IS_KEPT}", reply_id)
            if not rows:
                return None
            turn, was_cut = rows[0]
            with (self.folder / MESSAGES_FILE).open("rb") as file:
                lines = [os.pread(file.fileno(), size, start) for start, size in self._rows(_PATH, turn)]

        try:
            tools, *prompt, reply = [json.loads(line) for line in lines]
        except ValueError:  # it repeats a message that an interrupted retraction had blanked
            return None
        return Conversation(prompt, tools, reply, bool(was_cut))

    # What has learnt from whom. A *batch* names the replies that one stage read, and is in that stage's record.

    def note_use(self, batch: str, users: Iterable[bytes]) -> None:
        """Remember whose conversations a batch holds. The users are given by their hashes."""
        with self._transaction("IMMEDIATE"):
            self.database.executemany("INSERT OR IGNORE INTO uses VALUES (?, ?)", ((user, batch) for user in users))

    def batches_of(self, user: str) -> set[str]:
        """Return the batches that have held any of a user's conversations. They outlast a retraction."""
        return {batch for (batch,) in self._rows("SELECT batch FROM uses WHERE user = ?", self._user_hash(user))}

    def retracted_batches(self) -> set[str]:
        """Return the batches that have held a conversation of any user who is retracted now."""
        return {batch for (batch,) in self._rows("SELECT DISTINCT batch FROM uses WHERE user IN retracted")}

    # Retracting.

    def reply_ids_of(self, user: str) -> list[str]:
        """Return the ids of the stored replies to a user."""
        return [reply_id for (reply_id,) in self._rows("SELECT id FROM replies WHERE user = ?", self._user_hash(user))]

    def is_retracted(self, user: str) -> bool:
        """Return whether a user's conversations are refused."""
        return bool(self._value("SELECT 1 FROM retracted WHERE user = ?", self._user_hash(user)))

    def refuse(self, user: str) -> None:
        """Take a user's conversations out of use, and store no more of them."""
        self._rows("INSERT OR IGNORE INTO retracted VALUES (?)", self._user_hash(user))

    def accept(self, user: str) -> None:
        """Store a user's new conversations again."""
        self._rows("DELETE FROM retracted WHERE user = ?", self._user_hash(user))

    def erase(self, user: str) -> None:
        """Erase a user's conversations. A message that someone else has sent too, such as a system prompt, stays."""
        user_hash = self._user_hash(user)
        with self._changing_messages("EXCLUSIVE") as file:
            for message, start, size in self._rows(_MESSAGES_OF_ONE_USER_ALONE, user_hash):
                file.seek(start)
                file.write(b" " * (size - 1))
                self._rows("DELETE FROM messages WHERE id = ?", message)
            self._rows("DELETE FROM turns WHERE user = ?", user_hash)
            self._rows("DELETE FROM replies WHERE user = ?", user_hash)


def _create_files(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for name in (MESSAGES_FILE, INDEX_FILE):
        if not (folder / name).exists():
            (folder / name).touch(mode=0o600)


@contextmanager
def open_conversations(root: Path, create: bool = False) -> Iterator[Conversations]:
    """Open a workspace's store. Without `create`, one that does not exist is read as empty."""
    folder = store_folder(root)
    try:
        if create:
            _create_files(folder)
        path: Path | str = folder / INDEX_FILE
        if not Path(path).exists():
            path = ":memory:"
        with closing(sqlite3.connect(path, timeout=600, isolation_level=None)) as database:
            yield Conversations(folder, database)
    except (sqlite3.DatabaseError, OSError) as error:
        raise RunError(f"The recorded conversations in {folder} cannot be used ({error}).") from None
