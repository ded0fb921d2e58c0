"""Bringing a workspace that an earlier release made up to this one, with no stage made stale.

The steps come in an order in which DVC finds every stage as fresh after each of them as before. What is still to do
is read from the files themselves, so an upgrade that was killed is simply run again.
"""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE, load_settings, update_settings, workspace_format
from ..config.later_settings import LATER_DEFAULTS
from ..config.params import FORMAT
from ..config.yaml_files import read_yaml, write_whole, write_yaml
from ..errors import InputError
from ..rounds.history import read_outcomes
from ..stages.inputs import ADOPTED_FILE, adopted_hashes
from ..stages.table import STAGES, StageDef
from ..storage.journal import workspace_lock
from .dvc_file import DVC_FILE, respell_chosen, stage_entry, update_chosen
from .dvc_records import LOCK_FILE, upgrade_run_cache, upgraded_record, written_value
from .earlier_tokens import corrections
from .imported import IMPORT_LINKS, imported_files, lock_entry
from .links import LINKS, refresh_links
from .own_checks import own_checks


@dataclass(frozen=True)
class Step:
    """A change to one file."""

    description: str
    apply: Callable[[], Any]


def _new_inputs(root: Path) -> Iterator[Step]:
    """Make the links, and write the settings, that `dvc.yaml` is about to name."""
    params = read_yaml(root / PARAMS_FILE)
    for stage in STAGES.values():
        for path in stage.deps:
            if path.startswith(LINKS) and not ((root / path).exists() or (root / path).is_symlink()):
                yield Step(f"{path}: create it", lambda: refresh_links(root, load_settings(root).params))
        for key in stage.settings:
            if key in LATER_DEFAULTS and written_value(params, key) is ...:
                write = functools.partial(update_settings, root, {key: LATER_DEFAULTS[key]})
                yield Step(f"{PARAMS_FILE}: add {key}, with its default", write)


def _imports(root: Path) -> Iterator[Step]:
    """Note the imported modules that `dvc.yaml` is about to track, so that a half-done stage finds its checkpoints."""
    params, entries = read_yaml(root / PARAMS_FILE), read_yaml(root / DVC_FILE).get("stages", {})
    lacking = {
        link
        for name, stage in STAGES.items()
        for link in stage.added
        if "cmd" in entries.get(name, ()) and link not in entries[name].get("deps", ())
    }
    used = [link for link in IMPORT_LINKS if link in lacking and imported_files(root, link, params)]
    hashes = adopted_hashes(root) | {link: lock_entry(root, link, params)["md5"] for link in used}

    def write() -> None:
        refresh_links(root, load_settings(root).params)
        write_whole(root / ADOPTED_FILE, json.dumps(hashes, indent=2) + "\n")

    if hashes != adopted_hashes(root):
        yield Step(f"{ADOPTED_FILE}: take the modules that your functions import as they are now", write)


def _upgrade_records(root: Path, stage: StageDef) -> None:
    params, lock = read_yaml(root / PARAMS_FILE), read_yaml(root / LOCK_FILE)
    record = lock["stages"][stage.name]
    upgrade_run_cache(root, stage, record["cmd"], params)
    lock["stages"][stage.name] = upgraded_record(root, record, stage, params)
    write_yaml(root / LOCK_FILE, lock)


def _records(root: Path) -> Iterator[Step]:
    """Update `dvc.lock`. DVC ignores a dependency there that `dvc.yaml` does not have yet."""
    params = read_yaml(root / PARAMS_FILE)
    records = read_yaml(root / LOCK_FILE).get("stages", {}) if (root / LOCK_FILE).exists() else {}
    for name, record in records.items():
        stage = STAGES.get(name) or StageDef(name, "", (), (), ())  # the user's own may track our settings too
        if upgraded_record(root, record, stage, params) != record:
            description = f"{LOCK_FILE}: keep the last run of {name} valid under its new dependencies"
            yield Step(description, functools.partial(_upgrade_records, root, stage))


def _graph(root: Path) -> Iterator[Step]:
    """Add to `dvc.yaml`. A stage or a dependency that the user took out, of those that they had, stays out."""
    document, additions = read_yaml(root / DVC_FILE), []
    entries = document.get("stages", {})
    for name, stage in STAGES.items():
        if stage.since > workspace_format(root):
            new = stage_entry(stage, read_yaml(root / PARAMS_FILE))
            if name not in entries:
                entries[name] = new
                additions.append(f"the stage {name}")
            elif entries[name].get("cmd") != new["cmd"]:
                raise InputError(
                    f"This release has a stage {name} of its own. Rename yours in {DVC_FILE} and {LOCK_FILE}."
                )
        for item in stage.added if "cmd" in entries.get(name, ()) else ():
            key = "deps" if item in stage.deps else "params"
            if item not in (listed := entries[name].setdefault(key, [])):
                if getattr(listed, "anchor", None) and listed.anchor.value:  # other stages share that list
                    listed = entries[name][key] = list(listed)
                listed.append(item)
                additions.append(f"{item} to {name}")
    if additions:
        write = functools.partial(write_yaml, root / DVC_FILE, document, indent_lists=True)
        yield Step(f"{DVC_FILE}: add {', '.join(additions)}", write)


def _chosen(root: Path) -> Iterator[Step]:
    for change in respell_chosen(read_yaml(root / DVC_FILE).get("stages", {}), read_yaml(root / PARAMS_FILE)):
        yield Step(f"{DVC_FILE}: {change}", functools.partial(update_chosen, root))


def _format(root: Path) -> Iterator[Step]:
    def write() -> None:
        params = read_yaml(root / PARAMS_FILE)
        params["format"] = FORMAT
        write_yaml(root / PARAMS_FILE, params)

    if (old := workspace_format(root)) != FORMAT:
        yield Step(f"{PARAMS_FILE}: raise the format from {old} to {FORMAT}", write)


def _new_checks(root: Path) -> list[str]:
    """Name the user's stages that the first release's rounds ignored, and that a round now runs."""
    has_own = read_yaml(root / DVC_FILE).get("stages", {}).keys() - STAGES.keys()
    names = own_checks(root, load_settings(root).params) if has_own and read_outcomes(root) else []
    remedy = "on every candidate. To keep them out, set rounds.gate.stages to []"
    return [f"Rounds now run your stages {', '.join(names)} as checks of the gate, {remedy}."] if names else []


def pending_steps(root: Path) -> list[Step]:
    """List what an upgrade would change. Writes nothing."""
    load_settings(root)
    return [*_new_inputs(root), *_imports(root), *_records(root), *_graph(root), *_chosen(root), *_format(root)]


def upgrade(root: Path) -> list[str]:
    """Upgrade the workspace, whose `run` lock the caller holds, and say what was changed and what was kept."""
    if not pending_steps(root):
        return []
    with workspace_lock(root, "stage", wait=10):  # plain `dvc repro` holds only this one
        steps = pending_steps(root)
        was_older = workspace_format(root) < FORMAT
        for step in steps:
            step.apply()
        kept = [*corrections(root), *_new_checks(root)] if was_older else []
    return [*(step.description for step in steps), *kept]
