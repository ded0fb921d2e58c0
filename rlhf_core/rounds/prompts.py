"""Chooses the prompts that a round trains on, and the held-out ones that its gate and RL's validation use.

A prompt is identified by its messages and not by its row number, so files can be added, split or sorted between rounds.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..config.params import Params
from ..config.ppo import PpoSettings
from ..config.round import Round
from ..datasets.prepared import PreparedRow, PreparedSplit
from ..errors import InputError
from .history import round_folder

PREPARED_PROMPTS = "data/prepared/prompts"
#: In a round's folder: the ids of the prompts that it trained on, and of those that its gate used.
PROMPTS_FILE = "prompts.txt"
HELD_OUT_FILE = "held_out.txt"
#: Rows that are read into memory at a time.
CHUNK_ROWS = 4096


def digest(text: str) -> str:
    """Return a short hash of a text."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def prompt_id_of(record: PreparedRow) -> str:
    """Return a prompt's id, which is a hash of its messages and tools."""
    return digest(json.dumps([record.prompt, record.tools], sort_keys=True))


def _prompt_ids(prompts: PreparedSplit) -> Iterator[str]:
    """Yield the id of every row, in order."""
    for start in range(0, len(prompts), CHUNK_ROWS):
        end = min(len(prompts), start + CHUNK_ROWS)
        for record in prompts.take(range(start, end)):
            yield prompt_id_of(record)


def _read_ids(path: Path) -> set[str]:
    return set(path.read_text(encoding="utf-8").split())


def _held_out_prompts(root: Path) -> PreparedSplit:
    return PreparedSplit(root / PREPARED_PROMPTS, "held_out")


def require_held_out(root: Path) -> None:
    """Refuse a round if there are no held-out prompts for its gate."""
    if len(_held_out_prompts(root)) == 0:
        raise InputError(
            "A round's gate compares the models on held-out prompts, and there are none. Put prompts in "
            "data/raw/prompts, and set data.held_out above 0 or name a held-out split."
        )


def used_prompts(root: Path, first: int, number: int) -> set[str]:
    """Return the ids of the prompts that rounds `first` to `number - 1` trained on."""
    used: set[str] = set()
    for earlier in range(first, number):
        path = round_folder(root, earlier) / PROMPTS_FILE
        if not path.exists():
            raise InputError(f"{path} is missing, so it is unknown which prompts are fresh. `git restore` it.")
        used.update(_read_ids(path))
    return used


def fresh_rows(prompts: PreparedSplit, used: set[str], seed: int) -> list[int]:
    """Return one row number for each prompt that is not in `used`, shuffled.

    The order comes from a hash of each prompt, so adding other prompts does not disturb it.
    """
    first_rows: dict[str, int] = {}
    for row, prompt_id in enumerate(_prompt_ids(prompts)):
        first_rows.setdefault(prompt_id, row)

    fresh_ids = sorted(first_rows.keys() - used, key=lambda prompt_id: digest(f"{seed} {prompt_id}"))
    return [first_rows[prompt_id] for prompt_id in fresh_ids]


def held_out_uses(root: Path, this_round: Round, count: int) -> Counter[str]:
    """Count, by prompt id, how many earlier gates of this line used each held-out prompt.

    A round that stored no list of its held-out prompts used the first `count`.
    """
    prompts = _held_out_prompts(root)
    uses: Counter[str] = Counter()
    for earlier in range(this_round.first, this_round.number):
        path = round_folder(root, earlier) / HELD_OUT_FILE
        if path.exists():
            uses.update(_read_ids(path))
        else:
            first_prompts = prompts.take(range(min(count, len(prompts))))
            uses.update({prompt_id_of(record) for record in first_prompts})
    return uses


def kept_for_validation(held_out: int, ppo: PpoSettings) -> int:
    """Return how many of the `held_out` prompts RL validates on. They are the last; no evaluation or gate uses them."""
    if not ppo.validate_every:
        return 0
    return min(ppo.validation_prompts, held_out // 2)


def validation_prompts(root: Path, ppo: PpoSettings) -> list[PreparedRow]:
    """Return the held-out prompts that RL validates on."""
    prompts = _held_out_prompts(root)
    first_row = len(prompts) - kept_for_validation(len(prompts), ppo)
    return prompts.take(range(first_row, len(prompts)))


def gate_prompts(root: Path, this_round: Round, params: Params) -> list[PreparedRow]:
    """Return the held-out prompts that a model is evaluated on. Those that earlier rounds used least are preferred."""
    prompts = _held_out_prompts(root)
    available = len(prompts) - kept_for_validation(len(prompts), params.ppo)
    rows = list(range(available))

    uses = held_out_uses(root, this_round, params.evaluate.prompts)
    if uses:
        uses_by_row = [uses[prompt_id] for prompt_id in _prompt_ids(prompts)]
        rows.sort(key=lambda row: uses_by_row[row])
    chosen = prompts.take(sorted(rows[: params.evaluate.prompts]))

    # Rows can repeat a prompt, so a chosen one may also be among those of validation.
    validation_ids = {prompt_id_of(record) for record in validation_prompts(root, params.ppo)}
    unseen = [record for record in chosen if prompt_id_of(record) not in validation_ids]
    # If they all are, the data was split by row, and no prompt is unseen anyway.
    return unseen or chosen
