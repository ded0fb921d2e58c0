"""Brings a workspace that an earlier release made up to this one. Only what a correction changes becomes stale.

All is worked out before anything is written. The files that say that an upgrade is due come last, so one that was
killed is simply run again.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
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
    settings_of,
    workspace_format,
)
from ..config.migrations import migrate_round
from ..config.params import FORMAT, Params
from ..config.round import ROUND_FILE
from ..config.yaml_files import read_yaml, write_yaml
from ..feedback import log
from ..feedback.index import index_in_memory
from ..models import hub
from ..models.hub_commits import UNKNOWN, look_up, read_commits, write_commits
from ..runtime.process_setup import scratch_folder
from ..stage_inputs.snapshots import JUDGED_PAIRS, RATINGS, read_snapshot, write_snapshot
from ..storage.journal import workspace_lock
from ..storage.runs import WorkspaceStore, open_store
from ..training.held_out_judgements import without_held_out
from .dvc.pipeline_file import DVC_FILE
from .dvc.repository import stages_up_to
from .dvc.run_records import LOCK_FILE, Record, open_cache, read_lock
from .dvc.versioning import RAW
from .inputs.judgement_recovery import recover_judgements
from .inputs.judgement_snapshots import pairs_for_next_run
from .inputs.link_targets import hub_models
from .inputs.links import LINKS, refresh_links
from .migrations import MIGRATIONS, runs, tokens
from .migrations.corrections import corrected_readers
from .migrations.format_3 import has_targets
from .migrations.old_checkpoints import ADOPTED_FILE
from .migrations.upgraded import Upgraded

Documents = dict[str, dict[str, Any]]


@dataclass
class UpgradePlan:
    #: The settings after the upgrade.
    params: Params
    #: In order.
    writes: list[Callable[[], Any]] = field(default_factory=list)
    #: What the writes do, for the user.
    changes: list[str] = field(default_factory=list)
    #: What was wrong with each stage's last run.
    corrections: dict[str, list[str]] = field(default_factory=dict)
    #: The folders of prepared data that change.
    wrong_data: list[str] = field(default_factory=list)
    #: What a correction may have touched, as far as the user has to decide.
    doubts: list[str] = field(default_factory=list)


def _old_entries(graph: Mapping[str, Any]) -> dict[str, Any]:
    """Our stages in `dvc.yaml` that have an earlier format. One that the user has removed stays out."""
    entries = graph.get("stages", {}).items()
    return {name: entry for name, entry in entries if runs.stage_of(entry) == name and not has_targets(entry)}


def _old_records(root: Path) -> dict[str, Record]:
    records = read_lock(root).get("stages", {}).items()
    return {name: record for name, record in records if runs.stage_of(record) == name and runs.is_old(record)}


def needs_upgrade(root: Path) -> bool:
    """Whether any file is of an earlier format. After a `git pull`, that may be `dvc.lock` alone."""
    return workspace_format(root) < FORMAT or bool(_old_entries(read_yaml(root / DVC_FILE)) or _old_records(root))


def _replaced_values(before: Mapping[str, Any], after: Mapping[str, Any], block: str = "") -> Iterator[str]:
    for name, old in before.items():
        if isinstance(old, Mapping):
            yield from _replaced_values(old, after[name], f"{block}{name}.")
        elif old != after[name]:
            yield f"{block}{name} from {old} to {'null' if after[name] is None else after[name]}"


def _upgraded_documents(root: Path, has_old_graph: bool) -> Documents:
    documents = read_documents(root)
    if documents[PARAMS_FILE].get("format", 1 if has_old_graph else FORMAT) < FORMAT:
        migrate_documents(documents)
        documents[PARAMS_FILE]["format"] = FORMAT
    fill_in_defaults(documents[PARAMS_FILE], settings_of(documents).params)
    return documents


def _commits_in_use(root: Path, params: Mapping[str, Any]) -> dict[str, str]:
    """Find the commits that the results so far were made from: those that this machine last fetched."""
    recorded = [record.get("params", {}).get(PARAMS_FILE, {}) for record in _old_records(root).values()]
    used = {model for values in recorded for model in hub_models(root, values)}
    commits = read_commits(root)
    for model in sorted({*used, *hub_models(root, params)} - commits.keys()):
        name, _, revision = model.partition("@")
        if folder := hub.cached_folder(name, revision):
            commits[model] = folder.name
        elif model in used:  # pinning it later would make those results stale
            commits[model] = look_up(model) or UNKNOWN
    return commits


def _plan_checkpoints(plan: UpgradePlan, workspace: Upgraded, old_records: list[Record]) -> None:
    root = workspace.root
    store = WorkspaceStore(root, replace(open_store(root, workspace.settings.cluster), patience=0))
    for stage, place, migrated in runs.unlabelled_checkpoints(workspace, store, old_records):
        plan.writes.append(partial(store.label, place, migrated.inputs))
        if migrated.wrong_settings:
            plan.corrections.setdefault(stage, migrated.wrong_settings)


def _plan_runs(plan: UpgradePlan, workspace: Upgraded, before: Documents, after: Documents, scratch: Path) -> None:
    """Plan the changes to checkpoints, to DVC's records and to the prepared data."""
    root = workspace.root
    cache = open_cache(root)
    lock = read_lock(root)
    records = lock.get("stages", {})
    old_records = [*cache.runs(), *copy.deepcopy(list(records.values()))]
    plan.corrections = runs.migrate_lock(records, workspace, cache, (before[PARAMS_FILE], after[PARAMS_FILE]))
    comparison = tokens.prepare_again(workspace, scratch)
    plan.wrong_data = [f"{tokens.PREPARED}/{kind}" for kind in comparison.wrong_kinds]
    if comparison.fault and (comparison.wrong_kinds or "prepare" in records):
        plan.corrections["prepare"] = [comparison.fault]
    if comparison.fault and "prepare" in records:
        runs.mark_outdated(records["prepare"])
    _plan_checkpoints(plan, workspace, old_records)
    scored = [stage for stage in ("ppo", "rollout") if stage in records]
    if scored and (readers := corrected_readers(workspace.settings.params)):
        plan.doubts.append(
            f"This release corrects the reading of {' and '.join(readers)}. To train with that, run "
            f"`dvc repro --force --single-item {' '.join(scored)}`, and then `rlhf run`."
        )
    plan.writes += [
        partial(runs.copy_samples, workspace, cache, old_records),
        partial(runs.migrate_unrecorded, workspace),
        partial(runs.migrate_run_cache, workspace, cache, records),
    ]
    if records:
        plan.writes.append(partial(write_yaml, root / LOCK_FILE, lock))
        plan.changes.append(f"{LOCK_FILE}, DVC's run cache and the checkpoints: file each run under its new inputs")
    plan.writes.append(partial(tokens.replace_wrong_tokens, root, comparison, scratch))


def _gather_judgements(root: Path, plan: UpgradePlan) -> None:
    """Move the judgements into the log, and say how many have come back that were no longer in the workspace."""

    def count() -> int:
        with index_in_memory(root) as index:
            return int(index.column("SELECT count(*) FROM live")[0])

    before = count()
    recover_judgements(root)
    if (found := count() - before) > 0:
        plan.doubts.append(
            f"{found:,} judgements were no longer in {log.FOLDER}, and are back from DVC's copies. "
            "If you had deleted them on purpose, use `rlhf feedback retract` before the next run."
        )


def _plan_judgements(plan: UpgradePlan, workspace: Upgraded) -> None:
    """Plan to take the judgements of held-out prompts out of the lists that the stages learn from."""
    root = workspace.root
    for stage, pin in (("reward", JUDGED_PAIRS), ("dpo", RATINGS)):
        if not ((ids := read_snapshot(root, pin)) and (root / RAW).exists()):
            continue
        with index_in_memory(root) as index:
            kept = without_held_out(root, index, ids, workspace.settings.params.data.held_out)
        if kept != ids:
            plan.writes.append(partial(write_snapshot, root, pin, kept))
            plan.corrections.setdefault(stage, []).append("it learnt from judgements of held-out prompts")


def _plan_files(plan: UpgradePlan, workspace: Upgraded, before: Documents, after: Documents) -> None:
    """Plan the changes to the links, the settings and the graph."""
    root = workspace.root
    plan.writes.append(partial(refresh_links, root, workspace.settings.params))
    _plan_judgements(plan, workspace)
    plan.writes.append(partial((root / ADOPTED_FILE).unlink, missing_ok=True))
    plan.changes.append(f"{LINKS}: add the new links, what each stands for, and the commits of hub models")

    this_round = read_yaml(root / ROUND_FILE)
    migrate_round(this_round.get("round"))
    if this_round != read_yaml(root / ROUND_FILE):
        plan.writes.append(partial(write_yaml, root / ROUND_FILE, this_round))

    for name in reversed(after):
        if after[name] != before[name]:
            plan.writes.append(partial(write_yaml, root / name, after[name]))
            replaced = ", ".join(_replaced_values(before[name], after[name]))
            plan.changes.append(f"{name}: change {replaced}" if replaced else f"{name}: write every setting out")

    graph = read_yaml(root / DVC_FILE)
    if entries := _old_entries(graph):
        for name, entry in entries.items():
            for migration in MIGRATIONS:
                migration.migrate_entry(name, entry)
        plan.writes.append(partial(write_yaml, root / DVC_FILE, graph, indent_lists=True))
        plan.changes.append(f"{DVC_FILE}: add the new dependencies of {', '.join(entries)}")


@contextmanager
def _planned(root: Path) -> Iterator[UpgradePlan]:
    before = read_documents(root)
    after = _upgraded_documents(root, has_old_graph=bool(_old_entries(read_yaml(root / DVC_FILE))))
    workspace = Upgraded(root, settings_of(after), _commits_in_use(root, after[PARAMS_FILE]))
    plan = UpgradePlan(workspace.settings.params, [partial(write_commits, root, workspace.commits)])
    plan.writes.append(partial(_gather_judgements, root, plan))
    if (root / log.FOLDER).exists():
        plan.changes.append("judgements: gather them inside .git, with any that only DVC's cache or remote still has")
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        _plan_runs(plan, workspace, before, after, Path(scratch) / "prepared")
        _plan_files(plan, workspace, before, after)
        yield plan


def _stages_after(root: Path, plan: UpgradePlan) -> list[str]:
    """The finished stages that read what a corrected stage makes, directly or not."""
    records = read_lock(root).get("stages", {})
    changing = list(plan.wrong_data)
    later = []
    for name in stages_up_to(root, []):
        record = records.get(name, {})
        reads = [Path(dependency["path"]) for dependency in record.get("deps", ())]
        follows = any(path.is_relative_to(output) for path in reads for output in changing)
        if follows and name not in plan.corrections:
            later.append(name)
        if follows or (name in plan.corrections and name != "prepare"):
            changing += [output["path"] for output in record.get("outs", ())]
    return later


def _what_runs_again(root: Path, plan: UpgradePlan) -> list[str]:
    lines = [f"{name} will run again: {'; '.join(reasons)}." for name, reasons in plan.corrections.items()]
    if later := _stages_after(root, plan):
        lines.append(f"These follow from that, and will run again too: {', '.join(later)}.")
    if count := pairs_for_next_run(root, plan.params):
        lines.append(
            f"{count:,} judged pairs are waiting, so the next run retrains the reward model, and the stages that read "
            "it run again. To keep it as it is, set rounds.refresh_reward to false after the upgrade."
        )
    return (lines or ["No result here is known to be wrong, so nothing runs again."]) + plan.doubts


def check_upgrade(root: Path) -> list[str]:
    """Say what an upgrade would change, and which stages would then run again. Writes nothing."""
    if not needs_upgrade(root):
        return []
    with _planned(root) as plan:
        return plan.changes + _what_runs_again(root, plan)


def upgrade(root: Path) -> list[str]:
    """Upgrade the workspace, whose `run` lock the caller holds, and say what was changed and what will run again."""
    if not needs_upgrade(root):
        return []
    with workspace_lock(root, "stage", wait=10), _planned(root) as plan:  # plain `dvc repro` holds only this lock
        for write in plan.writes:
            write()
        return plan.changes + _what_runs_again(root, plan)
