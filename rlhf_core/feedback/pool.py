"""The pairs that are on offer, over all batches, and who has judged or skipped each."""

import json
from dataclasses import dataclass, field

from .asked_pairs import follow_batches
from .index import Index

#: Once another model answers, the pairs of the earlier one leave, except those that someone has begun on.
_OFFERED = """
    asked JOIN batches ON name = batch WHERE (
        kind = 'gate' OR kind = 'training' AND (
            model = (SELECT model FROM batches WHERE kind = 'training' ORDER BY name DESC LIMIT 1)
            OR subject IN (SELECT subject FROM judgements)
        )
    )
"""


@dataclass
class Pool:
    """The open pairs, which lack a judgement or a second opinion. A skip is neither. Each dictionary is by subject."""

    #: How many more people should judge a pair, in the order in which the pairs are offered.
    missing: dict[str, int] = field(default_factory=dict)
    #: The names of those who judged a pair.
    judges: dict[str, set[str]] = field(default_factory=dict)
    #: The names of those who skipped a pair, each with the id of their skip.
    skips: dict[str, dict[str, str]] = field(default_factory=dict)
    #: How many pairs are no longer open.
    settled: int = 0

    @property
    def total(self) -> int:
        return self.settled + len(self.missing)

    @property
    def judged(self) -> int:
        """Count the pairs that at least one person has judged."""
        return self.settled + sum(subject in self.judges for subject in self.missing)

    def unseen(self) -> list[str]:
        """Return the pairs that nobody has judged or skipped, and that can therefore be given to anyone."""
        return [subject for subject in self.missing if subject not in self.judges and subject not in self.skips]

    def was_seen_by(self, labeller: str, subject: str) -> bool:
        return labeller in self.judges.get(subject, ()) or labeller in self.skips.get(subject, ())

    def open_skips(self, labeller: str) -> list[str]:
        """Return the ids of this labeller's skips of pairs that are still open."""
        skips = (self.skips.get(subject, {}) for subject in self.missing)
        return [by_name[labeller] for by_name in skips if labeller in by_name]


def _unsettled(index: Index) -> dict[str, int]:
    """Return how many people each pair wants that is not known to have them: the gate's first, and then the oldest."""
    query = f"SELECT subject, wanted FROM {_OFFERED} AND is_settled = 0 ORDER BY kind != 'gate', batch, position"
    wanted: dict[str, int] = {}
    for subject, people in index.rows(query):
        wanted.setdefault(subject, people)
    return wanted


def read_pool(index: Index) -> Pool:
    """Gather the open pairs. Those that have all of their judgements are marked, so that the next look passes them."""
    follow_batches(index)
    pool = Pool()
    with index.transaction():
        wanted = _unsettled(index)
        for row in index.on_subjects(wanted):
            if row["choice"] == "skip":
                pool.skips.setdefault(row["subject"], {})[row["labeller"]] = row["id"]
            else:
                pool.judges.setdefault(row["subject"], set()).add(row["labeller"])
        settled = []
        for subject, people in wanted.items():
            if (missing := people - len(pool.judges.get(subject, ()))) > 0:
                pool.missing[subject] = missing
            else:
                settled.append(subject)
        marking = "UPDATE asked SET is_settled = 1 WHERE subject IN (SELECT value FROM json_each(?))"
        index.rows(marking, json.dumps(settled))
        (pool.settled,) = index.column("SELECT count(DISTINCT subject) FROM asked WHERE is_settled = 1")
    return pool


def is_offered(index: Index, subject: str) -> bool:
    """Whether a pair is still asked, be it open or settled."""
    follow_batches(index)
    return bool(index.rows(f"SELECT 1 FROM {_OFFERED} AND subject = ?", subject))


def offered_prompts(index: Index) -> dict[str, str]:
    """Return the key of the prompt of each pair that is still asked, by subject."""
    follow_batches(index)
    return dict(index.rows(f"SELECT subject, prompt FROM {_OFFERED}"))


def count_judged_by(index: Index, labeller: str) -> int:
    """Count the asked pairs that this person has judged."""
    query = """
        SELECT count(DISTINCT subject) FROM live
        WHERE labeller = ? AND choice != 'skip' AND +subject IN (SELECT subject FROM asked)
    """
    return int(index.column(query, labeller)[0])
