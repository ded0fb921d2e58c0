"""Freeing space, without losing a round or the progress of an interrupted stage."""

from contextlib import suppress
from pathlib import Path

from ..config.files import load_settings
from ..errors import InputError
from ..rounds.history import read_outcomes, tag_of
from ..stages.handover import forget_recorded
from ..stages.inputs import essential_inputs
from ..storage.access import probe_store
from ..storage.checkpoints import checkpoint_place, has_ended, open_store
from ..storage.journal import workspace_lock
from .git import tags
from .graph import input_hashes
from .scaffold import stage_names
from .versioning import collect_garbage, free_uploaded, has_remote, probe_remote
from .weight_links import share_weights


def clean(root: Path, on_remote: bool) -> tuple[int, int]:
    """Delete what nothing needs. Returns the number of folders removed from the store, and the cache bytes freed."""
    with workspace_lock(root, "run"), workspace_lock(root, "stage"):
        if untagged := sorted({tag_of(outcome.number) for outcome in read_outcomes(root)} - tags(root)):
            raise InputError(
                f"{untagged[0]} has no tag here, so its model would be deleted. "
                "`git fetch --tags` gets the tags of a clone, and `rlhf round` finishes a round that was cut short."
            )
        if on_remote:
            if not has_remote(root):
                raise InputError("DVC has no default remote to clean.")
            probe_remote(root)
        cluster = load_settings(root).cluster
        store = open_store(root, cluster)
        probe_store(store)
        unwanted = [place for name in ("models", "exports", "checks") for place in (store / name).children()]
        for stage in stage_names(root):
            places = (store / "checkpoints" / stage).children()
            ended = [place for place in places if has_ended(place)]
            unwanted += [] if cluster.keep_last_checkpoint else ended
            places = [place for place in places if place not in ended]
            if not places:
                continue
            with suppress(InputError):  # an input is missing, so nothing of this stage can be resumed now
                resumable = checkpoint_place(store, stage, essential_inputs(stage, input_hashes(root, stage), root))
                places = [place for place in places if place != resumable]
            unwanted += places
        for place in unwanted:
            place.remove()
        forget_recorded(root)
        share_weights(root)
        return len(unwanted), collect_garbage(root, on_remote)


def free_old_rounds(root: Path) -> int:
    """Delete the local copies of earlier rounds that DVC's remote holds. Returns the bytes freed."""
    with workspace_lock(root, "run"), workspace_lock(root, "stage"):
        if not has_remote(root):
            return 0
        probe_remote(root)
        return free_uploaded(root)
