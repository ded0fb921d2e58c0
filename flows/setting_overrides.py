"""Writing a run's `--set` changes, and taking them back if the run refuses its input."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlhf_core.config.files import SCHEMAS, Settings, load_settings, update_settings
from rlhf_core.config.yaml_files import write_whole
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.errors import DoesNotFitError, InputError
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.inputs.links import refresh_links

from .messages import say


@contextmanager
def changed_settings(root: Path, changes: Mapping[str, Any]) -> Iterator[None]:
    """Write `changes`. If the block then refuses its input, keep only those that training has already used."""
    began, before = time.time(), _texts(root) if _is_valid(root) else None
    settings = update_settings(root, changes)
    try:
        yield
    except (InputError, DoesNotFitError):
        kept = _used(root, changes, began)
        if before and len(kept) < len(changes) and _is_unedited(root, settings):
            _put_back(root, before, kept)
            say(f"Not kept, as the run was refused: {', '.join(key for key in changes if key not in kept)}.")
        raise


def _texts(root: Path) -> dict[str, str]:
    return {name: (root / name).read_bytes().decode() for name in SCHEMAS}


def _is_valid(root: Path) -> bool:
    try:
        load_settings(root)
    except InputError:
        return False
    return True


def _is_unedited(root: Path, written: Settings) -> bool:
    """Whether the files still hold what this run wrote."""
    return _is_valid(root) and load_settings(root) == written


def _used(root: Path, changes: Mapping[str, Any], since: float) -> dict[str, Any]:
    """The changes that the results and checkpoints made after `since` depend on."""
    finished = []
    for stage in STAGES:
        events = [event for event in Journal(root, stage).read() if event["time"] >= since]
        if any(event.get("outcome") == "finished" for event in events):
            finished.append(stage)
        elif any(event["kind"] == "step" for event in events):
            return dict(changes)  # it was training, and can resume only under the same settings
    if set(finished) <= {"prepare"}:
        return {}
    blocks = {key.partition(".")[0] for stage in ("prepare", *finished) for key in STAGES[stage].settings}
    return {key: value for key, value in changes.items() if key.partition(".")[0] in blocks}


def _put_back(root: Path, texts: Mapping[str, str], kept: Mapping[str, Any]) -> None:
    for name, text in texts.items():
        write_whole(root / name, text)
    with suppress(InputError):  # the refusal is the error to show
        params = (update_settings(root, kept) if kept else load_settings(root)).params
        refresh_links(root, params)
        refresh_fingerprints(root, params.data)
