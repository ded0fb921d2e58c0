"""Records the runs of an earlier release under their upgraded inputs, so that they need not run again.

Runs are known by their inputs in `dvc.lock`, in DVC's run cache, in the store and in the logs of sampled answers.
"""

import copy
import functools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...config.documents import value_at
from ...config.files import PARAMS_FILE
from ...config.yaml_files import write_atomically
from ...errors import InputError, first_line
from ...runner.outputs import FINISHED, RECORD
from ...stages.table import STAGES
from ...storage.lineage import TARGETS_FILE
from ...storage.runs import WorkspaceStore
from ...storage.samples import sample_log
from ...storage.store import Store
from ..dvc.input_hashes import input_hashes
from ..dvc.run_records import DvcCache, Inputs, RunRecord, inputs_in, with_inputs
from . import MIGRATIONS
from .corrections import OldRun, faults_of, old_sample_log, wrong_settings_of
from .old_checkpoints import newest_state, old_runs
from .upgraded import UpgradedWorkspace

#: Added to the command that `dvc.lock` has for a stage. DVC then takes the stage for changed, and keeps its outputs.
OUTDATED = " # outdated by a correction"


def stage_of(record: RunRecord) -> str | None:
    """Return the built-in stage that a record, or an entry in `dvc.yaml`, runs."""
    # The user may have added to the command, so it need not be the whole of it.
    match = re.search(r"rlhf stage (\w+)", str(record.get("cmd", "")))
    if match and match[1] in STAGES:
        return match[1]
    return None


def is_old(record: RunRecord) -> bool:
    """Return whether this is the record of a built-in stage, in an earlier format."""
    return stage_of(record) is not None and TARGETS_FILE not in record.get("params", {})


def mark_outdated(record: dict[str, Any]) -> None:
    """Change a record of `dvc.lock` so that its stage runs again."""
    record["cmd"] = str(record["cmd"]).removesuffix(OUTDATED) + OUTDATED


@dataclass(frozen=True)
class MigratedRun:
    """An old run in the present format, and what was wrong with it."""

    stage: str
    #: They say what the run really did, so they differ from the upgraded settings where a wrong default had an effect.
    inputs: Inputs
    #: Each is described in words, for the user.
    wrong_settings: list[str]
    faults: list[str]


def migrate_run(run: OldRun, workspace: UpgradedWorkspace) -> MigratedRun:
    """Convert an old run's inputs to the present format, and find out what was wrong with it. Writes nothing."""
    inputs = copy.deepcopy(run.inputs)
    for migration in MIGRATIONS:
        migration.migrate_inputs(run.stage, inputs, workspace)

    reasons = []
    for setting in wrong_settings_of(run, workspace):
        inputs[PARAMS_FILE][run.stage][setting.key] = setting.value
        reasons.append(setting.reason)
    return MigratedRun(run.stage, inputs, reasons, faults_of(run, workspace))


def _read_file(folder: Path, path: str) -> bytes | None:
    if not (folder / path).is_file():
        return None
    return (folder / path).read_bytes()


def _recorded_run(record: RunRecord, cache: DvcCache, root: Path) -> OldRun:
    """Describe a recorded run, whose outputs are read from DVC's cache, its remote, or else the workspace."""

    def read(path: str) -> bytes | None:
        try:
            return cache.read_output(record, path) or _read_file(root, path)
        except Exception as error:  # the remote's file system has its own errors
            raise InputError(f"The upgrade needs {path}, and DVC's remote failed ({first_line(error)}).") from None

    return OldRun(str(stage_of(record)), inputs_in(record), read)


def _migrate_user_stage(record: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Keep a stage of the user's up to date, where it depends on settings that the upgrade rewrites."""
    values = record.get("params", {}).get(PARAMS_FILE, {})
    tracks_whole_file = values.keys() == before.keys()
    keys = list(after) if tracks_whole_file else list(values)
    for key in keys:
        # `...` stands for a missing key on both sides.
        was_up_to_date = values.get(key, ...) == value_at(before, key)
        if was_up_to_date:
            values[key] = json.loads(json.dumps(value_at(after, key)))  # without YAML's comments and anchors


def migrate_lock(
    records: dict[str, Any],
    workspace: UpgradedWorkspace,
    cache: DvcCache,
    params_before: Mapping[str, Any],
    params_after: Mapping[str, Any],
) -> dict[str, list[str]]:
    """Convert the records of `dvc.lock` in place, and return what was wrong with each stage's run."""
    corrections = {}
    for name, record in list(records.items()):
        if stage_of(record) != name:
            _migrate_user_stage(record, params_before, params_after)
        elif is_old(record):
            migrated = migrate_run(_recorded_run(record, cache, workspace.root), workspace)
            records[name] = with_inputs(record, migrated.inputs)
            if migrated.faults:
                mark_outdated(records[name])
            if migrated.wrong_settings or migrated.faults:
                corrections[name] = migrated.wrong_settings + migrated.faults
    return corrections


def migrate_run_cache(workspace: UpgradedWorkspace, cache: DvcCache, locked: Mapping[str, RunRecord]) -> None:
    """Add converted records to DVC's run cache, so that going back to earlier settings still restores their models.

    The prepared data and the evaluations of earlier settings are not converted, and will be made anew. `locked` are the
    converted records of `dvc.lock`.
    """
    local_cache = replace(cache, remote=None)
    old_records = [record for record in local_cache.runs() if is_old(record)]
    for record in old_records:
        stage = str(stage_of(record))
        if stage == "prepare" or stage.startswith("evaluate_"):
            continue
        run = OldRun(stage, inputs_in(record), functools.partial(local_cache.read_output, record))
        migrated = migrate_run(run, workspace)
        if not migrated.faults:
            local_cache.add_run(with_inputs(record, migrated.inputs))

    for record in locked.values():
        if stage_of(record) and not str(record["cmd"]).endswith(OUTDATED):
            local_cache.add_run(record)


def _old_records_of(stage: str, records: list[RunRecord]) -> list[RunRecord]:
    return [record for record in records if stage_of(record) == stage and is_old(record)]


def _present_old_inputs(root: Path, stage: str) -> Inputs | None:
    """Return the inputs that a stage has now, if they are in an earlier format. An interrupted run had these."""
    with suppress(InputError, KeyError):  # an input is missing, or the user has removed the stage
        inputs = input_hashes(root, stage)
        if TARGETS_FILE not in inputs:
            return inputs
    return None


def unlabelled_checkpoints(
    workspace: UpgradedWorkspace, store: WorkspaceStore, records: list[RunRecord]
) -> Iterator[tuple[Store, MigratedRun]]:
    """Yield each old folder of checkpoints that belongs to a recorded run or to the present settings, with its run."""
    for stage_folder in (store.store / "checkpoints").children():
        stage = stage_folder.name
        if stage not in STAGES:
            continue

        known_inputs = [inputs_in(record) for record in _old_records_of(stage, records)]
        present_inputs = _present_old_inputs(workspace.root, stage)
        if present_inputs is not None:
            known_inputs.append(present_inputs)

        for place, inputs in old_runs(store, stage, known_inputs):
            state = newest_state(place) if stage == "ppo" else None
            history = state["history"] if state else ()
            yield place, migrate_run(OldRun(stage, inputs, steps_so_far=history), workspace)


def copy_samples(workspace: UpgradedWorkspace, cache: DvcCache, records: list[RunRecord]) -> None:
    """Copy the answers that RL runs stored to the folders that their new inputs name.

    The old folders are left to be deleted like any other old log.
    """
    root = workspace.root
    runs = [_recorded_run(record, cache, root) for record in _old_records_of("ppo", records)]
    present_inputs = _present_old_inputs(root, "ppo")
    if present_inputs is not None:
        runs.append(OldRun("ppo", present_inputs))

    for run in reversed(runs):
        old_folder = old_sample_log(run, workspace).folder
        if not old_folder.exists():
            continue
        new_folder = sample_log(root, migrate_run(run, workspace).inputs).folder
        if not new_folder.exists():
            shutil.copytree(old_folder, new_folder)


def migrate_unrecorded(workspace: UpgradedWorkspace) -> None:
    """Convert the results that were finished when DVC was killed, so that they are kept unless they have a fault."""
    for file in (workspace.root / FINISHED).glob(f"*/{RECORD}"):
        stage = file.parent.name
        record = json.loads(file.read_bytes())
        if stage not in STAGES or TARGETS_FILE in record["inputs"]:
            continue

        run = OldRun(stage, record["inputs"], functools.partial(_read_file, file.parent))
        migrated = migrate_run(run, workspace)
        if stage != "prepare" and not migrated.faults:
            record["inputs"] = migrated.inputs
            write_atomically(file, json.dumps(record))
