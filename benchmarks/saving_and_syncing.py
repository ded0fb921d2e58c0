"""How long a save pauses training, and how the driver's memory grows with the model that is synced.

python benchmarks/saving_and_syncing.py pause [--store s3://bucket/prefix]
python benchmarks/saving_and_syncing.py driver

Both run real stages on random Llamas, on two ZeRO-3 ranks, with the `rlhf` that is on the path. They use only what
every release has, so with another release on `PYTHONPATH` they measure that. Linux only.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from random_llama import save_random_llama

SHARDED = {"roles.policy": {"workers": 2, "zero_stage": 3}, "data.held_out": 0.05, "data.max_length": 64}


def workspace(folder: Path, layers: int, settings: dict[str, Any]) -> tuple[Path, float]:
    """Make a workspace whose data is prepared. Also returns its model's parameters, in millions."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": layers}
    model = save_random_llama(str(folder / f"model-{layers}"), **sizes)
    root, changes = folder / f"workspace-{layers}", {"model.name": model, **SHARDED, **settings}
    assignments = [f"--set={key}={json.dumps(value).replace('MODEL', model)}" for key, value in changes.items()]
    subprocess.run(["rlhf", "init", root, "--blank", *assignments], check=True, capture_output=True)
    rows = "".join(json.dumps({"prompt": f"Say {n}.", "completion": f" {n}"}) + "\n" for n in range(100))
    (root / "data/raw/sft/rows.jsonl").write_text(rows)
    (root / "length.py").write_text("def reward(completions):\n    return [len(text) / 10 for text in completions]\n")
    run(root, "prepare")
    return root, Path(model, "model.safetensors").stat().st_size / 2e6


def run(root: Path, stage: str) -> tuple[list[dict[str, Any]], int]:
    """Run a stage. Returns its events, and the peak resident bytes of its driver."""
    peak = 0
    with subprocess.Popen(["rlhf", "stage", stage], cwd=root, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(OSError, IndexError):
                peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{driver.pid}/status").read_text())[0])
            time.sleep(0.1)
    if driver.returncode:
        raise SystemExit(f"{stage} failed")
    lines = (root / ".rlhf/stages" / stage / "events.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], peak


def seconds_of(events: list[dict[str, Any]], activity: str) -> list[float]:
    own = [event for event in events if event["kind"] == "activity"]
    return [after["time"] - event["time"] for event, after in pairwise(own) if event["name"] == activity]


def pause(folder: Path, store: str) -> None:
    settings = {"sft": {"batch_size": 2, "max_steps": 21}, "checkpoint_every_steps": 4, "store": store}
    root, millions = workspace(folder, 10, settings)
    events, _ = run(root, "sft")
    pauses, steps = seconds_of(events, "saving"), [event["time"] for event in events if event["kind"] == "step"]
    print(
        f"{millions:.0f}M parameters. Pauses: {', '.join(f'{x:.2f}' for x in pauses)} s; median {median(pauses):.2f}."
    )
    print(f"All steps after the first, with their saves: {steps[-1] - steps[0]:.1f} s.")


def driver(folder: Path, store: str) -> None:
    ppo = {"algorithm": "grpo", "steps": 2, "rollout_batch_size": 4, "samples_per_prompt": 2, "max_new_tokens": 2}
    settings = {"ppo": {**ppo, "minibatches": 1, "lora": {"rank": 4}}, "sft.from": "MODEL", "store": store}
    for layers in (1, 32):
        root, millions = workspace(folder, layers, {**settings, "reward.from": "length.py:reward"})
        run(root, "sft")
        run(root, "reward")
        events, peak = run(root, "ppo")
        sync = seconds_of(events, "syncing weights")[-1]
        print(
            f"{millions:.0f}M parameters: the driver's peak is {peak / 2**20:.0f} MiB, and a sync takes {sync:.1f} s."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["pause", "driver"])
    parser.add_argument("--store", default=".rlhf/store")
    arguments = parser.parse_args()
    os.environ["RLHF_FORK_SERVER"] = "off"  # so that the driver is the process that is started here
    with tempfile.TemporaryDirectory() as scratch:
        {"pause": pause, "driver": driver}[arguments.part](Path(scratch), arguments.store)
