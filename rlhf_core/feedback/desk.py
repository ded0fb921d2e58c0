"""Handing out pairs to several people at once, and taking their choices. All that matters is read from the disk."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .events import Choice, Undo, digest
from .index import Index, open_index
from .log import Appender
from .questions import Question, questions_of

#: How long a pair is kept for the person who was shown it.
LEASE_SECONDS = 600


def sides_for(labeller: str, question: Question) -> tuple[int, int]:
    """The answers on the left and on the right. It is a coin toss that a restart repeats."""
    left = int(digest(labeller, question.subject), 16) % 2
    return left, 1 - left


@dataclass(frozen=True)
class Turn:
    """What one person sees next."""

    question: Question | None
    #: Over everyone: the pairs that have been judged, and all.
    done: int
    total: int
    #: This person's judgements of those pairs, and the last choice that they can take back.
    own: int
    last: str | None


class Desk:
    def __init__(self, root: Path) -> None:
        self.root, self.log = root, Appender(root)
        self._lock = threading.Lock()
        #: By labeller: the subject on their screen, and until when.
        self._leases: dict[str, tuple[str, float]] = {}

    @contextmanager
    def _serving(self, labeller: str) -> Iterator[Index]:
        with self._lock, open_index(self.root) as index:
            if labeller in index.retracted():
                raise InputError(f"The judgements of {labeller} were retracted, so new ones would not be used.")
            yield index

    def name_of(self, typed: str) -> str:
        """The name under which this person's choices are stored."""
        with self._lock, open_index(self.root) as index:
            return index.names().spelt(typed)

    def _pick(
        self, labeller: str, questions: list[Question], judges: dict[str, set[str]], skipped: set[str]
    ) -> Question | None:
        """Pick the pair that this person has on screen, or the first that no one else has, or else any open one."""
        seen = skipped | {subject for subject, names in judges.items() if labeller in names}
        unseen = [question for question in questions if question.subject not in seen]
        leased = {name: subject for name, (subject, until) in self._leases.items() if until > time.monotonic()}
        own, others = leased.pop(labeller, None), list(leased.values())
        wanting = [each for each in unseen if len(judges[each.subject]) < each.wanted]
        free = (each for each in wanting if len(judges[each.subject]) + others.count(each.subject) < each.wanted)
        on_screen = next((each for each in unseen if each.subject == own), None)
        return on_screen or next(free, None) or next(iter(wanting), None)

    def next_turn(self, labeller: str) -> Turn:
        with self._serving(labeller) as index:
            questions = questions_of(self.root)
            rows = index.on_subjects(questions)
            own = [row for row in rows if row["labeller"] == labeller]
            judges = defaultdict(set)
            for row in rows:
                if row["choice"] != "skip":
                    judges[row["subject"]].add(row["labeller"])
            done = len(judges)
            skipped = {row["subject"] for row in own if row["choice"] == "skip"}
            question = self._pick(labeller, list(questions.values()), judges, skipped)
            self._leases[labeller] = (question.subject if question else "", time.monotonic() + LEASE_SECONDS)
            return Turn(question, done, len(questions), len(own) - len(skipped), own[-1]["id"] if own else None)

    def choose(self, labeller: str, subject: str, choice: Choice) -> None:
        """Store a choice. A second one on the same pair is taken for a request that was sent again."""
        with self._serving(labeller) as index:
            if any(row["labeller"] == labeller for row in index.on_subjects([subject])):
                return
            # A new batch may have come while the person was reading.
            question = questions_of(self.root).get(subject) or questions_of(self.root, batches=None).get(subject)
            if question is None:
                raise InputError("That pair is no longer asked, so the choice was not stored.")
            self.log.append(question.judgement(uuid.uuid4().hex[:20], labeller, sides_for(labeller, question), choice))

    def undo(self, labeller: str, id_: str) -> None:
        """Take back one of this person's choices, and show them its pair again."""
        with self._serving(labeller) as index:
            for subject in index.column("SELECT subject FROM live WHERE id = ? AND labeller = ?", id_, labeller):
                self.log.append(Undo(labeller=labeller, id=id_))
                self._leases[labeller] = (subject, time.monotonic() + LEASE_SECONDS)
