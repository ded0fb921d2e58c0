"""Adds the judgements in a user's file to the log, and retracts or restores a labeller."""

import difflib
import itertools
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from ..config.data import Source
from ..datasets.reading import reason_in_words
from ..datasets.rows import Notices
from ..errors import InputError
from .events import Judgement, Retraction, Undo, now
from .index import Index, open_index
from .log import exclusive_update, write_all
from .names import ANONYMOUS
from .pool import follow_batches, questions_on
from .reading import JudgementReader

#: What the user is told about added judgements of these kinds, after their number.
_REMARKS = {
    "correcting": "take the place of another verdict by the same labeller",
    "contradicting": "contradict the same labeller's verdict in another row. Both count",
    "anonymous": f"name nobody and are stored as `{ANONYMOUS}`. A `labeller` column or --labeller tells people apart",
}


def _new_events(
    index: Index, reader: JudgementReader, notices: Notices, counts: Counter[str]
) -> Iterator[Judgement | Undo]:
    """Yield the file's new judgements, and an `Undo` for each stored judgement that one of them corrects.

    The new judgements are counted in `counts`, by their kind and by the keys of `_REMARKS`.
    """
    retracted = index.retracted()
    added_ids: set[str] = set()
    judged_in_file: set[tuple[str, str]] = set()

    for judgement in reader.read(Path(reader.source.path), notices):
        labeller = judgement.labeller
        subject = judgement.subject
        verdict = judgement.verdict
        stored_verdicts = index.live_verdicts(labeller, subject)

        reason = None
        if labeller in retracted:
            reason = "of_a_retracted_labeller"
        elif judgement.id in added_ids:
            reason = "repeated_in_the_file"
        elif verdict in stored_verdicts.values():
            reason = "already_stored"
        elif index.was_ever_given(labeller, subject, verdict):
            # Adding an old file again must not take back a correction or an undo.
            reason = "that_their_labeller_has_since_corrected_or_undone"
        if reason:
            reader.left_out[reason] += 1
            continue

        added_ids.add(judgement.id)
        counts[judgement.kind] += 1
        yield judgement

        if labeller == ANONYMOUS:  # this may be many people, so it neither corrects nor contradicts itself
            counts["anonymous"] += 1
            continue

        if (labeller, subject) in judged_in_file:
            counts["contradicting"] += 1
        judged_in_file.add((labeller, subject))

        for corrected_id in stored_verdicts:
            counts["correcting"] += 1
            yield Undo(labeller=labeller, id=corrected_id)


def add_file(root: Path, source: Source, labeller: str | None, notices: Notices) -> Counter[str]:
    """Store the new judgements in a file: all of them, or none if a row is bad.

    Returns how many were added, under the keys `pair` and `rating`.
    """
    counts: Counter[str] = Counter()
    with exclusive_update(root), open_index(root) as index:
        follow_batches(index)
        find_questions = partial(questions_on, index, with_ended=True)
        reader = JudgementReader(source, labeller, find_questions, index.names())
        events = _new_events(index, reader, notices, counts)

        first_event = next(events, None)
        if first_event:  # otherwise an empty file would join the log
            write_all(root, itertools.chain([first_event], events))
            index.update()

    if not counts and not reader.left_out:
        raise InputError(f"{source.path} has no rows.")

    for name, remark in _REMARKS.items():
        count = counts.pop(name, 0)
        if count:
            notices.note(f"{count:,} {remark}.")
    for reason, count in reader.left_out.items():
        notices.note(f"Left out: {count:,} {reason_in_words(reason)}.")
    return counts


def _time_for_retraction(index: Index, labeller: str) -> str:
    """Return a time after the labeller's last retraction. The latest one holds, and another clock may be ahead."""
    last_time = index.last_retraction_time(labeller)
    if last_time is None:
        return now()
    just_after = datetime.fromisoformat(last_time) + timedelta(microseconds=1)
    return max(now(), just_after.isoformat(timespec="microseconds"))


def retract(root: Path, typed_name: str, undo: bool = False) -> tuple[str, int]:
    """Take a labeller's judgements out of use or, with `undo`, restore them.

    Returns the labeller's stored name, and the number of their judgements.
    """
    with exclusive_update(root), open_index(root) as index:
        names = index.names()
        labeller = names.resolve(typed_name)
        if labeller not in names.stored:
            nearest = difflib.get_close_matches(labeller, names.stored, n=3, cutoff=0)
            raise InputError(f"There is no labeller {labeller}. The nearest names are: {', '.join(nearest) or 'none'}.")

        is_retracted = labeller in index.retracted()
        time = _time_for_retraction(index, labeller)
        if undo and is_retracted:
            write_all(root, [Retraction(kind="restore", labeller=labeller, time=time)])
        elif not undo and not is_retracted:
            write_all(root, [Retraction(kind="retract", labeller=labeller, time=time)])

        return labeller, index.count_made_by(labeller)
