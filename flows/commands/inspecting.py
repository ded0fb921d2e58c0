"""The commands `rlhf status` and `rlhf explain`."""

import json
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from rlhf_core.config.files import PARAMS_FILE
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.diagnostics.failures import notice_lost_driver, read_failure
from rlhf_core.errors import RlhfError
from rlhf_core.rounds.history import last_run, name_of, read_standing
from rlhf_core.rounds.human_review import awaited_verdict
from rlhf_core.runtime.events import Event
from rlhf_core.stages.table import JOBS, SAMPLE_PAIRS, SIDE_JOBS
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.labelling.pair_supply import labelling_status
from rlhf_core.workspace.scaffold import find_workspace
from rlhf_core.workspace.side_jobs import JOBS_FOLDER

from ..display import duration
from ..results import read_metrics, rl_alarms
from ..task_figures import LatestByTask, table_text
from ..terminal import Screen
from .options import AsJson

#: The figures of a running stage that are shown for each task. `--json` has all of them.
TASK_FIGURES = ("reward", "validation_reward", "length", "answers")


def _waiting_for(events: list[Event]) -> str | None:
    """Say what a running stage is waiting for in the queue, if it is."""
    for event in reversed(events):
        if event["kind"] == "waiting":
            return event["text"]
        if event["kind"] in ("phase", "advance"):
            break
    return None


def _stage_status(journal: Journal, dvc_state: str) -> dict[str, Any]:
    """Return a stage's entry in `rlhf status`, from its last run's journal and from whether DVC finds it up to date."""
    progress = journal.progress()
    state = progress.get("state", "finished")
    if state == "lost":
        state = "failed"
    entry: dict[str, Any] = {"state": state, "phase": None, "step": None, "workers": []}

    if state == "running":
        entry["pid"] = progress["start"]["pid"]
        for key in ("phase", "activity", "step", "total", "eta_seconds", "workers"):
            entry[key] = progress.get(key)
        events = journal.read()
        entry["waiting_for"] = _waiting_for(events)
        entry["tasks"] = LatestByTask(events).tasks
    elif state in ("finished", dvc_state) or dvc_state == "done":
        entry["state"] = dvc_state
    else:  # its last run was cut short, and this is where
        entry["phase"] = progress["phase"]
        entry["step"] = progress["step"]
    return entry


def _stage_statuses(root: Path) -> dict[str, dict[str, Any]]:
    # DVC reads these files next, and has no limits on what a YAML file may hold.
    for name in (PARAMS_FILE, "dvc.yaml", "dvc.lock"):
        if (root / name).exists():
            read_yaml(root / name)

    return {stage: _stage_status(Journal(root, stage), dvc_state) for stage, dvc_state in freshness(root).items()}


def _running_jobs(root: Path) -> dict[str, dict[str, Any]]:
    """Return the entries of the running jobs that are not in `dvc.yaml`, such as `rlhf generate`."""
    journals = {SAMPLE_PAIRS.name: Journal(root, SAMPLE_PAIRS.name)}
    for name in SIDE_JOBS:
        for home in sorted((root / JOBS_FOLDER).glob(f"{name}-*")):
            journals[home.name] = Journal(home, name)

    entries = {name: _stage_status(journal, "done") for name, journal in journals.items()}
    return {name: entry for name, entry in entries.items() if entry["state"] == "running"}


def _rounds_status(root: Path) -> dict[str, Any]:
    current = read_standing(root)
    rounds = {"finished": current.next_number - 1, "champion": current.champion, "stopped": last_run(root).stopped}
    waiting = awaited_verdict(root)
    if waiting:
        rounds["waiting"] = waiting
    return rounds


def _labelling_status(root: Path) -> dict[str, Any] | None:
    """Return the state of the labelling. An unreadable judgement is only a warning, so that it hides nothing else."""
    try:
        return labelling_status(root)
    except RlhfError as error:
        print(f"warning: {error}", file=sys.stderr)
        return None


def _print_tasks(tasks: dict[str, dict[str, float]]) -> None:
    shown = {}
    for task, figures in sorted(tasks.items()):
        shown[task] = {name: figures[name] for name in TASK_FIGURES if name in figures}
    print(table_text("task", shown))


def _print_stages(stages: dict[str, dict[str, Any]]) -> None:
    table = Table("stage", "state", "phase", "step", "ETA", "workers", box=box.SIMPLE_HEAD)
    for name, stage in stages.items():
        phase = ": ".join(stage[key] for key in ("phase", "activity") if stage.get(key))
        step = "/".join(str(stage[key]) for key in ("step", "total") if stage.get(key) is not None)
        eta = "" if stage.get("eta_seconds") is None else duration(stage["eta_seconds"])
        workers = "\n".join(f"{worker['role']} {worker['rank']}, pid {worker['pid']}" for worker in stage["workers"])
        table.add_row(name, stage["state"], phase, step, eta, workers)
    Screen().print(table)
    for name, stage in stages.items():
        if stage.get("waiting_for"):
            print(f"{name} is waiting. {stage['waiting_for']}")
        if stage.get("tasks"):
            _print_tasks(stage["tasks"])


def status(as_json: AsJson = False) -> None:
    """Show each stage's state, the progress and workers of a running stage, and what labellers are waiting for."""
    root = find_workspace(Path.cwd())
    stages = _stage_statuses(root)
    jobs = _running_jobs(root)
    rounds = _rounds_status(root)
    labelling = _labelling_status(root)
    if as_json:
        print(json.dumps({"stages": stages, "jobs": jobs, "rounds": rounds, "labelling": labelling}, indent=2))
        return

    _print_stages(stages | jobs)

    if rounds["finished"]:
        print(f"Rounds so far: {rounds['finished']}. The champion is {name_of(rounds['champion'])}.")
    if "waiting" in rounds:
        print(rounds["waiting"])
    if rounds["stopped"]:
        print(f"Rounds have stopped. {rounds['stopped']}")

    if labelling:
        served = "is being served" if labelling["is_served"] else "is not being served"
        print(f"The labelling page {served}. Open pairs: {labelling['open']:,} of {labelling['pairs']:,}.")
        if labelling["awaited"]:
            print(labelling["awaited"])


def _read_alarms(root: Path) -> dict[str, dict[str, Any]]:
    """Return the signs of collapse in the RL run that is under way or was cut short, or else in the finished one."""
    journal = Journal(root, "ppo")
    if journal.progress().get("state", "finished") == "finished":
        return rl_alarms(read_metrics(root, ["ppo"]))

    alarms = {}
    for event in journal.read():
        if "sign" in event:
            alarms[event["sign"]] = {"began": event["began"], "text": event["text"]}
    return alarms


def explain(as_json: AsJson = False) -> None:
    """Explain the last failure, even one that the run recovered from, and any signs that RL has collapsed."""
    root = find_workspace(Path.cwd())
    for name in JOBS:
        notice_lost_driver(Journal(root, name))
    failure = read_failure(root)
    alarms = _read_alarms(root)

    if as_json:
        no_failure = {"cause": None, "role": None, "rank": None, "phase": None, "remedy": None, "evidence": ()}
        details = failure.to_json() if failure else no_failure
        print(json.dumps({**details, "alarms": alarms}, indent=2))
        return

    for alarm in alarms.values():
        print(f"ppo: {alarm['text']}")
    if failure is None:
        print("No stage has failed in this workspace.")
        return

    print(f"{failure.stage}: {failure}")
    if failure.recovered:
        print("The stage started again and finished.")
    else:
        print(f"Log: {Journal(root, str(failure.stage)).log}")
