"""Turns people's judgements into training rows. A snapshot in `data/links` says which judgements."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..datasets.prepared import PreparedRow, PreparedSplit, write_rows, write_splits
from ..datasets.reading import RowCounts
from ..datasets.render.renderer import Renderer
from ..datasets.rows import ParsedRow
from ..datasets.tokenising import Tokeniser
from ..feedback.events import Judgement
from ..feedback.index import open_index
from ..feedback.thumbs import is_thumb
from ..stage_inputs.context import Context
from ..stage_inputs.snapshots import read_snapshot
from .held_out_judgements import prompt_hash

#: The field of a single answer's row that holds its rating.
IS_GOOD = "is_good"
#: The field of a pair's row that says whether this workspace asked for it.
WAS_ASKED = "was_asked"
#: The field of an episode's row that holds the prompt in the data.
ROW_PROMPT = "row_prompt"
BATCH_ROWS = 64


@dataclass(frozen=True)
class FeedbackDataset:
    """Tokenised judgements, split into training and held-out rows."""

    train: PreparedSplit
    held_out: PreparedSplit
    #: How many of the training rows are single answers that were rated good.
    good: int


def _rows_of(judgement: Judgement) -> list[ParsedRow]:
    """Return one row for a compared pair, with the better answer first, or a row for each rated answer."""
    answers = judgement.answers
    fields: dict[str, Any] = {}
    if judgement.row_prompt:
        fields[ROW_PROMPT] = judgement.row_prompt

    winner = judgement.winner
    if winner is not None:
        fields[WAS_ASKED] = bool(judgement.purpose)
        return [ParsedRow(judgement.prompt, [answers[winner], answers[1 - winner]], judgement.tools, fields)]

    fields[IS_GOOD] = judgement.choice == "good"
    return [ParsedRow(judgement.prompt, [answer], judgement.tools, fields) for answer in answers]


def _is_held_out(record: PreparedRow, share: float) -> bool:
    """Hold out a row by its prompt's hash, as all data is.

    The lowest hashes are held out. The pairs that this workspace asked for all have training prompts, so for those
    pairs the highest hashes are held out instead.
    """
    position = prompt_hash(record.fields.get(ROW_PROMPT, record.prompt)) / 2**64
    if position < share:
        return True
    return record.fields.get(WAS_ASKED, False) and position > 1 - share


def _tokenise(context: Context, ids: Sequence[str], tokeniser: Tokeniser) -> Iterator[PreparedRow]:
    if not ids:
        return
    context.report.phase("tokenising judgements", len(ids), "rows")
    with open_index(context.root) as index:
        judgements = index.read(ids)
        while batch := list(itertools.islice(judgements, BATCH_ROWS)):
            rows = []
            for judgement in batch:
                rows += [(0, f"the judgement {judgement.id}", row) for row in _rows_of(judgement)]
            for _, record in tokeniser.records(rows):
                yield record
            context.report.advance(len(batch))


def feedback_dataset(context: Context, snapshot: str, renderer: Renderer) -> FeedbackDataset:
    """Tokenise the annotators' judgements that a snapshot lists, and split them."""
    settings = context.params.data
    counts = RowCounts()
    tokeniser = Tokeniser(renderer, settings, counts)
    is_held_out = []
    is_good = []
    ids = [item for item in read_snapshot(context.root, snapshot) if not is_thumb(item)]

    def records() -> Iterator[PreparedRow]:
        for record in _tokenise(context, ids, tokeniser):
            is_held_out.append(_is_held_out(record, settings.held_out))
            is_good.append(record.fields.get(IS_GOOD, False))
            yield record

    folder = context.folder(f".judged/{snapshot}")
    write_rows(folder, records())
    dropped = counts.dropped.total()
    counts.require_few_drops("judged", dropped / max(1, dropped + len(is_held_out)), settings)

    held_out_mask = np.array(is_held_out, dtype=bool)
    training_rows = np.flatnonzero(~held_out_mask)
    write_splits(folder, training_rows, np.flatnonzero(held_out_mask))

    for line in counts.describe_drops():
        context.report.warn(f"judgements: dropped {line}.")
    tokeniser.report_cuts(context.report, "judgements: ")
    good = sum(1 for row in training_rows if is_good[row])
    return FeedbackDataset(PreparedSplit(folder, "train"), PreparedSplit(folder, "held_out"), good)


def judgement_counts(context: Context, snapshot: str) -> dict[str, Any]:
    """Return the entry of a model's record that counts each annotator's judgements. With none, it is empty."""
    ids = set(read_snapshot(context.root, snapshot))
    if not ids:
        return {}
    with open_index(context.root) as index:
        return {"judgements": index.count_by_labeller(ids)}
