"""Finds the judgements of held-out prompts, which no model may learn from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..datasets import selection
from ..datasets.prepared import PreparedSplit
from ..datasets.rows import Message, ParsedRow
from ..feedback.index import Index
from ..feedback.thumbs import is_thumb

CHUNK_ROWS = 4096


def prompt_hash(prompt: list[Message]) -> int:
    """Return the 64-bit hash that decides whether a prompt is held out."""
    return selection.hash_row(ParsedRow(prompt))[1]


def _prompt_hashes(rows: PreparedSplit) -> Iterator[int]:
    for start in range(0, len(rows), CHUNK_ROWS):
        end = min(len(rows), start + CHUNK_ROWS)
        for record in rows.take(range(start, end)):
            yield prompt_hash(record.prompt)


def _held_out_prompts(folder: Path) -> set[int]:
    """Return the hashes of the prompts that one kind of prepared data holds out."""
    if not folder.exists():
        return set()
    held_out = set(_prompt_hashes(PreparedSplit(folder, "held_out")))
    # Data with few prompts may be split by row, and then its held-out prompts are trained on too.
    if 0 < len(held_out) < selection.FEW_PROMPTS:
        held_out.difference_update(_prompt_hashes(PreparedSplit(folder, "train")))
    return held_out


def held_out_hashes(root: Path) -> set[int]:
    """Return the hashes of the prompts that the gate and the reward model are measured on."""
    prepared = root / "data/prepared"
    return _held_out_prompts(prepared / "prompts") | _held_out_prompts(prepared / "preference")


def without_held_out(root: Path, index: Index, ids: Sequence[str], share: float) -> list[str]:
    """Drop the judgements that would be trained on although the prepared data holds their prompts out.

    That happens with a named test split. A judgement whose prompt falls into the held-out `share` is not trained on,
    so it stays, and measures the reward model. Thumbs stay too, since the stage that reads their text checks them.
    """
    if not ids:
        return []
    forbidden = {prompt for prompt in held_out_hashes(root) if prompt / 2**64 >= share}
    if not forbidden:
        return list(ids)

    dropped = set()
    for judgement in index.read(id_ for id_ in ids if not is_thumb(id_)):
        if prompt_hash(judgement.row_prompt or judgement.prompt) in forbidden:
            dropped.add(judgement.id)
    return [id_ for id_ in ids if id_ not in dropped]
