"""Handing out pairs to several people at once, and taking their choices. All that matters is read from the disk."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .events import Choice, Judgement, Undo, digest
from .index import Index, open_index
from .log import Appender
from .names import person_of
from .pool import Pool, read_pool
from .questions import Question, all_questions

#: How long a pair is kept for the person who was shown it.
LEASE_SECONDS = 600


def sides_for(labeller: str, question: Question) -> tuple[int, int]:
    """The answers on the left and on the right. It is a coin toss that is the same for any spelling of the name."""
    left = int(digest(person_of(labeller), question.subject), 16) % 2
    return left, 1 - left


@dataclass(frozen=True)
class Turn:
    """What one person sees next."""

    question: Question | None
    #: Over everyone: the pairs that have been judged, and all.
    done: int
    total: int
    #: How many of those this person has judged, and how many that they skipped are still open.
    own: int
    skipped: int
    #: The id of their last choice.
    last: str | None


class Desk:
    """The queue of pairs. Its methods take a labeller's name as it was typed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.log = Appender(root)
        self._lock = threading.Lock()
        #: By person: the subject on their screen, and until when.
        self._leases: dict[str, tuple[str, float]] = {}

    @contextmanager
    def _serving(self, typed: str) -> Iterator[tuple[Index, str]]:
        """Serve one person at a time. Yields the index, and the name under which their choices are stored."""
        with self._lock, open_index(self.root) as index:
            labeller = index.names().spelt(typed)
            if labeller in index.retracted():
                raise InputError(f"The judgements of {labeller} were retracted, so new ones would not be used.")
            yield index, labeller

    def _lease(self, labeller: str, subject: str) -> None:
        self._leases[person_of(labeller)] = (subject, time.monotonic() + LEASE_SECONDS)

    def _pick(self, labeller: str, pool: Pool) -> Question | None:
        """Pick the pair that this person has on screen, or the first that no one else has, or else any open one."""
        leased = {name: subject for name, (subject, until) in self._leases.items() if until > time.monotonic()}
        own = leased.pop(person_of(labeller), "")
        if own in pool.questions and not pool.was_seen_by(labeller, own):
            return pool.questions[own]
        others = list(leased.values())
        wanting = [each for each in pool.open() if not pool.was_seen_by(labeller, each.subject)]
        free = (each for each in wanting if others.count(each.subject) < pool.missing(each))
        return next(free, None) or next(iter(wanting), None)

    def next_turn(self, typed: str) -> Turn:
        """Return this person's next pair, and keep it for them."""
        with self._serving(typed) as (index, labeller):
            pool = read_pool(self.root, index)
            question = self._pick(labeller, pool)
            self._lease(labeller, question.subject if question else "")
            query = "SELECT id FROM live WHERE labeller = ? AND purpose IS NOT NULL ORDER BY time DESC LIMIT 1"
            return Turn(
                question=question,
                done=len(pool.judges),
                total=len(pool.questions),
                own=sum(labeller in names for names in pool.judges.values()),
                skipped=len(pool.open_skips(labeller)),
                last=next(iter(index.column(query, labeller)), None),
            )

    def _as_shown(self, subject: str, screen: str) -> tuple[Question, tuple[int, int]]:
        """Find a pair, and the order that it was shown in. New batches may have come while the person was reading."""
        for question in all_questions(self.root):
            if question.subject != subject:
                continue
            for order in ((0, 1), (1, 0)):
                if question.screen(order) == screen:
                    return question, order
        raise InputError("That pair is no longer asked, so your choice was not stored.")

    def choose(self, typed: str, subject: str, choice: Choice, screen: str, comment: str | None = None) -> None:
        """Store a choice on what `Question.screen` calls `screen`. One that is sent twice counts once.

        A choice takes the place of the person's skip. Raises `InputError` if they have made another one.
        """
        with self._serving(typed) as (index, labeller):
            question, order = self._as_shown(subject, screen)
            new = question.judgement(uuid.uuid4().hex[:20], labeller, order, choice, comment)
            ids = [row["id"] for row in index.on_subjects([subject]) if row["labeller"] == labeller]
            earlier = list(index.read(ids))
            if any(each.verdict == new.verdict and comment in (None, each.comment) for each in earlier):
                return
            if any(each.choice != "skip" for each in earlier):
                raise InputError(
                    f"This choice was not stored, because {labeller} has already judged that pair, perhaps on another "
                    "device. The first choice stands until it is undone. If you are two people, use two names."
                )
            self.log.append(new)
            for skip in earlier:
                self.log.append(Undo(labeller=labeller, id=skip.id))

    def undo(self, typed: str, id_: str) -> Judgement:
        """Take back one of this person's choices, and show them its pair again. Returns that choice."""
        with self._serving(typed) as (index, labeller):
            subjects = index.column("SELECT subject FROM judgements WHERE id = ? AND labeller = ?", id_, labeller)
            if not subjects:
                raise InputError("That choice is not one of yours, so it was not taken back.")
            if subjects[0] not in read_pool(self.root, index).questions:
                raise InputError("The pair of your last choice is no longer asked, so that choice stands.")
            if index.rows("SELECT 1 FROM live WHERE id = ?", id_):
                self.log.append(Undo(labeller=labeller, id=id_))
            self._lease(labeller, subjects[0])
            return next(index.read([id_]))

    def unskip(self, typed: str) -> None:
        """Offer this person the open pairs again that they have skipped."""
        with self._serving(typed) as (index, labeller):
            for id_ in read_pool(self.root, index).open_skips(labeller):
                self.log.append(Undo(labeller=labeller, id=id_))
