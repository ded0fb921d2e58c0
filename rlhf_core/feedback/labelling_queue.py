"""The labelling queue: hands out pairs to several labellers at once, and stores their choices.

Only the leases are kept in memory. Everything else is read from the disk, so a restart loses nothing.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .events import Choice, Judgement, Undo, digest
from .index import Index, open_index
from .log import Appender
from .names import person_key
from .pool import PairPool, follow_batches, is_offered, questions_on, read_pool
from .questions import Question

#: How long a pair is reserved for the labeller who was shown it.
LEASE_SECONDS = 600


def sides_for(labeller: str, question: Question) -> tuple[int, int]:
    """Return the indices of the answers that a labeller sees on the left and on the right.

    It is a coin toss, which comes out the same every time and for any spelling of the name.
    """
    left = int(digest(person_key(labeller), question.subject), 16) % 2
    return left, 1 - left


def _choice_ids(index: Index, labeller: str, subject: str) -> list[str]:
    """Return the ids of a labeller's live choices on a pair."""
    return [row["id"] for row in index.live_rows_on([subject]) if row["labeller"] == labeller]


def _find_shown_pair(index: Index, subject: str, screen: str) -> tuple[Question, tuple[int, int]]:
    """Find the question that a labeller was shown, and the order of its answers on their screen."""
    follow_batches(index)  # new batches may have come while the labeller was reading
    for question in questions_on(index, subject):
        for order in ((0, 1), (1, 0)):
            if question.screen(order) == screen:
                return question, order
    raise InputError("That pair is no longer asked, so your choice was not stored.")


@dataclass(frozen=True)
class NextPair:
    """What one labeller sees next: a pair, if any is open to them, and the progress so far."""

    question: Question | None
    #: How many pairs anyone has judged, and how many there are.
    done: int
    total: int
    judged_by_labeller: int
    #: How many of the pairs that this labeller has skipped are still open.
    skipped: int
    last_choice_id: str | None


@dataclass(frozen=True)
class _Lease:
    """The pair on a labeller's screen, and the `time.monotonic` until which it is reserved for them."""

    subject: str
    until: float


class LabellingQueue:
    """The queue of pairs to judge. Its methods take a labeller's name as it was typed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.log = Appender(root)
        self._lock = threading.Lock()
        self._leases: dict[str, _Lease] = {}

    @contextmanager
    def _serving(self, typed_name: str) -> Iterator[tuple[Index, str]]:
        """Serve one labeller at a time. Yields the index, and the name under which their choices are stored."""
        with self._lock, open_index(self.root) as index:
            labeller = index.names().resolve(typed_name)
            if labeller in index.retracted():
                raise InputError(f"The judgements of {labeller} were retracted, so new ones would not be used.")
            yield index, labeller

    def _lease(self, labeller: str, subject: str) -> None:
        self._leases[person_key(labeller)] = _Lease(subject, time.monotonic() + LEASE_SECONDS)

    def _pick_subject(self, index: Index, labeller: str, pool: PairPool) -> str | None:
        """Pick the pair on this labeller's screen, or else the first that others do not cover, or else any open one."""
        now = time.monotonic()
        on_screen = {person: lease.subject for person, lease in self._leases.items() if lease.until > now}

        current = on_screen.pop(person_key(labeller), None)
        if current and is_offered(index, current) and not _choice_ids(index, labeller, current):
            return current

        leases_of_others = Counter(on_screen.values())
        candidates = [subject for subject in pool.missing if not pool.was_seen_by(labeller, subject)]
        for subject in candidates:
            if leases_of_others[subject] < pool.missing[subject]:
                return subject
        return candidates[0] if candidates else None

    def next_pair(self, typed_name: str) -> NextPair:
        """Return a labeller's next pair, and reserve it for them."""
        with self._serving(typed_name) as (index, labeller):
            pool = read_pool(index)
            subject = self._pick_subject(index, labeller, pool)
            if subject is None:
                self._leases.pop(person_key(labeller), None)
                questions = []
            else:
                self._lease(labeller, subject)
                questions = questions_on(index, subject)

            return NextPair(
                question=questions[0] if questions else None,
                done=pool.judged,
                total=pool.total,
                judged_by_labeller=index.count_asked_pairs_judged_by(labeller),
                skipped=len(pool.open_skips(labeller)),
                last_choice_id=index.last_choice_id(labeller),
            )

    def choose(self, typed_name: str, subject: str, choice: Choice, screen: str, comment: str | None = None) -> None:
        """Store a labeller's choice. `screen` is the result of `Question.screen` for the pair as they saw it.

        A choice that is sent twice counts once, and a choice replaces the labeller's skip of that pair. Raises
        `InputError` if they have already made a different choice.
        """
        with self._serving(typed_name) as (index, labeller):
            question, order = _find_shown_pair(index, subject, screen)
            judgement = question.judgement(uuid.uuid4().hex[:20], labeller, order, choice, comment)
            earlier_choices = list(index.read(_choice_ids(index, labeller, subject)))

            for earlier in earlier_choices:
                if earlier.verdict == judgement.verdict and comment in (None, earlier.comment):
                    return
            if any(earlier.choice != "skip" for earlier in earlier_choices):
                raise InputError(
                    f"This choice was not stored, because {labeller} has already judged that pair, perhaps on another "
                    "device. The first choice stands until it is undone. If you are two people, use two names."
                )

            self.log.append(judgement)
            for skip in earlier_choices:
                self.log.append(Undo(labeller=labeller, id=skip.id))

    def undo(self, typed_name: str, id_: str) -> Judgement:
        """Take back one of a labeller's choices, so that they see its pair next. Returns that choice."""
        with self._serving(typed_name) as (index, labeller):
            subject = index.subject_of_choice(labeller, id_)
            if subject is None:
                raise InputError("That choice is not one of yours, so it was not taken back.")
            if not is_offered(index, subject):
                raise InputError("The pair of your last choice is no longer asked, so that choice stands.")

            if index.is_live(id_):
                self.log.append(Undo(labeller=labeller, id=id_))
            self._lease(labeller, subject)
            return next(index.read([id_]))

    def unskip(self, typed_name: str) -> None:
        """Undo a labeller's skips of open pairs, so that they are offered those pairs again."""
        with self._serving(typed_name) as (index, labeller):
            for id_ in read_pool(index).open_skips(labeller):
                self.log.append(Undo(labeller=labeller, id=id_))
