"""The pairs on offer to labellers, over all batches, and who has judged or skipped each.

Every pair that was ever asked is copied into the index, so that it is found without reading its batch.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .index import AskedPair, BatchKind, Index, stamp_of
from .questions import ENDED_VERDICTS, VERDICT, Question, batch_files, read_batch


@dataclass(frozen=True)
class _BatchFile:
    """A batch's file as it is on the disk now."""

    path: Path
    kind: BatchKind
    stamp: str


def _batches_on_disk(root: Path) -> dict[str, _BatchFile]:
    """Return the file of each batch, by the batch's name in the index."""
    kinds: dict[Path, BatchKind] = {root / VERDICT: "gate"}
    for path in batch_files(root):
        kinds[path] = "training"
    for path in (root / ENDED_VERDICTS).glob("*.json"):
        kinds[path] = "ended"

    files = {}
    for path, kind in kinds.items():
        with suppress(FileNotFoundError):
            stamp = str(tuple(stamp_of(path)))
            files[f"{path.parent.name}/{path.name}"] = _BatchFile(path, kind, stamp)
    return files


def _index_batch(index: Index, name: str, file: _BatchFile) -> None:
    batch = read_batch(file.path)
    if batch is None:  # it has been moved or deleted meanwhile
        return
    pairs = (
        AskedPair(question.subject, question.prompt_key, question.wanted, question.model_dump_json())
        for question in batch.questions
    )
    index.add_batch(name, file.stamp, file.kind, batch.model, pairs)


def follow_batches(index: Index) -> None:
    """Bring the index up to date with the files of the batches."""
    with index.transaction():
        files = _batches_on_disk(index.root)
        indexed_stamps = index.batch_stamps()

        for name, stamp in indexed_stamps.items():
            if name not in files or files[name].stamp != stamp:
                index.forget_batch(name)

        for name, file in files.items():
            if indexed_stamps.get(name) != file.stamp:
                _index_batch(index, name, file)


def questions_on(index: Index, subject: str, with_ended: bool = False) -> list[Question]:
    """Return every question with this subject: those of a gate first, and then the newest first.

    `with_ended` includes the questions of the gates of rounds that have ended.
    """
    return [Question.model_validate_json(text) for text in index.questions_as_json(subject, with_ended)]


def is_offered(index: Index, subject: str) -> bool:
    """Return whether a pair is still on offer, whether it is open or settled."""
    follow_batches(index)
    return index.is_offered(subject)


def offered_prompts(index: Index) -> dict[str, str]:
    """Return the key of the prompt of each pair that is still on offer, by subject."""
    follow_batches(index)
    return index.offered_prompts()


@dataclass
class PairPool:
    """The open pairs, which still need a first judgement or a second opinion. A skip counts as neither.

    The key of each dictionary is the pair's subject.
    """

    #: How many more labellers should judge each open pair, in the order in which the pairs are offered.
    missing: dict[str, int] = field(default_factory=dict)
    #: The labellers who have judged each pair.
    judged_by: dict[str, set[str]] = field(default_factory=dict)
    #: The labellers who have skipped each pair, each with the id of their skip.
    skips: dict[str, dict[str, str]] = field(default_factory=dict)
    #: How many pairs are no longer open.
    settled: int = 0

    @property
    def total(self) -> int:
        """The number of pairs, open or settled."""
        return self.settled + len(self.missing)

    @property
    def judged(self) -> int:
        """The number of pairs that at least one labeller has judged."""
        partly_judged = self.missing.keys() & self.judged_by.keys()
        return self.settled + len(partly_judged)

    def unseen(self) -> list[str]:
        """Return the pairs that nobody has judged or skipped, which can therefore be given to anyone."""
        return [subject for subject in self.missing if subject not in self.judged_by and subject not in self.skips]

    def was_seen_by(self, labeller: str, subject: str) -> bool:
        """Return whether a labeller has judged or skipped a pair."""
        return labeller in self.judged_by.get(subject, ()) or labeller in self.skips.get(subject, ())

    def open_skips(self, labeller: str) -> list[str]:
        """Return the ids of a labeller's skips of pairs that are still open."""
        ids = []
        for subject in self.missing:
            skips = self.skips.get(subject, {})
            if labeller in skips:
                ids.append(skips[labeller])
        return ids


def read_pool(index: Index) -> PairPool:
    """Find the open pairs. Pairs with all their judgements are marked as settled, so that later calls pass them by."""
    follow_batches(index)
    pool = PairPool()
    with index.transaction():
        wanted_by_subject = index.unsettled_pairs()
        for row in index.live_rows_on(wanted_by_subject):
            subject = row["subject"]
            if row["choice"] == "skip":
                pool.skips.setdefault(subject, {})[row["labeller"]] = row["id"]
            else:
                pool.judged_by.setdefault(subject, set()).add(row["labeller"])

        newly_settled = []
        for subject, wanted in wanted_by_subject.items():
            missing = wanted - len(pool.judged_by.get(subject, ()))
            if missing > 0:
                pool.missing[subject] = missing
            else:
                newly_settled.append(subject)

        index.settle(newly_settled)
        pool.settled = index.count_settled()
    return pool
