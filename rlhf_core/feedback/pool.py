"""The pairs that are on offer, over all batches, and who has judged or skipped each."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from .index import Index
from .questions import Question, gate_questions, read_batches


@dataclass(frozen=True)
class Pool:
    """The pairs that are on offer. Each dictionary is by subject."""

    #: In the order in which they are offered.
    questions: dict[str, Question]
    #: The names of those who judged a pair.
    judges: dict[str, set[str]] = field(default_factory=dict)
    #: The names of those who skipped a pair, each with the id of their skip.
    skips: dict[str, dict[str, str]] = field(default_factory=dict)

    def missing(self, question: Question) -> int:
        """Count the people who have yet to judge a pair."""
        return question.wanted - len(self.judges.get(question.subject, ()))

    def open(self) -> list[Question]:
        """Return the pairs that lack a judgement or a second opinion. A skip is neither."""
        return [question for question in self.questions.values() if self.missing(question) > 0]

    def unseen(self) -> list[Question]:
        """Return the pairs that nobody has judged or skipped, and that can therefore be given to anyone."""
        return [each for each in self.open() if each.subject not in self.judges and each.subject not in self.skips]

    def was_seen_by(self, labeller: str, subject: str) -> bool:
        return labeller in self.judges.get(subject, ()) or labeller in self.skips.get(subject, ())

    def open_skips(self, labeller: str) -> list[str]:
        """Return the ids of this labeller's skips of pairs that are still open."""
        skips = (self.skips.get(question.subject, {}) for question in self.open())
        return [by_name[labeller] for by_name in skips if labeller in by_name]


def _ever_answered(index: Index, questions: list[Question]) -> set[str]:
    """Return the subjects on which someone has made a choice, even one that was taken back."""
    query = "SELECT subject FROM judgements WHERE subject IN (SELECT value FROM json_each(?))"
    return set(index.column(query, json.dumps([question.subject for question in questions])))


def read_pool(root: Path, index: Index) -> Pool:
    """Gather the gate's pairs, and then those of each batch, oldest first.

    Once another model answers, the pairs of the earlier one leave, except those that someone has begun on.
    """
    batches = read_batches(root)
    offered = list(gate_questions(root))
    for batch in batches:
        if batch.model == batches[-1].model:
            offered += batch.questions
        else:
            begun = _ever_answered(index, batch.questions)
            offered += [question for question in batch.questions if question.subject in begun]
    pool = Pool({})
    for question in offered:
        pool.questions.setdefault(question.subject, question)
    for row in index.on_subjects(pool.questions):
        if row["choice"] == "skip":
            pool.skips.setdefault(row["subject"], {})[row["labeller"]] = row["id"]
        else:
            pool.judges.setdefault(row["subject"], set()).add(row["labeller"])
    return pool
