"""Upgrades a workspace that an earlier release made. Only the results that a bug fix changes become stale.

The whole upgrade is planned before anything is written. The files that show an upgrade to be due are written last, so
an upgrade that was killed is simply run again.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..config.files import (
    PARAMS_FILE,
    fill_in_defaults,
    migrate_documents,
    read_documents,
    validate_documents,
    workspace_format,
)
from ..config.migrations import migrate_round
from ..config.params import FORMAT, Params
from ..config.round import ROUND_FILE
from ..config.yaml_files import read_yaml, write_yaml
from ..feedback import log
from ..feedback.index import index_in_memory
from ..models import hub
from ..models.hub_commits import UNKNOWN_COMMIT, look_up_commit, read_commits, write_commits
from ..runtime.process_setup import scratch_folder
from ..stage_inputs.snapshots import JUDGED_PAIRS, RATINGS, read_snapshot, write_snapshot
from ..storage.journal import workspace_lock
from ..storage.runs import WorkspaceStore, open_store
from ..training.held_out_judgements import without_held_out
from .dvc.pipeline_file import DVC_FILE
from .dvc.repository import stages_up_to
from .dvc.run_records import LOCK_FILE, RunRecord, locked_records, open_cache, read_lock
from .dvc.versioning import RAW
from .inputs.judgement_recovery import recover_judgements
from .inputs.judgement_snapshots import pairs_for_next_run
from .inputs.link_targets import hub_models
from .inputs.links import LINKS, refresh_links
from .migrations import MIGRATIONS, runs, tokens
from .migrations.corrections import corrected_parsers
from .migrations.format_3 import has_targets
from .migrations.old_checkpoints import ADOPTED_FILE
from .migrations.upgraded import UpgradedWorkspace

#: The content of `params.yaml` and `cluster.yaml`, by file name.
Documents = dict[str, dict[str, Any]]


@dataclass
class UpgradePlan:
    """All that an upgrade will write, and what to tell the user about it."""

    #: The settings after the upgrade.
    params: Params
    #: To be called in order.
    writes: list[Callable[[], Any]] = field(default_factory=list)
    #: What the writes do, in words.
    changes: list[str] = field(default_factory=list)
    #: What was wrong with each stage's last run.
    corrections: dict[str, list[str]] = field(default_factory=dict)
    #: The folders of prepared data that change.
    wrong_data: list[str] = field(default_factory=list)
    #: Things that only the user can decide.
    warnings: list[str] = field(default_factory=list)


def _old_entries(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    """Return the built-in stages in `dvc.yaml` that have an earlier format. One that the user removed stays removed."""
    entries = pipeline.get("stages", {})
    return {name: entry for name, entry in entries.items() if runs.stage_of(entry) == name and not has_targets(entry)}


def _old_records(root: Path) -> list[RunRecord]:
    """Return the records of built-in stages in `dvc.lock` that have an earlier format."""
    records = locked_records(root)
    return [record for name, record in records.items() if runs.stage_of(record) == name and runs.is_old(record)]


def _has_old_entries(root: Path) -> bool:
    return bool(_old_entries(read_yaml(root / DVC_FILE)))


def needs_upgrade(root: Path) -> bool:
    """Return whether any file is of an earlier format. After a `git pull`, that may be `dvc.lock` alone."""
    return workspace_format(root) < FORMAT or _has_old_entries(root) or bool(_old_records(root))


def _upgraded_documents(root: Path) -> Documents:
    """Read the settings files, and convert them in memory."""
    # A `params.yaml` that states no format has the first one, if `dvc.yaml` is old too.
    assumed_format = 1 if _has_old_entries(root) else FORMAT

    documents = read_documents(root)
    if documents[PARAMS_FILE].get("format", assumed_format) < FORMAT:
        migrate_documents(documents)
        documents[PARAMS_FILE]["format"] = FORMAT
    fill_in_defaults(documents[PARAMS_FILE], validate_documents(documents).params)
    return documents


def _commits_in_use(root: Path, params: Mapping[str, Any]) -> dict[str, str]:
    """Find the commits of hub models that the results so far were made from: those that this machine last fetched."""
    used_by_results: set[str] = set()
    for record in _old_records(root):
        recorded_params = record.get("params", {}).get(PARAMS_FILE, {})
        used_by_results.update(hub_models(root, recorded_params))

    commits = read_commits(root)
    all_models = used_by_results.union(hub_models(root, params))
    for model in sorted(all_models - commits.keys()):
        name, _, revision = model.partition("@")
        folder = hub.cached_folder(name, revision)
        if folder:
            commits[model] = folder.name
        elif model in used_by_results:  # pinning it later would make those results stale
            commits[model] = look_up_commit(model) or UNKNOWN_COMMIT
    return commits


def _count_judgements(root: Path) -> int:
    with index_in_memory(root) as index:
        return index.count_live()


def _gather_judgements(root: Path, plan: UpgradePlan) -> None:
    """Move the judgements into the log, and warn if some have come back that were no longer in the workspace."""
    count_before = _count_judgements(root)
    recover_judgements(root)
    recovered = _count_judgements(root) - count_before
    if recovered > 0:
        plan.warnings.append(
            f"{recovered:,} judgements were no longer in {log.FOLDER}, and are back from DVC's copies. "
            "If you had deleted them on purpose, use `rlhf feedback retract` before the next run."
        )


def _note_wrong_data(plan: UpgradePlan, comparison: tokens.TokenComparison, records: dict[str, Any]) -> None:
    """Note which prepared data changes, and mark the record of `prepare` as outdated if that has to run again."""
    plan.wrong_data = [f"{tokens.PREPARED}/{kind}" for kind in comparison.wrong_kinds]
    if not comparison.fault:
        return

    has_run = "prepare" in records
    if has_run or comparison.wrong_kinds:
        plan.corrections["prepare"] = [comparison.fault]
    if has_run:
        runs.mark_outdated(records["prepare"])


def _plan_checkpoints(plan: UpgradePlan, workspace: UpgradedWorkspace, old_records: list[RunRecord]) -> None:
    """Plan to label the old folders of checkpoints, so that interrupted runs can resume."""
    impatient_store = replace(open_store(workspace.root, workspace.settings.cluster), patience=0)
    store = WorkspaceStore(workspace.root, impatient_store)
    for place, run in runs.unlabelled_checkpoints(workspace, store, old_records):
        plan.writes.append(partial(store.label, place, run.inputs))
        if run.wrong_settings:
            plan.corrections.setdefault(run.stage, run.wrong_settings)


def _warn_of_corrected_parsers(plan: UpgradePlan, records: Mapping[str, Any]) -> None:
    scoring_stages = [stage for stage in ("ppo", "rollout") if stage in records]
    if not scoring_stages:
        return
    parsers = corrected_parsers(plan.params)
    if parsers:
        plan.warnings.append(
            f"This release corrects the reading of {' and '.join(parsers)}. To train with that, run "
            f"`dvc repro --force --single-item {' '.join(scoring_stages)}`, and then `rlhf run`."
        )


def _plan_runs(
    plan: UpgradePlan, workspace: UpgradedWorkspace, before: Documents, after: Documents, scratch: Path
) -> None:
    """Plan the changes to checkpoints, to DVC's records and to the prepared data."""
    root = workspace.root
    cache = open_cache(root)
    lock = read_lock(root)
    records = lock.get("stages", {})
    # `records` is about to be converted in place, so it is copied.
    old_records = [*cache.runs(), *copy.deepcopy(list(records.values()))]

    plan.corrections = runs.migrate_lock(records, workspace, cache, before[PARAMS_FILE], after[PARAMS_FILE])
    comparison = tokens.prepare_again(workspace, scratch)
    _note_wrong_data(plan, comparison, records)
    _plan_checkpoints(plan, workspace, old_records)
    _warn_of_corrected_parsers(plan, records)

    plan.writes.append(partial(runs.copy_samples, workspace, cache, old_records))
    plan.writes.append(partial(runs.migrate_unrecorded, workspace))
    plan.writes.append(partial(runs.migrate_run_cache, workspace, cache, records))
    if records:
        plan.writes.append(partial(write_yaml, root / LOCK_FILE, lock))
        plan.changes.append(f"{LOCK_FILE}, DVC's run cache and the checkpoints: file each run under its new inputs")
    plan.writes.append(partial(tokens.replace_wrong_tokens, root, comparison, scratch))


def _plan_snapshots(plan: UpgradePlan, root: Path) -> None:
    """Plan to take the judgements of held-out prompts out of the snapshots that the stages learn from."""
    for stage, snapshot in (("reward", JUDGED_PAIRS), ("dpo", RATINGS)):
        ids = read_snapshot(root, snapshot)
        if not ids or not (root / RAW).exists():
            continue
        with index_in_memory(root) as index:
            kept = without_held_out(root, index, ids, plan.params.data.held_out)
        if kept != ids:
            plan.writes.append(partial(write_snapshot, root, snapshot, kept))
            plan.corrections.setdefault(stage, []).append("it learnt from judgements of held-out prompts")


def _plan_links(plan: UpgradePlan, root: Path) -> None:
    """Plan the changes to `data/links`."""
    plan.writes.append(partial(refresh_links, root, plan.params))
    _plan_snapshots(plan, root)
    plan.writes.append(partial((root / ADOPTED_FILE).unlink, missing_ok=True))
    plan.changes.append(f"{LINKS}: add the new links, what each stands for, and the commits of hub models")


def _plan_round_file(plan: UpgradePlan, root: Path) -> None:
    document = read_yaml(root / ROUND_FILE)
    migrate_round(document.get("round"))
    if document != read_yaml(root / ROUND_FILE):
        plan.writes.append(partial(write_yaml, root / ROUND_FILE, document))


def _changed_values(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Describe each setting that gets another value, as in `ppo.reward_clip from 10.0 to null`."""
    for name, old in before.items():
        if isinstance(old, Mapping):
            yield from _changed_values(old, after[name], f"{prefix}{name}.")
        elif old != after[name]:
            new = "null" if after[name] is None else after[name]
            yield f"{prefix}{name} from {old} to {new}"


def _plan_settings_files(plan: UpgradePlan, root: Path, before: Documents, after: Documents) -> None:
    for name in reversed(after):  # `params.yaml` states the format, so it is written last
        if after[name] == before[name]:
            continue
        plan.writes.append(partial(write_yaml, root / name, after[name]))
        changed_values = ", ".join(_changed_values(before[name], after[name]))
        if changed_values:
            plan.changes.append(f"{name}: change {changed_values}")
        else:
            plan.changes.append(f"{name}: write every setting out")


def _plan_dvc_file(plan: UpgradePlan, root: Path) -> None:
    pipeline = read_yaml(root / DVC_FILE)
    entries = _old_entries(pipeline)
    if not entries:
        return

    for name, entry in entries.items():
        for migration in MIGRATIONS:
            migration.migrate_entry(name, entry)
    plan.writes.append(partial(write_yaml, root / DVC_FILE, pipeline, indent_lists=True))
    plan.changes.append(f"{DVC_FILE}: add the new dependencies of {', '.join(entries)}")


@contextmanager
def _planned_upgrade(root: Path) -> Iterator[UpgradePlan]:
    """Plan the upgrade. The plan holds only inside the block, since its newly prepared data is deleted afterwards."""
    before = read_documents(root)
    after = _upgraded_documents(root)
    settings = validate_documents(after)
    workspace = UpgradedWorkspace(root, settings, _commits_in_use(root, after[PARAMS_FILE]))

    plan = UpgradePlan(settings.params)
    plan.writes.append(partial(write_commits, root, workspace.commits))
    plan.writes.append(partial(_gather_judgements, root, plan))
    if (root / log.FOLDER).exists():
        plan.changes.append("judgements: gather them inside .git, with any that only DVC's cache or remote still has")

    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        _plan_runs(plan, workspace, before, after, Path(scratch) / "prepared")
        _plan_links(plan, root)
        _plan_round_file(plan, root)
        _plan_settings_files(plan, root, before, after)
        _plan_dvc_file(plan, root)
        yield plan


def _reads_any(record: RunRecord, paths: Sequence[str]) -> bool:
    """Return whether a recorded run depends on one of these paths, or on something inside one."""
    for dependency in record.get("deps", ()):
        dependency_path = Path(dependency["path"])
        if any(dependency_path.is_relative_to(path) for path in paths):
            return True
    return False


def _downstream_stages(root: Path, plan: UpgradePlan) -> list[str]:
    """List the finished stages that have no correction of their own, but read something that a correction changes."""
    records = locked_records(root)
    changing_paths = list(plan.wrong_data)

    downstream = []
    for name in stages_up_to(root, []):
        record = records.get(name, {})
        is_corrected = name in plan.corrections
        reads_a_change = _reads_any(record, changing_paths)
        if reads_a_change and not is_corrected:
            downstream.append(name)
        # Of the outputs of `prepare`, only those in `wrong_data` change.
        if reads_a_change or (is_corrected and name != "prepare"):
            changing_paths += [output["path"] for output in record.get("outs", ())]
    return downstream


def _report(root: Path, plan: UpgradePlan) -> list[str]:
    """Return the lines that tell the user what changes, which stages will run again, and what is left to decide."""
    reruns = [f"{name} will run again: {'; '.join(reasons)}." for name, reasons in plan.corrections.items()]

    downstream = _downstream_stages(root, plan)
    if downstream:
        reruns.append(f"These follow from that, and will run again too: {', '.join(downstream)}.")

    new_pairs = pairs_for_next_run(root, plan.params)
    if new_pairs:
        reruns.append(
            f"{new_pairs:,} judged pairs are waiting, so the next run retrains the reward model, and the stages that "
            "read it run again. To keep it as it is, set rounds.refresh_reward to false after the upgrade."
        )

    if not reruns:
        reruns.append("No result here is known to be wrong, so nothing runs again.")
    return plan.changes + reruns + plan.warnings


def check_upgrade(root: Path) -> list[str]:
    """Return lines that say what an upgrade would change, and which stages would then run again. Writes nothing."""
    if not needs_upgrade(root):
        return []
    with _planned_upgrade(root) as plan:
        return _report(root, plan)


def upgrade(root: Path) -> list[str]:
    """Upgrade the workspace, and return lines that say what was changed and what will run again.

    The caller holds the workspace's `run` lock.
    """
    if not needs_upgrade(root):
        return []
    # A plain `dvc repro` holds only the stage lock.
    with workspace_lock(root, "stage", wait=10), _planned_upgrade(root) as plan:
        for write in plan.writes:
            write()
        return _report(root, plan)
