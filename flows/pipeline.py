"""The flow `rlhf-pipeline`: one task for each stage of `dvc.yaml`. DVC decides what has to run."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run
from prefect.states import Completed

from rlhf_core.config.files import Settings, load_settings
from rlhf_core.config.url_keys import has_url_key
from rlhf_core.runner import forced_runs
from rlhf_core.runtime import fork_server
from rlhf_core.runtime.events import Event
from rlhf_core.runtime.process_setup import prepare_environment
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_core.workspace.dvc.repro import reproduce
from rlhf_core.workspace.experiments.names import require_free_name
from rlhf_core.workspace.experiments.saving import save_experiment, take_snapshot
from rlhf_core.workspace.inputs.judgement_snapshots import count_new_pairs, update_snapshots, why_not_refreshed
from rlhf_core.workspace.inputs.refreshing import refresh_inputs
from rlhf_core.workspace.inputs.start_link import link_start
from rlhf_core.workspace.rounds.steps import require_start
from rlhf_core.workspace.scaffold import find_workspace
from rlhf_core.workspace.upgrade import upgrade

from .artifacts import Artifacts
from .display import Display, LogLines, duration
from .messages import log_line, publish_tables, reporting_failures, say, warn
from .results import print_results, read_metrics, read_samples
from .run_lock import SKIPPED, Skipped, hold_workspace
from .setting_overrides import changed_settings
from .terminal import Screen

OUTCOMES = {"ran": "done in {}", "restored": "restored from the cache", "unchanged": "up to date"}
SHOWN_SAMPLES = 12


@task(cache_policy=NO_CACHE, persist_result=False)
def stage_task(root: Path, stage: str, planned: list[str]) -> Any:
    """Run one stage, and show its events on the terminal, in Prefect's log and as Prefect's artifacts."""
    began = time.monotonic()
    log = LogLines(stage, log_line)
    with Artifacts(stage) as artifacts:
        with Display(stage, Screen()) as display:

            def listener(event: Event) -> None:
                display(event)
                log(event)
                artifacts(event)

            outcome = reproduce(root, stage, planned, listener)
        artifacts.metrics(read_metrics(root, [stage]).get(stage, {}))
        artifacts.samples(read_samples(root, stage, SHOWN_SAMPLES))
    message = OUTCOMES[outcome].format(duration(time.monotonic() - began))
    say(f"{stage}: {message}", is_done=True)
    if forced_runs.was_to_be_replaced(root, stage):
        command = f"dvc repro --force --single-item {stage}"
        warn(f"{stage}: This is the earlier result, because a forced run did not finish. `{command}` goes on with it.")
    return Completed(name="Completed" if outcome == "ran" else "Cached", message=message)


class StageTasks:
    """Runs the stages up to `targets`, each as a Prefect task that the UI shows after those it reads from."""

    def __init__(self, root: Path, targets: Sequence[str]) -> None:
        self.root = root
        #: The stages in running order, each with those that it reads from.
        self.order = stages_up_to(root, targets)
        #: Prefect's state of each stage that has run.
        self.states: dict[str, Any] = {}
        if "ppo" in self.order:  # a start that cannot be found is refused before the first stage
            link_start(root, load_settings(root).params)

    def run(self, last: str | None = None) -> None:
        """Run the stages that have not run yet, up to and including `last`."""
        names = list(self.order)
        end = names.index(last) + 1 if last else len(names)
        for position in range(len(self.states), end):
            stage = names[position]
            if stage == "reward":  # the first that reads judgements, of which some may have been retracted by now
                update_snapshots(self.root, load_settings(self.root).params, new=False)
            run = stage_task.with_options(name=stage, task_run_name=stage)
            earlier = [self.states[need] for need in self.order[stage]]
            self.states[stage] = run(self.root, stage, names[position:], wait_for=earlier, return_state=True)
            self.states[stage].result()


def upgrade_workspace(root: Path) -> None:
    """Bring a workspace of an earlier release up to this one, and say what changed."""
    for change in upgrade(root):
        say(f"upgrade: {change}")


def apply_settings(root: Path) -> Settings:
    """Bring the links, the hub commits, the data's fingerprints and the judgements in line with the settings."""
    settings = refresh_inputs(root, say)

    reason = why_not_refreshed(root, settings.params)
    if reason:
        count = count_new_pairs(root, settings.params)
        if count:
            say(f"{count:,} judged pairs are not used: {reason}.")
    return settings


def forget_keys() -> None:
    """Take settings that hold a key off Prefect's record of this run. A deployment's are recorded before any check."""
    if has_url_key(flow_run.parameters):
        with get_client(sync_client=True) as client:
            blanks = {name: None for name in ("settings", "grid") if name in flow_run.parameters}
            client.update_flow_run(flow_run.id, parameters=flow_run.parameters | blanks)


def open_workspace(workspace: str, settings: Mapping[str, Any] | None) -> Path:
    """Find a run's workspace, and refuse a mistake in the settings before the run waits its turn."""
    prepare_environment()
    forget_keys()
    root = find_workspace(Path(workspace))
    load_settings(root, settings)
    return root


def _run_as_experiment(tasks: StageTasks, name: str) -> None:
    """Run the stages, and keep their results with the code and the settings as they were at the start."""
    snapshot = take_snapshot(tasks.root)
    tasks.run()
    save_experiment(tasks.root, name, snapshot, tasks.order)
    say(f"Kept as the experiment {name}.", is_done=True)


def _run_stages(
    root: Path, stages: Sequence[str], settings: Mapping[str, Any], name: str | None
) -> dict[str, dict[str, Any]]:
    upgrade_workspace(root)
    if name is not None:  # another run may have taken it while this one waited
        require_free_name(root, name)
    with changed_settings(root, settings):
        params = apply_settings(root).params
        tasks = StageTasks(root, stages)
        if "ppo" in tasks.order:
            require_start(root, params)
        if name is None:
            tasks.run()
        else:
            _run_as_experiment(tasks, name)
    metrics = read_metrics(root, tasks.order)
    publish_tables("pipeline", lambda console: print_results(console, root, metrics))
    return metrics


@flow(name="rlhf-pipeline", persist_result=False)
@reporting_failures
def pipeline(
    workspace: str, stages: list[str] | None = None, settings: dict[str, Any] | None = None, name: str | None = None
) -> Any:
    """Run a workspace's pipeline. Stages that are up to date are skipped.

    Args:
        workspace: The workspace's folder.
        stages: Run these and what they need, such as `evaluate_ppo`. By default, all.
        settings: Values by dotted key, such as `ppo.steps`. They are written to the settings files first.
        name: Keep the result as an experiment of this name.
    """
    root = open_workspace(workspace, settings)
    if name is not None:
        require_free_name(root, name)
    try:
        with hold_workspace(root), fork_server.shared():
            return _run_stages(root, stages or [], settings or {}, name)
    except Skipped:
        return Completed(name="Skipped", message=SKIPPED)
