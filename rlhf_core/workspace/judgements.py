"""Which judgements the stages learn from, and which models have learnt from whose."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..config.files import load_settings, workspace_format
from ..config.params import FORMAT, NO_REWARD, Params
from ..feedback.index import open_index
from ..rewards.sources import kind_of
from ..rounds.history import read_outcomes, tag_of
from ..rounds.people import is_waiting
from ..stages.held_out import without_held_out
from ..stages.pins import JUDGED_PAIRS, RATINGS, read_pin, write_pin
from ..storage.journal import BusyError, workspace_lock
from ..storage.lineage import labellers_behind
from .versioning import RAW

#: The gate's pairs answer held-out prompts, so nothing learns from them.
_USABLE = "SELECT id FROM live WHERE purpose IS NOT 'gate' AND choice IN ({}) ORDER BY id"
_CHOICES = {JUDGED_PAIRS: "'first', 'second'", RATINGS: "'good', 'bad', 'both_bad'"}


def why_not_refreshed(root: Path, params: Params) -> str | None:
    """Why the reward model does not take in new judgements, if it does not."""
    given = params.reward.from_
    if given and (given == NO_REWARD or kind_of(given) != "model"):
        return "reward.from names no model that could learn from them"
    if not params.rounds.refresh_reward and (given or read_outcomes(root)):
        return "the reward model takes in no new judgements until you set rounds.refresh_reward"
    return "a round is waiting for people's verdict, and ends first" if is_waiting(root) else None


def take_in(root: Path, params: Params, new: bool = True) -> bool:
    """Bring the pins up to date, and return whether one has changed. What is taken back or held out leaves them."""
    if not (root / RAW).exists():  # a clone that has not pulled its data
        return False
    takes_new = {JUDGED_PAIRS: not why_not_refreshed(root, params), RATINGS: not is_waiting(root)}
    changed = False
    with open_index(root) as index:
        for pin, choices in _CHOICES.items():
            ids = index.column(_USABLE.format(choices)) if pin != RATINGS or params.dpo.is_unpaired else []
            if not (new and takes_new[pin]):
                ids = sorted(set(ids).intersection(read_pin(root, pin)))
            changed |= write_pin(root, pin, without_held_out(root, index, ids, params.data.held_out))
    return changed


def drop_held_out(root: Path, params: Params) -> list[str]:
    """Take the judgements of held-out prompts out of the pins, and return the pins that had any."""
    changed = []
    for pin in _CHOICES:
        if (ids := read_pin(root, pin)) and (root / RAW).exists():
            with open_index(root) as index:
                if write_pin(root, pin, without_held_out(root, index, ids, params.data.held_out)):
                    changed.append(pin)
    return changed


def judgements_not_taken_in(root: Path, params: Params) -> int:
    """Count the judged pairs that the reward model could learn from, and that its pin does not list."""
    with open_index(root) as index:
        waiting = set(index.column(_USABLE.format(_CHOICES[JUDGED_PAIRS]))) - set(read_pin(root, JUDGED_PAIRS))
        return len(without_held_out(root, index, sorted(waiting), params.data.held_out))


@contextmanager
def run_lock(root: Path) -> Iterator[None]:
    """Take the workspace's `run` lock. If a command for feedback has it, that is waited for."""
    with ExitStack() as stack:
        with workspace_lock(root, "feedback run", wait=math.inf):
            stack.enter_context(workspace_lock(root, "run"))
        yield


@contextmanager
def between_runs(root: Path) -> Iterator[None]:
    """Hold the workspace, or raise `BusyError`. A round that comes due meanwhile waits, and is not skipped."""
    with workspace_lock(root, "feedback run", wait=1), workspace_lock(root, "run"):
        yield


def take_in_if_idle(root: Path) -> bool:
    """Let a plain `dvc repro` see new judgements. Returns False if a run is under way, which keeps those it has."""
    with suppress(BusyError), between_runs(root), workspace_lock(root, "stage"):
        if workspace_format(root) == FORMAT:
            take_in(root, load_settings(root).params)
        return True
    return False


def models_that_learnt_from(root: Path, labeller: str) -> list[str]:
    """Name the models and rounds that this labeller's judgements went into, directly or through a reward model."""
    folders = [f"models/{path.name}" for path in sorted(root.glob("models/*")) if labeller in labellers_behind(path)]
    return folders + [tag_of(outcome.number) for outcome in read_outcomes(root) if labeller in outcome.judgements]
