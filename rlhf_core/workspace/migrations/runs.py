"""Files the runs of an earlier release under their upgraded inputs: in DVC's records, and in the store."""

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
from ...config.yaml_files import write_whole
from ...errors import InputError, first_line
from ...runner.outputs import FINISHED, RECORD
from ...stages.table import STAGES
from ...storage.journal import FOLDER
from ...storage.lineage import TARGETS_FILE
from ...storage.runs import WorkspaceStore
from ...storage.samples import sample_log
from ...storage.store import Store
from ..dvc.input_hashes import input_hashes
from ..dvc.run_records import DvcCache, Inputs, Record, inputs_in, with_inputs
from . import MIGRATIONS
from .corrections import OldRun, faults_of, settings_in_effect
from .old_checkpoints import newest_state, old_name, old_runs
from .upgraded import Upgraded

#: Added to the command that `dvc.lock` has for a stage. DVC then takes the stage for changed, and keeps its outputs.
OUTDATED = " # outdated by a correction"


def stage_of(record: Record) -> str | None:
    """The stage of ours that a record, or an entry in `dvc.yaml`, is of. The user may have added to its command."""
    called = re.search(r"rlhf stage (\w+)", str(record.get("cmd", "")))
    return called[1] if called and called[1] in STAGES else None


def is_old(record: Record) -> bool:
    return bool(stage_of(record)) and TARGETS_FILE not in record.get("params", {})


@dataclass(frozen=True)
class Migrated:
    #: They say what the run really did, so they differ from the upgraded settings where a wrong default had an effect.
    inputs: Inputs
    wrong_settings: list[str]
    faults: list[str]


def migrate_run(run: OldRun, workspace: Upgraded) -> Migrated:
    inputs = copy.deepcopy(run.inputs)
    for migration in MIGRATIONS:
        migration.migrate_inputs(run.stage, inputs, workspace)
    wrong_settings = []
    for key, value, reason in settings_in_effect(run, workspace):
        inputs[PARAMS_FILE][run.stage][key] = value
        wrong_settings.append(reason)
    return Migrated(inputs, wrong_settings, faults_of(run, workspace))


def _read_file(folder: Path, path: str) -> bytes | None:
    return (folder / path).read_bytes() if (folder / path).is_file() else None


def _locked_run(record: Record, cache: DvcCache, root: Path) -> OldRun:
    def read(path: str) -> bytes | None:
        try:
            return cache.read_output(record, path) or _read_file(root, path)
        except Exception as error:  # the remote's file system has its own errors
            raise InputError(f"The upgrade needs {path}, and DVC's remote failed ({first_line(error)}).") from None

    return OldRun(str(stage_of(record)), inputs_in(record), read)


def _follow_settings(record: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Keep a stage of the user's up to date, where it tracks settings that the upgrade rewrites."""
    values = record.get("params", {}).get(PARAMS_FILE, {})
    tracks_all = values.keys() == before.keys()
    keys = list(after if tracks_all else values)
    for key in keys:
        if values.get(key, ...) == value_at(before, key):
            values[key] = json.loads(json.dumps(value_at(after, key)))


def migrate_lock(
    records: dict[str, Any],
    workspace: Upgraded,
    cache: DvcCache,
    params: tuple[Mapping[str, Any], Mapping[str, Any]],
) -> dict[str, list[str]]:
    """Change the records of `dvc.lock`. `params` is that file before and after. Returns what each stage got wrong."""
    corrections = {}
    for name, record in list(records.items()):
        if stage_of(record) != name:
            _follow_settings(record, *params)
        elif is_old(record):
            migrated = migrate_run(_locked_run(record, cache, workspace.root), workspace)
            records[name] = with_inputs(record, migrated.inputs)
            if migrated.faults:
                mark_outdated(records[name])
            if reasons := migrated.wrong_settings + migrated.faults:
                corrections[name] = reasons
    return corrections


def mark_outdated(record: dict[str, Any]) -> None:
    record["cmd"] = str(record["cmd"]).removesuffix(OUTDATED) + OUTDATED


def migrate_run_cache(workspace: Upgraded, cache: DvcCache, locked: Mapping[str, Record]) -> None:
    """Let earlier settings still restore their models. Data and evaluations of other settings are made anew."""
    cache = replace(cache, remote_files=None)
    for record in filter(is_old, list(cache.runs())):
        stage = str(stage_of(record))
        if stage == "prepare" or stage.startswith("evaluate_"):
            continue
        run = OldRun(stage, inputs_in(record), functools.partial(cache.read_output, record))
        migrated = migrate_run(run, workspace)
        if not migrated.faults:
            cache.add_run(with_inputs(record, migrated.inputs))
    for record in locked.values():
        if stage_of(record) and not str(record["cmd"]).endswith(OUTDATED):
            cache.add_run(record)


def _known_inputs(root: Path, stage: str, records: list[Record]) -> Iterator[Inputs]:
    yield from (inputs_in(record) for record in records if stage_of(record) == stage and is_old(record))
    with suppress(InputError, KeyError):  # an input is missing, or the user has removed the stage
        if TARGETS_FILE not in (present := input_hashes(root, stage)):
            yield present


def unlabelled_checkpoints(
    workspace: Upgraded, store: WorkspaceStore, records: list[Record]
) -> Iterator[tuple[str, Store, Migrated]]:
    """Find the checkpoints of the present settings and of the recorded runs. Yields the stage, folder and run."""
    root = workspace.root
    for stage in [place.name for place in (store.store / "checkpoints").children() if place.name in STAGES]:
        for place, inputs in old_runs(store, stage, list(_known_inputs(root, stage, records))):
            state = newest_state(place) if stage == "ppo" else None
            run = OldRun(stage, inputs, steps_so_far=state["history"] if state else ())
            yield stage, place, migrate_run(run, workspace)


def copy_samples(workspace: Upgraded, cache: DvcCache, records: list[Record]) -> None:
    """File RL's stored answers under their runs' new inputs. The old folders go as the oldest logs always do."""
    root = workspace.root
    runs = [_locked_run(record, cache, root) for record in records if stage_of(record) == "ppo" and is_old(record)]
    runs += [OldRun("ppo", inputs) for inputs in _known_inputs(root, "ppo", [])]
    for run in reversed(runs):
        old = root / FOLDER / "samples" / old_name(root, "ppo", run.inputs)
        if old.exists():
            new = sample_log(root, migrate_run(run, workspace).inputs).folder
            if not new.exists():
                shutil.copytree(old, new)


def migrate_unrecorded(workspace: Upgraded) -> None:
    """Keep the results that were finished when DVC was killed, unless they have a fault."""
    for file in (workspace.root / FINISHED).glob(f"*/{RECORD}"):
        record = json.loads(file.read_bytes())
        if file.parent.name in STAGES and TARGETS_FILE not in record["inputs"]:
            run = OldRun(file.parent.name, record["inputs"], functools.partial(_read_file, file.parent))
            migrated = migrate_run(run, workspace)
            if run.stage != "prepare" and not migrated.faults:
                write_whole(file, json.dumps(record | {"inputs": migrated.inputs}))
