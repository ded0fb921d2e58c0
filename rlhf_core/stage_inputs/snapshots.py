"""Snapshots: files in `data/links` that fix what a stage reads, while the thing itself goes on changing.

People judge answers while a stage trains. So the stage depends on a list of judgements, and not on their folder.
"""

from collections.abc import Sequence
from pathlib import Path

from ..config.yaml_files import write_atomically
from ..errors import InputError, require_format

#: What a path in `data/links` holds while it is not used.
PLACEHOLDER = "The settings name nothing local here.\n"
#: The ids of the judgements that the reward model learns from.
JUDGED_PAIRS = "data/links/judged_pairs"
#: The ids of the judgements that KTO learns from, and the thumbs.
RATINGS = "data/links/ratings"
#: The number of the round whose candidate is the PPO model, the record id of that round's champion, and the digest of
#: any recorded prompts.
PPO_ROUND = "data/links/ppo_round"
SNAPSHOTS = (JUDGED_PAIRS, RATINGS, PPO_ROUND)
FORMAT = 1


def read_snapshot(root: Path, snapshot: str) -> list[str]:
    """Return the items that a snapshot lists. The file has the line `format 1`, and then an item on each line."""
    file = root / snapshot
    if not file.exists():
        return []
    text = file.read_text(encoding="utf-8")
    if text == PLACEHOLDER:
        return []

    words = text.split()
    if len(words) < 2 or words[0] != "format" or not words[1].isdigit():
        raise InputError(f"{snapshot} is damaged. `git restore` brings it back.")
    require_format(snapshot, int(words[1]), FORMAT)
    return words[2:]


def write_snapshot(root: Path, snapshot: str, items: Sequence[str]) -> bool:
    """Write a snapshot, and return whether it has changed."""
    if list(items) == read_snapshot(root, snapshot):
        return False
    text = PLACEHOLDER
    if items:
        text = "\n".join([f"format {FORMAT}", *items, ""])
    write_atomically(root / snapshot, text)
    return True
