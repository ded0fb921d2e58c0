"""Advice for a champion that has learnt from what is now retracted, for `rlhf feedback retract` and the report."""

from collections.abc import Collection
from pathlib import Path

from rlhf_core.rounds.history import SFT, name_of, read_outcomes, read_standing


def _last_clean_round(root: Path, labellers: Collection[str], batches: Collection[str]) -> int:
    """Return the last promoted round of this line that has learnt from none of these, or else `SFT`."""
    first_of_line = read_standing(root).first
    for outcome in reversed(read_outcomes(root)):
        is_clean = outcome.judgements.keys().isdisjoint(labellers) and set(outcome.recorded).isdisjoint(batches)
        if outcome.promoted and outcome.number >= first_of_line and is_clean:
            return outcome.number
    return SFT


def rollback_advice(root: Path, labellers: Collection[str] = (), batches: Collection[str] = ()) -> str:
    """Return a clause with the command that goes back to a model that has learnt from none of these.

    `batches` are those of recorded conversations.
    """
    number = _last_clean_round(root, labellers, batches)
    target = "sft" if number == SFT else number
    return f"`rlhf rollback {target}` goes back to {name_of(number)}"
