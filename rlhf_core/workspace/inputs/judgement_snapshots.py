"""Keeps the snapshots of judgements up to date. They list the ids of the judgements that the stages learn from.

There are two: the judged pairs for the reward model, and the ratings for KTO. A judgement is *taken in* once a snapshot
lists it. That makes the stage stale, so it happens only between runs.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...config.files import load_settings, workspace_format
from ...config.params import FORMAT, NO_REWARD, Params
from ...config.reward_kinds import reward_kind_of
from ...errors import InputError
from ...feedback.index import Index, index_in_memory, open_index
from ...feedback.thumbs import is_thumb
from ...models.files import ModelSource, find_model
from ...models.remote_code import consent_to_code
from ...rounds.history import read_outcomes, read_standing, tag_of
from ...rounds.human_review import is_waiting
from ...stage_inputs.snapshots import JUDGED_PAIRS, RATINGS, read_snapshot, write_snapshot
from ...storage.journal import BusyError, workspace_lock
from ...storage.lineage import judgements_by_labeller
from ...training.held_out_judgements import without_held_out
from ..dvc.versioning import RAW
from ..git import tags
from ..locks import between_runs
from .judgement_recovery import recover_judgements
from .recorded_snapshots import drop_erased_prompts, thumbs_with_text

#: The choices that the reward model learns from, and those that KTO does.
_PAIR_CHOICES = ("first", "second")
_RATING_CHOICES = ("good", "bad", "both_bad")


@dataclass(frozen=True)
class _Obstacle:
    """Something that keeps new judgements out of a snapshot."""

    #: In words, for the user.
    reason: str
    #: Whether the judgements that the snapshot lists already have to leave it too.
    empties_snapshot: bool = False


def _is_trainable(root: Path, source: str) -> bool:
    """Return whether a reward model is a decoder with one score. Raises `InputError` if it cannot be opened."""
    from ...rewards.heads import has_score_head, inspect_reward_model  # it imports torch

    consent_to_code(load_settings(root).cluster.trust_remote_code)
    folder = find_model(root, ModelSource("reward.from", source))
    model = inspect_reward_model(folder, f"reward.from: {source}")
    return model.head is not None and has_score_head(model.config)


def _given_reward_obstacle(root: Path, params: Params, has_pairs: bool) -> _Obstacle | None:
    """Find out why `reward.from` cannot be trained. A model is opened only if there are pairs for it to learn from."""
    source = params.reward.from_
    if params.tasks and params.shared_reward == NO_REWARD:
        return _Obstacle("the tasks have rewards of their own, so there is no reward model to learn from them")
    if not source:
        return None
    if source == NO_REWARD:
        return _Obstacle("reward.from is none, so there is no reward model to learn from them")
    kind = reward_kind_of(source)
    if kind != "model":
        return _Obstacle(f"reward.from is a {kind}, and only a reward model can learn from them")
    if not has_pairs:
        return None

    try:
        is_trainable = _is_trainable(root, source)
    except InputError as error:
        return _Obstacle(str(error).rstrip("."))
    if is_trainable:
        return None
    reason = "reward.from is not a decoder with one score, and only such a model can be trained here"
    return _Obstacle(reason, empties_snapshot=True)


def _round_obstacle(root: Path) -> _Obstacle | None:
    """Find out whether the state of the rounds keeps new judgements out of both snapshots just now."""
    if is_waiting(root):
        return _Obstacle("a round is waiting for people's verdict, and ends first")
    if (root / ".git").exists() and tag_of(read_standing(root).next_number) in tags(root):
        return _Obstacle("an earlier round is checked out, and it keeps the judgements that it had")
    return None


def _pairs_obstacle(root: Path, params: Params, index: Index) -> _Obstacle | None:
    """Find out what keeps new judged pairs from the reward model, if anything does."""
    has_pairs = index.has_trainable(_PAIR_CHOICES)
    obstacle = _given_reward_obstacle(root, params, has_pairs)
    if obstacle:
        return obstacle
    if not params.rounds.refresh_reward and (params.reward.from_ or read_outcomes(root)):
        return _Obstacle("rounds.refresh_reward is false, so the reward model takes in no new judgements")
    return _round_obstacle(root)


def why_not_refreshed(root: Path, params: Params) -> str | None:
    """Say why the reward model takes in no new judgements, or return None if it does take them in."""
    with open_index(root) as index:
        obstacle = _pairs_obstacle(root, params, index)
    return obstacle.reason if obstacle else None


def _update_snapshot(root: Path, params: Params, index: Index, snapshot: str, ids: list[str], adds_new: bool) -> bool:
    """Make a snapshot list those of `ids` that are not held out, and return whether it has changed.

    Without `adds_new`, ids can only leave it.
    """
    if not adds_new:
        ids = sorted(set(ids).intersection(read_snapshot(root, snapshot)))
    return write_snapshot(root, snapshot, without_held_out(root, index, ids, params.data.held_out))


def _ratings(root: Path, index: Index, adds_new: bool) -> list[str]:
    """Return the ratings and thumbs that KTO may learn from.

    Without `adds_new`, a thumb keeps the verdict that the snapshot has. Otherwise a busy application would keep a round
    from ever ending.
    """
    thumbs = [item for item in read_snapshot(root, RATINGS) if is_thumb(item)]
    if adds_new:
        thumbs = index.thumbs()
    return sorted(index.trainable_ids(_RATING_CHOICES) + thumbs_with_text(root, thumbs))


def update_snapshots(root: Path, params: Params, new: bool = True) -> bool:
    """Bring the snapshots up to date, and return whether one has changed.

    Erased conversations, and judgements that were retracted or whose prompts are held out, always leave them. New
    judgements enter only with `new`, and only if nothing stands in their way.
    """
    if not (root / RAW).exists():  # a clone that has not pulled its data
        return False
    if new:
        recover_judgements(root)

    with open_index(root) as index:
        pairs_obstacle = _pairs_obstacle(root, params, index)
        adds_ratings = new and not _round_obstacle(root)

        pairs = index.trainable_ids(_PAIR_CHOICES)
        if pairs_obstacle and pairs_obstacle.empties_snapshot:
            pairs = []
        pairs_changed = _update_snapshot(root, params, index, JUDGED_PAIRS, pairs, new and not pairs_obstacle)

        ratings = []
        if params.dpo.is_unpaired:
            ratings = _ratings(root, index, adds_ratings)
        ratings_changed = _update_snapshot(root, params, index, RATINGS, ratings, adds_ratings)
    prompts_changed = drop_erased_prompts(root)
    return pairs_changed or ratings_changed or prompts_changed


def update_snapshots_if_idle(root: Path) -> bool:
    """Take in new judgements now, so that a plain `dvc repro` sees them.

    Returns False if a run is under way. That run keeps the judgements that it began with.
    """
    with suppress(BusyError), between_runs(root), workspace_lock(root, "stage"):
        if workspace_format(root) == FORMAT:
            update_snapshots(root, load_settings(root).params)
        return True
    return False


def drop_held_out(root: Path, params: Params) -> list[str]:
    """Take the judgements of held-out prompts out of the snapshots, and return the snapshots that had any."""
    changed = []
    for snapshot in (JUDGED_PAIRS, RATINGS):
        ids = read_snapshot(root, snapshot)
        if not ids or not (root / RAW).exists():
            continue
        with open_index(root) as index:
            kept = without_held_out(root, index, ids, params.data.held_out)
            if write_snapshot(root, snapshot, kept):
                changed.append(snapshot)
    return changed


def _count_new_pairs(root: Path, params: Params, index: Index) -> int:
    new_ids = set(index.trainable_ids(_PAIR_CHOICES)) - set(read_snapshot(root, JUDGED_PAIRS))
    return len(without_held_out(root, index, sorted(new_ids), params.data.held_out))


def count_new_pairs(root: Path, params: Params) -> int:
    """Count the judged pairs that the reward model could learn from, and that its snapshot does not list."""
    with open_index(root) as index:
        return _count_new_pairs(root, params, index)


def pairs_for_next_run(root: Path, params: Params) -> int:
    """Count the new judged pairs that the next run will retrain the reward model on. Writes nothing."""
    with index_in_memory(root) as index:
        if _pairs_obstacle(root, params, index):
            return 0
        return _count_new_pairs(root, params, index)


def models_that_learnt_from(root: Path, labeller: str) -> list[str]:
    """List the models and rounds that this labeller's judgements went into, directly or through a reward model."""
    models = [
        f"models/{path.name}" for path in sorted(root.glob("models/*")) if labeller in judgements_by_labeller(path)
    ]
    rounds = [tag_of(outcome.number) for outcome in read_outcomes(root) if labeller in outcome.judgements]
    return models + rounds
