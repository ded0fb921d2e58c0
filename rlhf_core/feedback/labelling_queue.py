"""Handing out pairs to several people at once, and taking their choices. All that matters is read from the disk."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .asked_pairs import follow_batches, questions_on
from .events import Choice, Judgement, Undo, digest
from .index import Index, open_index
from .log import Appender
from .names import person_of
from .pool import Pool, count_judged_by, is_offered, read_pool
from .questions import Question

#: How long a pair is kept for the person who was shown it.
LEASE_SECONDS = 600


def sides_for(labeller: str, question: Question) -> tuple[int, int]:
    """The answers on the left and on the right. It is a coin toss that is the same for any spelling of the name."""
    left = int(digest(person_of(labeller), question.subject), 16) % 2
    return left, 1 - left


def _choices_of(index: Index, labeller: str, subject: str) -> list[str]:
    """Return the ids of this person's standing choices on a pair."""
    return [row["id"] for row in index.on_subjects([subject]) if row["labeller"] == labeller]


def _as_shown(index: Index, subject: str, screen: str) -> tuple[Question, tuple[int, int]]:
    """Find a pair, and the order that it was shown in. New batches may have come while the person was reading."""
    follow_batches(index)
    for question in questions_on(index, subject):
        for order in ((0, 1), (1, 0)):
            if question.screen(order) == screen:
                return question, order
    raise InputError("That pair is no longer asked, so your choice was not stored.")


@dataclass(frozen=True)
class NextPair:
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


class LabellingQueue:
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

    def _pick(self, index: Index, labeller: str, pool: Pool) -> str | None:
        """Pick the pair that this person has on screen, or the first that no one else has, or else any open one."""
        leased = {name: subject for name, (subject, until) in self._leases.items() if until > time.monotonic()}
        own = leased.pop(person_of(labeller), "")
        if is_offered(index, own) and not _choices_of(index, labeller, own):
            return own
        others = list(leased.values())
        wanting = [subject for subject in pool.missing if not pool.was_seen_by(labeller, subject)]
        free = (subject for subject in wanting if others.count(subject) < pool.missing[subject])
        return next(free, None) or next(iter(wanting), None)

    def next_turn(self, typed: str) -> NextPair:
        """Return this person's next pair, and keep it for them."""
        with self._serving(typed) as (index, labeller):
            pool = read_pool(index)
            subject = self._pick(index, labeller, pool) or ""
            self._lease(labeller, subject)
            query = "SELECT id FROM live WHERE labeller = ? AND purpose IS NOT NULL ORDER BY time DESC LIMIT 1"
            return NextPair(
                question=next(iter(questions_on(index, subject)), None),
                done=pool.judged,
                total=pool.total,
                own=count_judged_by(index, labeller),
                skipped=len(pool.open_skips(labeller)),
                last=next(iter(index.column(query, labeller)), None),
            )

    def choose(self, typed: str, subject: str, choice: Choice, screen: str, comment: str | None = None) -> None:
        """Store a choice on what `Question.screen` calls `screen`. One that is sent twice counts once.

        A choice takes the place of the person's skip. Raises `InputError` if they have made another one.
        """
        with self._serving(typed) as (index, labeller):
            question, order = _as_shown(index, subject, screen)
            new = question.judgement(uuid.uuid4().hex[:20], labeller, order, choice, comment)
            earlier = list(index.read(_choices_of(index, labeller, subject)))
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
            if not is_offered(index, subjects[0]):
                raise InputError("The pair of your last choice is no longer asked, so that choice stands.")
            if index.rows("SELECT 1 FROM live WHERE id = ?", id_):
                self.log.append(Undo(labeller=labeller, id=id_))
            self._lease(labeller, subjects[0])
            return next(index.read([id_]))

    def unskip(self, typed: str) -> None:
        """Offer this person the open pairs again that they have skipped."""
        with self._serving(typed) as (index, labeller):
            for id_ in read_pool(index).open_skips(labeller):
                self.log.append(Undo(labeller=labeller, id=id_))
