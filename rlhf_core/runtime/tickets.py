"""The tickets of the jobs that share hardware, and the folder in which one machine's jobs post them."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, Protocol

from pydantic import BaseModel, ValidationError

from ..errors import InputError, first_line

#: Names another folder for this machine's queue. Only jobs that use the same folder wait for each other.
FOLDER_VARIABLE = "RLHF_QUEUE"
#: The same for every user, so it does not follow TMPDIR.
DEFAULT_FOLDER = "/tmp/rlhf-queue"

#: What a waiting job is short of.
Shortage = Literal["devices", "memory"]


class Grant(BaseModel, frozen=True):
    """What a job holds on one node."""

    node: str
    gpus: tuple[str, ...] = ()
    cores: float = 0.0
    host_bytes: int = 0
    #: The free memory of the node, and of each of its GPUs, when no job of the queue runs there.
    idle_host_bytes: int = 0
    idle_gpu_bytes: int | None = None


class Ticket(BaseModel, frozen=True):
    """A job's entry in the queue. It waits until it has `grants`."""

    format: Literal[1] = 1
    id: str
    #: Jobs are served in the order of their numbers.
    number: int = 0
    #: Names the job for people: its stage, workspace, user and process.
    job: str
    #: The devices that it could use. A later job that could use none of them does not have to wait behind it.
    candidates: frozenset[str] = frozenset()
    shortage: Shortage | None = None
    #: A waiting job counts this up, to show that it is not suspended.
    beat: int = 0
    grants: tuple[Grant, ...] = ()
    #: The bytes that `rlhf host` takes of each of its GPUs. It does not end, so no job waits for them.
    kept_gpus: dict[str, int] = {}


class Board(Protocol):
    """Where jobs post their tickets. A ticket goes when its process dies."""

    def post(self, ticket: Ticket) -> None:
        """Add or replace one of this process's tickets."""

    def remove(self, ticket: Ticket) -> None:
        """Take one of this process's tickets down, if it is there."""

    def tickets(self) -> list[Ticket]:
        """Return the tickets of all living jobs."""


def parse_ticket(stored: bytes) -> Ticket | None:
    """Read a ticket. Return None if it is damaged or has another format, so that it cannot stop other jobs."""
    try:
        return Ticket.model_validate_json(stored)
    except ValidationError:
        return None


class FolderBoard:
    """The board of one machine. Each ticket is a file, and its job holds the lock on a second file while it lives.

    No lock is ever waited for, so a suspended job cannot block the board.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)
        self._locks: dict[str, BinaryIO] = {}

    def post(self, ticket: Ticket) -> None:
        """Add or replace one of this process's tickets."""
        try:
            if ticket.id not in self._locks:
                self._make_folder()
                self._locks[ticket.id] = self._create(f"{ticket.id}.lock")
                fcntl.flock(self._locks[ticket.id], fcntl.LOCK_EX)
            with self._create(f"{ticket.id}.new") as file:
                file.write(ticket.model_dump_json().encode())
            (self.folder / f"{ticket.id}.new").replace(self.folder / f"{ticket.id}.json")
        except OSError as error:
            raise InputError(
                f"This machine's queue of jobs cannot be written in {self.folder} ({first_line(error)}). "
                f"Set {FOLDER_VARIABLE} to a local folder that all its jobs can write to."
            ) from None

    def remove(self, ticket: Ticket) -> None:
        """Take one of this process's tickets down, if it is there."""
        self._delete(ticket.id)
        if ticket.id in self._locks:
            self._locks.pop(ticket.id).close()

    def tickets(self) -> list[Ticket]:
        """Return the tickets of all living jobs, and delete those of dead ones."""
        tickets = []
        for path in self.folder.glob("*.json"):
            with suppress(OSError):  # its job has just left
                if not self._is_held(path.with_suffix(".lock")):
                    self._delete(path.stem)
                elif path.is_file():
                    tickets.append(parse_ticket(path.read_bytes()))
        return [ticket for ticket in tickets if ticket]

    def _make_folder(self) -> None:
        """Make the folder as /tmp is: anyone may add a file, and only its owner may change or delete it."""
        with suppress(FileExistsError):
            self.folder.mkdir(parents=True)
            self.folder.chmod(0o1777)

    def _create(self, name: str) -> BinaryIO:
        """Open a new file that every user can read. It is never one that someone else has put there."""
        file = (self.folder / name).open("xb")
        os.fchmod(file.fileno(), 0o644)
        return file

    def _delete(self, ticket_id: str) -> None:
        for suffix in ("json", "new", "lock"):
            with suppress(OSError):  # it is gone, or another user's
                (self.folder / f"{ticket_id}.{suffix}").unlink()

    @staticmethod
    def _is_held(lock: Path) -> bool:
        if not lock.is_file():
            return False
        with lock.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False
