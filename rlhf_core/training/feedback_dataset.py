"""People's judgements as training rows: those that a pin lists."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..datasets.prepared import PreparedSplit, Record, write_rows, write_splits
from ..datasets.reading import RowCounts
from ..datasets.render.renderer import Renderer
from ..datasets.rows import ParsedRow
from ..datasets.tokenising import Tokeniser
from ..feedback.events import Judgement
from ..feedback.index import open_index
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
    train: PreparedSplit
    held_out: PreparedSplit
    #: How many of the training rows are good single answers.
    good: int


def _examples(judgement: Judgement) -> list[ParsedRow]:
    """A pair with the better answer first, or each answer that is rated."""
    prompt, answers, tools = judgement.prompt, judgement.answers, judgement.tools
    fields: dict[str, Any] = {ROW_PROMPT: judgement.row_prompt} if judgement.row_prompt else {}
    if (winner := judgement.winner) is not None:
        fields[WAS_ASKED] = bool(judgement.purpose)
        return [ParsedRow(prompt, [answers[winner], answers[1 - winner]], tools, fields)]
    fields[IS_GOOD] = judgement.choice == "good"
    return [ParsedRow(prompt, [answer], tools, fields) for answer in answers]


def _is_held_out(record: Record, share: float) -> bool:
    """Hold out by the prompt, as all data is. Asked pairs all have training prompts, so theirs is the other end."""
    place = prompt_hash(record.fields.get(ROW_PROMPT, record.prompt)) / 2**64
    return place < share or (record.fields.get(WAS_ASKED, False) and place > 1 - share)


def judged_rows(context: Context, pin: str, renderer: Renderer) -> FeedbackDataset:
    """Tokenise the pinned judgements, and split them."""
    settings, account = context.params.data, RowCounts()
    tokeniser, ids = Tokeniser(renderer, settings, account), read_snapshot(context.root, pin)
    is_held_out, is_good = [], []

    def records() -> Iterator[Record]:
        context.report.phase("tokenising judgements", len(ids), "rows")
        with open_index(context.root) as index:
            judgements = index.read(ids)
            while part := list(itertools.islice(judgements, BATCH_ROWS)):
                batch = [(0, f"the judgement {each.id}", example) for each in part for example in _examples(each)]
                for _, record in tokeniser.records(batch):
                    is_held_out.append(_is_held_out(record, settings.held_out))
                    is_good.append(record.fields.get(IS_GOOD, False) and not is_held_out[-1])
                    yield record
                context.report.advance(len(part))

    folder = context.folder(f".judged/{pin}")
    write_rows(folder, records() if ids else ())
    dropped = account.dropped.total()
    account.require_few_drops("judged", dropped / max(1, dropped + len(is_held_out)), settings)
    held_out = np.array(is_held_out, dtype=bool)
    write_splits(folder, np.flatnonzero(~held_out), np.flatnonzero(held_out))
    for line in account.drops():
        context.report.warn(f"judgements: dropped {line}.")
    tokeniser.tell_of_cuts(context.report, "judgements: ")
    return FeedbackDataset(PreparedSplit(folder, "train"), PreparedSplit(folder, "held_out"), sum(is_good))


def learnt_from(context: Context, pin: str) -> dict[str, Any]:
    """For a model's record: how many of each labeller's judgements the stage was given."""
    if not (ids := set(read_snapshot(context.root, pin))):
        return {}
    with open_index(context.root) as index:
        return {"judgements": index.count_by_labeller(ids)}
