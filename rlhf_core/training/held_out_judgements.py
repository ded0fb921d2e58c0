"""Finds the judgements that are of held-out prompts, which nothing may learn from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..datasets import selection
from ..datasets.prepared import PreparedSplit
from ..datasets.render.renderer import Message
from ..datasets.rows import ParsedRow
from ..feedback.index import Index

CHUNK_ROWS = 4096


def prompt_hash(prompt: list[Message]) -> int:
    return selection.hashes(ParsedRow(prompt))[1]


def _hashes(rows: PreparedSplit) -> Iterator[int]:
    for start in range(0, len(rows), CHUNK_ROWS):
        for record in rows.take(range(start, min(len(rows), start + CHUNK_ROWS))):
            yield prompt_hash(record.prompt)


def _held_out_prompts(folder: Path) -> set[int]:
    if not folder.exists():
        return set()
    held_out = set(_hashes(PreparedSplit(folder, "held_out")))
    if 0 < len(held_out) < selection.FEW_PROMPTS:  # such data may be split by row, and then it trains on them too
        held_out.difference_update(_hashes(PreparedSplit(folder, "train")))
    return held_out


def without_held_out(root: Path, index: Index, ids: Sequence[str], share: float) -> list[str]:
    """Drop the judgements that would be trained on, though the prepared data holds their prompts out.

    A named split does that. Judgements whose prompts fall into the held-out `share` stay, to measure the reward model.
    """
    if not ids:
        return []
    held_out = set().union(*(_held_out_prompts(root / "data/prepared" / kind) for kind in ("prompts", "preference")))
    forbidden = {prompt for prompt in held_out if prompt / 2**64 >= share}
    if not forbidden:
        return list(ids)
    dropped = {each.id for each in index.read(ids) if prompt_hash(each.row_prompt or each.prompt) in forbidden}
    return [each for each in ids if each not in dropped]
