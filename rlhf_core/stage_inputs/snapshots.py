"""Files in `data/links` that fix what a stage reads, while the thing itself may go on changing.

People judge answers while a stage trains. So the stage depends on a list of judgements, and not on their folder.
"""

from collections.abc import Sequence
from pathlib import Path

from ..config.yaml_files import write_whole
from ..errors import InputError, require_format

#: What a path in `data/links` holds while it is not used.
PLACEHOLDER = "The settings name nothing local here.\n"
#: The ids of the judgements that the reward model learns from, and of those that KTO does.
JUDGED_PAIRS, RATINGS = "data/links/judged_pairs", "data/links/ratings"
#: The round that puts the PPO model to the gate, and the record id of its champion.
PPO_ROUND = "data/links/ppo_round"
SNAPSHOTS = (JUDGED_PAIRS, RATINGS, PPO_ROUND)
FORMAT = 1


def read_snapshot(root: Path, pin: str) -> list[str]:
    text = (root / pin).read_text(encoding="utf-8") if (root / pin).exists() else PLACEHOLDER
    if text == PLACEHOLDER:
        return []
    words = text.split()
    if words[:1] != ["format"] or not "".join(words[1:2]).isdigit():
        raise InputError(f"{pin} is damaged. `git restore` brings it back.")
    require_format(pin, int(words[1]), FORMAT)
    return words[2:]


def write_snapshot(root: Path, pin: str, items: Sequence[str]) -> bool:
    """Write the pin, and return whether it has changed."""
    if list(items) == read_snapshot(root, pin):
        return False
    write_whole(root / pin, "\n".join([f"format {FORMAT}", *items, ""]) if items else PLACEHOLDER)
    return True
