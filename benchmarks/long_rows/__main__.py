"""Time the trainer alone on one GPU, on prime-rl's published jobs, beside TRL. It needs no network."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rlhf_core.runtime.process_setup import prepare_environment

from ..speed.workload import show
from .jobs import JOBS, Job

#: Whatever has not ended by then is cut short, so that the command ends within ten minutes.
SECONDS = 560


def run_side(side: str, job: Job, folder: Path, deadline: float) -> dict[str, Any]:
    result = folder / "result.json"
    command = [sys.executable, "-m", f"{__package__}.side", side, json.dumps(asdict(job)), str(folder), str(result)]
    try:
        finished = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return {"problem": "out of time"}
    if finished.returncode:
        print(finished.stderr[-3000:], file=sys.stderr)
        return {"problem": "failed"}
    measured = json.loads(result.read_text())
    print(f"{job.name}, {side}: {measured}", flush=True)
    return measured


def speed_text(result: dict[str, Any]) -> str:
    return result.get("problem") or f"{result['speed']:,.0f}"


def ratio_text(ours: dict[str, Any], speed: float | None) -> str:
    return f"{ours['speed'] / speed:.2f}x" if speed and "speed" in ours else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models and rows, to try the benchmark with no GPU")
    is_tiny = parser.parse_args().tiny
    deadline = time.monotonic() + SECONDS
    if not is_tiny and not torch.cuda.is_available():
        raise SystemExit("This needs a GPU, and a CUDA build of torch. --tiny tries it without.")
    prepare_environment()
    os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    jobs = [job.tiny() for job in JOBS] if is_tiny else JOBS
    with tempfile.TemporaryDirectory() as folder:
        ours = [run_side("ours", job, Path(folder), deadline) for job in jobs]
        theirs = [run_side("peer", job, Path(folder), deadline) for job in jobs]
    rows = []
    for job, mine, peer in zip(jobs, ours, theirs, strict=True):
        mfu = f"{mine['mfu']:.1%}" if mine.get("mfu") else ""
        published = ["", ""] if is_tiny else [f"{job.published:,}", ratio_text(mine, job.published)]
        rows.append(
            [job.name, speed_text(mine), mfu, speed_text(peer), ratio_text(mine, peer.get("speed")), *published]
        )
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    show(("Tokens a second", "Ours", "MFU", "TRL", "Ratio", "prime-rl on an H100", "Ratio"), rows)
    sys.exit(any("problem" in result for result in ours))


main()
