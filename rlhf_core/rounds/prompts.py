"""Each round's slice of the prompts.

A prompt is known by its messages and not by its place, so files can be added, split or sorted between rounds.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..config.params import Params
from ..config.ppo import PpoSettings
from ..config.round import Round
from ..datasets.prepared import PreparedSplit, Record
from ..errors import InputError
from .history import FOLDER, tag_of

PROMPTS_FILE = "prompts.txt"
HELD_OUT_FILE = "held_out.txt"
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


def _identities(prompts: PreparedSplit) -> Iterator[str]:
    for start in range(0, len(prompts), CHUNK_ROWS):
        yield from map(identity, prompts.take(range(start, min(len(prompts), start + CHUNK_ROWS))))


def held_out_uses(root: Path, this_round: Round, count: int) -> Counter[str]:
    """How many of the line's earlier gates used each held-out prompt. One with no list used the first `count`."""
    prompts, uses = PreparedSplit(root / "data/prepared/prompts", "held_out"), Counter[str]()
    for earlier in range(this_round.first, this_round.number):
        if (path := root / FOLDER / tag_of(earlier) / HELD_OUT_FILE).exists():
            uses.update(set(path.read_text(encoding="utf-8").split()))
        else:
            uses.update(set(map(identity, prompts.take(range(min(count, len(prompts)))))))
    return uses


def kept_for_validation(held_out: int, ppo: PpoSettings) -> int:
    """How many held-out prompts RL validates on. They are the last, and no evaluation or gate uses them."""
    return min(ppo.validation_prompts, held_out // 2) if ppo.validate_every else 0


def gate_prompts(root: Path, this_round: Round, params: Params) -> list[Record]:
    """The held-out prompts that a model is evaluated on: the first of those that earlier rounds used least."""
    prompts = PreparedSplit(root / "data/prepared/prompts", "held_out")
    rows = list(range(len(prompts) - kept_for_validation(len(prompts), params.ppo)))
    if uses := held_out_uses(root, this_round, params.evaluate.prompts):
        rows.sort(key=[uses[name] for name in _identities(prompts)].__getitem__)
    validated = set(map(identity, validation_prompts(root, params.ppo)))
    records = prompts.take(sorted(rows[: params.evaluate.prompts]))
    # Rows can repeat a prompt. If they all do, the data was split by row, and no prompt is unseen anyway.
    return [record for record in records if identity(record) not in validated] or records


def validation_prompts(root: Path, ppo: PpoSettings) -> list[Record]:
    prompts = PreparedSplit(root / "data/prepared/prompts", "held_out")
    return prompts.take(range(len(prompts) - kept_for_validation(len(prompts), ppo), len(prompts)))


def fresh_rows(prompts: PreparedSplit, used: set[str], seed: int) -> list[int]:
    """The rows whose prompts are not used, in a random order that adding other prompts does not disturb."""
    rows: dict[str, int] = {}
    for row, name in enumerate(_identities(prompts)):
        rows.setdefault(name, row)
    return [rows[name] for name in sorted(rows.keys() - used, key=lambda name: digest(f"{seed} {name}"))]
