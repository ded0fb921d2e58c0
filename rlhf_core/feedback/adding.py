"""Adding a file's judgements, and retracting a labeller's."""

import difflib
import itertools
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from ..config.data import Source
from ..datasets.reading import words
from ..datasets.rows import Notices
from ..errors import InputError
from .asked_pairs import follow_batches, questions_on
from .events import Judgement, Retraction, Undo, now, subject_of
from .index import Index, open_index
from .log import one_at_a_time, write_all
from .names import ANONYMOUS
from .reading import Reader

#: What is said of the added judgements that are of these kinds.
_REMARKS = {
    "correcting": "take the place of another verdict by the same labeller",
    "contradicting": "contradict the same labeller's verdict in another row. Both count",
    "anonymous": f"name nobody and are stored as `{ANONYMOUS}`. A `labeller` column or --labeller tells people apart",
}


def _earlier(index: Index, judgement: Judgement) -> dict[str, bool]:
    """The labeller's standing judgements of the same answers, by id, each with whether it says the same."""
    query = "SELECT id, coalesce(verdict, choice) = ? FROM live WHERE subject = ? AND +labeller = ?"
    rows = index.rows(query, judgement.verdict, subject_of(judgement.prompt, judgement.answers), judgement.labeller)
    return {id_: bool(is_same) for id_, is_same in rows}


def _why_not_new(index: Index, judgement: Judgement, earlier: dict[str, bool]) -> str | None:
    if any(earlier.values()):
        return "already_stored"
    # Adding an old file again must not take back a correction or an undo.
    query = "SELECT 1 FROM judgements WHERE subject = ? AND +labeller = ? AND coalesce(verdict, choice) = ?"
    if index.rows(query, subject_of(judgement.prompt, judgement.answers), judgement.labeller, judgement.verdict):
        return "that_their_labeller_has_since_corrected_or_undone"
    return None


def _new_events(index: Index, reader: Reader, notices: Notices, added: Counter[str]) -> Iterator[Judgement | Undo]:
    """Yield the file's new judgements and the undoing of those that they correct, and count them in `added`."""
    retracted = index.retracted()
    ids: set[str] = set()
    judged: set[tuple[str, str]] = set()
    for judgement in reader.read(Path(reader.source.path), notices):
        earlier = _earlier(index, judgement)
        reason = "repeated_in_the_file" if judgement.id in ids else _why_not_new(index, judgement, earlier)
        if reason := "of_a_retracted_labeller" if judgement.labeller in retracted else reason:
            reader.left_out[reason] += 1
            continue
        ids.add(judgement.id)
        added[judgement.kind] += 1
        yield judgement
        if judgement.labeller == ANONYMOUS:  # may be many people, so it neither corrects nor contradicts itself
            added["anonymous"] += 1
            continue
        whose = judgement.labeller, subject_of(judgement.prompt, judgement.answers)
        added["contradicting"] += whose in judged
        judged.add(whose)
        for id_ in earlier:
            added["correcting"] += 1
            yield Undo(labeller=judgement.labeller, id=id_)


def add_file(root: Path, source: Source, labeller: str | None, notices: Notices) -> Counter[str]:
    """Store those of a file's judgements that are new: all of them, or none. Returns counts of `pair` and `rating`."""
    added: Counter[str] = Counter()
    with one_at_a_time(root), open_index(root) as index:
        follow_batches(index)
        reader = Reader(source, labeller, partial(questions_on, index, with_ended=True), index.names())
        events = _new_events(index, reader, notices, added)
        if first := next(events, None):
            write_all(root, itertools.chain([first], events))
            index.update()
    if not added and not reader.left_out:
        raise InputError(f"{source.path} has no rows.")
    for name, remark in _REMARKS.items():
        if count := added.pop(name, 0):
            notices.note(f"{count:,} {remark}.")
    for reason, count in reader.left_out.items():
        notices.note(f"Left out: {count:,} {words(reason)}.")
    return added


def _after_last_retraction(index: Index, labeller: str) -> str:
    """Return the time for a new retraction. The latest one holds, and another machine's clock may be ahead."""
    (last,) = index.column("SELECT max(time) FROM retractions WHERE labeller = ?", labeller)
    if last is None:
        return now()
    just_after = datetime.fromisoformat(last) + timedelta(microseconds=1)
    return max(now(), just_after.isoformat(timespec="microseconds"))


def retract(root: Path, typed: str, undo: bool = False) -> tuple[str, int]:
    """Take a labeller's judgements out of use, or put them back. Returns their name, and how many they are."""
    with one_at_a_time(root), open_index(root) as index:
        names = index.names()
        labeller = names.spelt(typed)
        if labeller not in names.stored:
            nearest = difflib.get_close_matches(labeller, names.stored, n=3, cutoff=0)
            raise InputError(f"There is no labeller {labeller}. The nearest names are: {', '.join(nearest) or 'none'}.")
        if (labeller in index.retracted()) == undo:
            time = _after_last_retraction(index, labeller)
            write_all(root, [Retraction(kind="restore" if undo else "retract", labeller=labeller, time=time)])
        query = "SELECT count(*) FROM judgements WHERE labeller = ? AND id NOT IN undone AND choice != 'skip'"
        return labeller, index.column(query, labeller)[0]
