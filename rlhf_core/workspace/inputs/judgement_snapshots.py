"""Which judgements the stages learn from, and which models have learnt from whose."""

from contextlib import suppress
from pathlib import Path

from ...config.files import load_settings, workspace_format
from ...config.params import FORMAT, NO_REWARD, Params
from ...config.reward_kinds import kind_of
from ...errors import InputError
from ...feedback.index import Index, index_in_memory, open_index
from ...models.files import ModelSource, find_model
from ...models.remote_code import consent_to_code
from ...rounds.history import read_outcomes, standing, tag_of
from ...rounds.human_review import is_waiting
from ...stage_inputs.snapshots import JUDGED_PAIRS, RATINGS, read_snapshot, write_snapshot
from ...storage.journal import BusyError, workspace_lock
from ...storage.lineage import labellers_behind
from ...training.held_out_judgements import without_held_out
from ..dvc.versioning import RAW
from ..git import tags
from ..locks import between_runs
from .judgement_recovery import recover_judgements

#: The gate's pairs answer held-out prompts, so nothing learns from them.
_USABLE = "SELECT id FROM live WHERE purpose IS NOT 'gate' AND choice IN ({}) ORDER BY id"
_CHOICES = {JUDGED_PAIRS: "'first', 'second'", RATINGS: "'good', 'bad', 'both_bad'"}
_UNTRAINABLE = "reward.from is not a decoder with one score, and only such a model can be trained here"


def _is_trainable(root: Path, source: str) -> bool:
    """Whether a reward model is a decoder with one score. Raises `InputError` if it cannot be opened."""
    from ...rewards.heads import has_score_head, inspect_reward_model  # it imports torch

    consent_to_code(load_settings(root).cluster.trust_remote_code)
    model = inspect_reward_model(find_model(root, ModelSource("reward.from", source)), f"reward.from: {source}")
    return model.head is not None and has_score_head(model.config)


def _why_reward_cannot_learn(root: Path, params: Params, has_pairs: bool) -> str | None:
    """Why `reward.from` cannot be trained. A model is opened only if there are pairs for it to learn from."""
    given = params.reward.from_
    if not given:
        return None
    if given == NO_REWARD:
        return "reward.from is none, so there is no reward model to learn from them"
    if kind_of(given) != "model":
        return f"reward.from is a {kind_of(given)}, and only a reward model can learn from them"
    try:
        return _UNTRAINABLE if has_pairs and not _is_trainable(root, given) else None
    except InputError as error:
        return str(error).rstrip(".")


def _why_pins_stay(root: Path) -> str | None:
    """Why no stage takes in new judgements just now."""
    if is_waiting(root):
        return "a round is waiting for people's verdict, and ends first"
    if (root / ".git").exists() and tag_of(standing(root).next_number) in tags(root):
        return "an earlier round is checked out, and it keeps the judgements that it had"
    return None


def _why_not_refreshed(root: Path, params: Params, index: Index) -> str | None:
    has_pairs = bool(index.rows(_USABLE.format(_CHOICES[JUDGED_PAIRS]) + " LIMIT 1"))
    if reason := _why_reward_cannot_learn(root, params, has_pairs):
        return reason
    if not params.rounds.refresh_reward and (params.reward.from_ or read_outcomes(root)):
        return "rounds.refresh_reward is false, so the reward model takes in no new judgements"
    return _why_pins_stay(root)


def why_not_refreshed(root: Path, params: Params) -> str | None:
    """Why the reward model does not take in new judgements, if it does not."""
    with open_index(root) as index:
        return _why_not_refreshed(root, params, index)


def take_in(root: Path, params: Params, new: bool = True) -> bool:
    """Bring the pins up to date, and return whether one has changed. What is taken back or held out leaves them."""
    if not (root / RAW).exists():  # a clone that has not pulled its data
        return False
    if new:
        recover_judgements(root)
    changed = False
    with open_index(root) as index:
        obstacles = {JUDGED_PAIRS: _why_not_refreshed(root, params, index), RATINGS: _why_pins_stay(root)}
        is_read = {JUDGED_PAIRS: obstacles[JUDGED_PAIRS] != _UNTRAINABLE, RATINGS: params.dpo.is_unpaired}
        for pin, choices in _CHOICES.items():
            ids = index.column(_USABLE.format(choices)) if is_read[pin] else []
            if obstacles[pin] or not new:
                ids = sorted(set(ids).intersection(read_snapshot(root, pin)))
            changed |= write_snapshot(root, pin, without_held_out(root, index, ids, params.data.held_out))
    return changed


def drop_held_out(root: Path, params: Params) -> list[str]:
    """Take the judgements of held-out prompts out of the pins, and return the pins that had any."""
    changed = []
    for pin in _CHOICES:
        if (ids := read_snapshot(root, pin)) and (root / RAW).exists():
            with open_index(root) as index:
                if write_snapshot(root, pin, without_held_out(root, index, ids, params.data.held_out)):
                    changed.append(pin)
    return changed


def _count_waiting(root: Path, params: Params, index: Index) -> int:
    waiting = set(index.column(_USABLE.format(_CHOICES[JUDGED_PAIRS]))) - set(read_snapshot(root, JUDGED_PAIRS))
    return len(without_held_out(root, index, sorted(waiting), params.data.held_out))


def judgements_not_taken_in(root: Path, params: Params) -> int:
    """Count the judged pairs that the reward model could learn from, and that its pin does not list."""
    with open_index(root) as index:
        return _count_waiting(root, params, index)


def pairs_for_next_run(root: Path, params: Params) -> int:
    """Count the new judged pairs that the next run will retrain the reward model on. Writes nothing."""
    with index_in_memory(root) as index:
        return 0 if _why_not_refreshed(root, params, index) else _count_waiting(root, params, index)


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
