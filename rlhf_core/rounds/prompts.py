"""Each round's slice of the prompts.

A prompt is known by its messages and not by its place, so files can be added, split or sorted between rounds.
"""

import hashlib
import json
from pathlib import Path

from ..datasets.prepared import PreparedSplit, Record
from ..errors import InputError
from .history import FOLDER, tag_of

PROMPTS_FILE = "prompts.txt"
CHUNK_ROWS = 4096


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def identity(record: Record) -> str:
    return digest(json.dumps([record.prompt, record.tools], sort_keys=True))


def require_held_out(root: Path) -> None:
    """Refuse a round whose gate would have no prompts to go by."""
    if not len(PreparedSplit(root / "data/prepared/prompts", "held_out")):
        raise InputError(
            "A round's gate compares the models on held-out prompts, and there are none. Put prompts in "
            "data/raw/prompts, and set data.held_out above 0 or name a held-out split."
        )


def used_prompts(root: Path, first: int, number: int) -> set[str]:
    """Read the identities of the prompts that rounds `first` to `number - 1` used."""
    used: set[str] = set()
    for path in (root / FOLDER / tag_of(earlier) / PROMPTS_FILE for earlier in range(first, number)):
        if not path.exists():
            raise InputError(f"{path} is missing, so it is unknown which prompts are fresh. `git restore` it.")
        used.update(path.read_text(encoding="utf-8").split())
    return used


def fresh_rows(prompts: PreparedSplit, used: set[str], seed: int) -> list[int]:
    """The rows whose prompts are not used, in a random order that adding other prompts does not disturb."""
    rows: dict[str, int] = {}
    for start in range(0, len(prompts), CHUNK_ROWS):
        for row, record in enumerate(prompts.take(range(start, min(len(prompts), start + CHUNK_ROWS))), start):
            rows.setdefault(identity(record), row)
    return [rows[name] for name in sorted(rows.keys() - used, key=lambda name: digest(f"{seed} {name}"))]
