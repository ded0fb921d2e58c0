"""Running one job on our side or on TRL's. Each gives its steps' end times and losses, and its peak memory."""

import json
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rlhf_core.config.files import load_settings
from rlhf_core.models.files import ModelSource, find_model, load_config
from rlhf_core.storage.journal import Journal
from rlhf_core.workers.loading import new_head

from .workload import JOBS, batches

HERE = Path(__file__).parent
SCRIPTS = Path(sysconfig.get_path("scripts"))
PEER = HERE.parents[1] / ".venv-trl"
#: The stage before each. A stopped run can leave its model deleted.
NEEDS = {"sft": "prepare", "reward": "sft", "dpo": "sft", "ppo": "reward"}
#: What our workers set for themselves.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run(
    command: Sequence[Any],
    folder: Path,
    environment: Mapping[str, str] | None = None,
    watched: Callable[[], int | None] | None = None,
) -> int:
    """Returns the peak resident bytes of the process, or of the one that `watched` names."""
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=folder, env={**os.environ, **(environment or {})}, stdout=log, stderr=log
        )
        pid = None if watched else process.pid
        while process.poll() is None:
            time.sleep(0.1)
            pid = pid or (watched and watched())
            with suppress(OSError, IndexError):
                peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{log.read()[-4000:]}")
    return peak


def ours(root: Path, job: str) -> dict[str, Any]:
    journal = Journal(root, stage := JOBS[job][0])
    journal.events.unlink(missing_ok=True)
    run([SCRIPTS / "dvc", "repro", NEEDS[stage]], root)

    def policy() -> int | None:
        return next((w["pid"] for w in journal.progress().get("workers", ()) if w["role"] == "policy"), None)

    peak = run([SCRIPTS / "dvc", "repro", "--force", "--single-item", stage], root, watched=policy)
    events = [json.loads(line) for line in journal.events.read_text().splitlines()]
    steps = [{**event["values"], "time": event["time"]} for event in events if event["kind"] == "step"]
    began = next(event["time"] for event in events if event["kind"] == "phase" and event["name"] == "training")
    notes = [event["text"] for event in events if event["kind"] == "note"]
    return {"began": began, "steps": steps, "peak": peak, "notes": notes}


def theirs(root: Path, job: str, choice: Mapping[str, Any] | None) -> dict[str, Any]:
    """With no `choice` of settings, TRL times those that its search tries."""
    params = load_settings(root).params
    start = find_model(root, ModelSource("model.name", params.model.name)) if job == "sft" else root / "models/sft"
    work = {
        "job": job,
        "choice": choice,
        "model": str(start),
        "reward_model": str(root / "models/reward"),
        "head": new_head(torch.empty(1, load_config(start, job).hidden_size), params.seed).tolist(),
        "settings": getattr(params, JOBS[job][0]).model_dump(),
        "batches": [[asdict(group) for group in batch] for batch in batches(root, job)],
    }
    environment = {**ALLOCATOR, "PYTHONPATH": str(PEER / "ppo") if job == "ppo" else ""}
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "work.json")).write_text(json.dumps(work))
        peak = run([PEER / "bin/python", "-P", HERE / "peer.py", file], Path(scratch), environment)
        return {**json.loads(file.read_text()), "peak": peak}
