"""Adding a file's judgements, and retracting a labeller's."""

import difflib
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..config.data import Source
from ..datasets.reading import words
from ..datasets.rows import Notices
from ..errors import InputError
from .events import ANONYMOUS, Judgement, Retraction, Undo, key_of, subject_of
from .index import Index, open_index
from .log import write_all
from .questions import questions_of
from .reading import Reader


def _earlier(index: Index, judgement: Judgement) -> dict[str, bool]:
    """The labeller's standing judgements of the same answers, by id, each with whether it says the same."""
    said = judgement.choice if judgement.winner is None else key_of(judgement.answers[judgement.winner])
    query = "SELECT id, coalesce(verdict, choice) = ? FROM live WHERE subject = ? AND +labeller = ?"
    rows = index.rows(query, said, subject_of(judgement.prompt, judgement.answers), judgement.labeller)
    return {id_: bool(is_same) for id_, is_same in rows}


def add_file(root: Path, source: Source, labeller: str | None, notices: Notices) -> Counter[str]:
    """Store those of a file's judgements that are new: all of them, or none. Returns counts of `pair` and `rating`."""
    reader = Reader(source, labeller, questions_of(root, batches=None))
    added: Counter[str] = Counter()
    seen: set[str] = set()

    def new_ones(index: Index) -> Iterator[Judgement | Undo]:
        retracted = index.retracted()
        for judgement in reader.read(Path(source.path), notices):
            earlier = _earlier(index, judgement)
            is_known = judgement.id in seen or index.rows("SELECT 1 FROM judgements WHERE id = ?", judgement.id)
            if judgement.labeller in retracted:
                reader.left_out["of_a_retracted_labeller"] += 1
            elif is_known or any(earlier.values()):
                reader.left_out["already_stored"] += 1
            else:
                seen.add(judgement.id)
                added[judgement.kind] += 1
                yield judgement
                # One person has changed their mind, but `anonymous` may be many.
                for id_ in earlier if judgement.labeller != ANONYMOUS else ():
                    added["corrected"] += 1
                    yield Undo(labeller=judgement.labeller, id=id_)

    with open_index(root) as index:
        judgements = new_ones(index)
        if first := next(judgements, None):
            write_all(root, itertools.chain([first], judgements))
            index.update()
    if not added and not reader.left_out:
        raise InputError(f"{source.path} has no rows.")
    if corrected := added.pop("corrected", 0):
        notices.note(f"{corrected:,} take the place of another verdict by the same labeller.")
    for reason, count in reader.left_out.items():
        notices.note(f"Left out: {count:,} {words(reason)}.")
    return added


def retract(root: Path, labeller: str, undo: bool = False) -> int:
    """Take a labeller's judgements out of use, or put them back. Returns how many they are."""
    with open_index(root) as index:
        names = index.column("SELECT DISTINCT labeller FROM judgements")
        if labeller not in names:
            nearest = difflib.get_close_matches(labeller, names, n=3, cutoff=0)
            raise InputError(f"There is no labeller {labeller}. The nearest names are: {', '.join(nearest) or 'none'}.")
        if (labeller in index.retracted()) == undo:
            write_all(root, [Retraction(kind="restore" if undo else "retract", labeller=labeller)])
        query = "SELECT count(*) FROM judgements WHERE labeller = ? AND id NOT IN undone AND choice != 'skip'"
        return index.column(query, labeller)[0]
