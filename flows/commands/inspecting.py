"""`rlhf status` and `rlhf explain`."""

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
from rlhf_core.rounds.history import last_run, name_of, standing
from rlhf_core.rounds.human_review import awaited_verdict
from rlhf_core.stages.table import JOBS
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.labelling.pair_supply import labelling_status
from rlhf_core.workspace.scaffold import find_workspace

from ..display import duration
from ..results import read_metrics
from ..terminal import Screen
from .options import AsJson


def _stage_states(root: Path) -> dict[str, dict[str, Any]]:
    for file in filter(Path.exists, (root / PARAMS_FILE, root / "dvc.yaml", root / "dvc.lock")):
        read_yaml(file)  # DVC reads them next, and has no limits
    stages: dict[str, dict[str, Any]] = {}
    for name, fresh in freshness(root).items():
        last = Journal(root, name).progress()
        state = {"lost": "failed", "finished": fresh}.get(last.get("state", "finished"), last.get("state"))
        stages[name] = {"state": state, "phase": None, "step": None, "workers": []}
        if state == "running":
            shown = ("phase", "activity", "step", "total", "eta_seconds", "workers")
            stages[name] |= {"pid": last["start"]["pid"], **{key: last.get(key) for key in shown}}
        elif fresh == "done":
            stages[name]["state"] = fresh
        elif state != fresh:
            stages[name] |= {"phase": last["phase"], "step": last["step"]}
    return stages


def _labelling(root: Path) -> dict[str, Any] | None:
    """Return the state of the labelling. Judgements that cannot be read must not hide the stages' states."""
    try:
        return labelling_status(root)
    except RlhfError as error:
        print(f"warning: {error}", file=sys.stderr)
        return None


def status(as_json: AsJson = False) -> None:
    """Show each stage's state, the progress and workers of one that is running, and what labellers wait for."""
    root = find_workspace(Path.cwd())
    stages = _stage_states(root)
    now = standing(root)
    rounds = {"finished": now.next_number - 1, "champion": now.champion, "stopped": last_run(root).stopped}
    if waiting := awaited_verdict(root):
        rounds["waiting"] = waiting
    labelling = _labelling(root)
    if as_json:
        print(json.dumps({"stages": stages, "rounds": rounds, "labelling": labelling}, indent=2))
        return
    table = Table("stage", "state", "phase", "step", "ETA", "workers", box=box.SIMPLE_HEAD)
    for name, stage in stages.items():
        table.add_row(
            name,
            stage["state"],
            ": ".join(filter(None, (stage["phase"], stage.get("activity")))),
            "/".join(str(stage[key]) for key in ("step", "total") if stage.get(key) is not None),
            "" if stage.get("eta_seconds") is None else duration(stage["eta_seconds"]),
            "\n".join(f"{worker['role']} {worker['rank']}, pid {worker['pid']}" for worker in stage["workers"]),
        )
    Screen().print(table)
    if rounds["finished"]:
        print(f"Rounds so far: {rounds['finished']}. The champion is {name_of(now.champion)}.")
    if "waiting" in rounds:
        print(rounds["waiting"])
    if rounds["stopped"]:
        print(f"Rounds have stopped. {rounds['stopped']}")
    if labelling:
        served = "is being served" if labelling["is_served"] else "is not being served"
        print(f"The labelling page {served}. Open pairs: {labelling['open']:,} of {labelling['pairs']:,}.")
        if labelling["awaited"]:
            print(labelling["awaited"])


def _alarms(root: Path) -> dict[str, dict[str, Any]]:
    """The signs of collapse in the RL run that is under way or was cut short, or else in the published one."""
    journal = Journal(root, "ppo")
    if journal.progress().get("state", "finished") == "finished":
        return read_metrics(root, ["ppo"]).get("ppo", {}).get("alarms", {})
    return {x["sign"]: {"began": x["began"], "text": x["text"]} for x in journal.read() if "sign" in x}


def explain(as_json: AsJson = False) -> None:
    """Explain the last failure, even one that the run recovered from, and any signs that RL has collapsed."""
    root = find_workspace(Path.cwd())
    for name in JOBS:
        notice_lost_driver(Journal(root, name))
    found, alarms = read_failure(root), _alarms(root)
    if as_json:
        nothing = {**dict.fromkeys(("cause", "role", "rank", "phase", "remedy")), "evidence": ()}
        print(json.dumps({**(found.to_json() if found else nothing), "alarms": alarms}, indent=2))
        return
    for alarm in alarms.values():
        print(f"ppo: {alarm['text']}")
    if found is None:
        print("No stage has failed in this workspace.")
    else:
        print(f"{found.stage}: {found}")
        log = Journal(root, str(found.stage)).log
        print("The stage started again and finished." if found.recovered else f"Log: {log}")
