"""Time the trainer alone on one GPU, on prime-rl's published jobs, beside TRL. It needs no network."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rlhf_core.runtime.process_setup import prepare_environment

from ..speed.workload import show
from .jobs import JOBS, Job

#: Whatever has not ended by then is cut short, so that by default the command ends within ten minutes.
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
    costs = measured.pop("costs", None)
    print(f"{job.name}, {side}: {measured}", flush=True)
    if costs:
        show(("Operation in one step", "Milliseconds", "Share"), costs)
    return measured


def speed_text(result: dict[str, Any]) -> str:
    return result.get("problem") or f"{result['speed']:,.0f}"


def ratio_text(ours: dict[str, Any], speed: float | None) -> str:
    return f"{ours['speed'] / speed:.2f}x" if speed and "speed" in ours else ""


def parse_options() -> argparse.Namespace:
    numbers = range(1, len(JOBS) + 1)
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models and rows, to try the benchmark with no GPU")
    parser.add_argument("--jobs", type=int, nargs="+", choices=numbers, default=numbers, help="the jobs, by number")
    parser.add_argument("--profile", action="store_true", help="list the top costs of one more step on our side")
    parser.add_argument("--no-peer", action="store_true", help="leave TRL out")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time limit of the whole command")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    is_tiny = options.tiny
    deadline = time.monotonic() + options.seconds
    if not is_tiny and not torch.cuda.is_available():
        raise SystemExit("This needs a GPU, and a CUDA build of torch. --tiny tries it without.")
    prepare_environment()
    os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    jobs = [replace(JOBS[number - 1], is_profiled=options.profile) for number in options.jobs]
    if is_tiny:
        jobs = [job.tiny() for job in jobs]
    with tempfile.TemporaryDirectory() as folder:
        ours = [run_side("ours", job, Path(folder), deadline) for job in jobs]
        theirs: list[dict[str, Any]] = [{"problem": "left out"} for _ in jobs]
        if not options.no_peer:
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
