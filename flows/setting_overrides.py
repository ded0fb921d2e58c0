"""Writes a run's `--set` changes to the settings files, and takes them back if the run refuses its input."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlhf_core.config.files import SCHEMAS, Settings, load_settings, update_settings
from rlhf_core.config.yaml_files import write_atomically
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.errors import DoesNotFitError, InputError
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.inputs.links import refresh_links
from rlhf_core.workspace.inputs.start_link import link_start_if_found

from .messages import say


@contextmanager
def changed_settings(root: Path, changes: Mapping[str, Any]) -> Iterator[None]:
    """Write `changes`. If the block then refuses its input, keep only those that training has already used."""
    began = time.time()
    old_files = None
    if _load_if_valid(root):
        old_files = {name: (root / name).read_bytes().decode() for name in SCHEMAS}
    written_settings = update_settings(root, changes)

    try:
        yield
    except (InputError, DoesNotFitError):
        used = _used_changes(root, changes, began)
        unused_keys = [key for key in changes if key not in used]
        # If the user has edited the files meanwhile, they stay as they are.
        if old_files and unused_keys and _load_if_valid(root) == written_settings:
            _restore(root, old_files, used)
            say(f"Not kept, as the run was refused: {', '.join(unused_keys)}.")
        raise


def _load_if_valid(root: Path) -> Settings | None:
    try:
        return load_settings(root)
    except InputError:
        return None


def _block_of(key: str) -> str:
    """Return the first part of a dotted key, such as `ppo` for `ppo.steps`."""
    return key.partition(".")[0]


def _used_changes(root: Path, changes: Mapping[str, Any], since: float) -> dict[str, Any]:
    """Return the changes that the results and checkpoints made after `since` depend on."""
    finished = set()
    for stage in STAGES:
        events = [event for event in Journal(root, stage).read() if event["time"] >= since]
        if any(event.get("outcome") == "finished" for event in events):
            finished.add(stage)
        elif any(event["kind"] == "step" for event in events):
            return dict(changes)  # the stage was training, and can resume only under the same settings

    if finished <= {"prepare"}:  # nothing was trained
        return {}

    used_blocks = set()
    for stage in finished | {"prepare"}:
        for key in STAGES[stage].settings:
            used_blocks.add(_block_of(key))
    return {key: value for key, value in changes.items() if _block_of(key) in used_blocks}


def _restore(root: Path, old_files: Mapping[str, str], kept_changes: Mapping[str, Any]) -> None:
    """Put the old settings files back with `kept_changes` in them, and update what follows from the settings."""
    for name, text in old_files.items():
        write_atomically(root / name, text)

    with suppress(InputError):  # the run's own refusal is the error to show
        settings = update_settings(root, kept_changes) if kept_changes else load_settings(root)
        refresh_links(root, settings.params)
        link_start_if_found(root, settings.params)
        refresh_fingerprints(root, settings.params)
