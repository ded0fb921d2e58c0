"""Train against a reward that mostly waits, at staleness 0 and 2, and once more at 2 with a kill on the way.

python benchmarks/staleness.py FOLDER
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from letters import make_workspace

from rlhf_core.storage.journal import Journal

STEPS = 30
REWARD = """
import time


def slow(completions):
    time.sleep(1.5)
    return [text.count("a") / 8 for text in completions]
"""
PPO = {"algorithm": "grpo", "rollout_batch_size": 32, "minibatches": 1, "max_new_tokens": 9, "learning_rate": 0.001}
SETTINGS = {
    "reward.from": "slow.py:slow",
    "ppo": {**PPO, "steps": STEPS},
    "evaluate.prompts": 128,
    "placement": "paired",
    "checkpoint_every_steps": 10,
}


def rlhf(root: Path, *arguments: str) -> None:
    subprocess.run(["rlhf", *arguments], cwd=root, check=True, stdout=subprocess.DEVNULL)


def steps_of(root: Path) -> list[dict[str, float]]:
    return [
        event["values"] | {"time": event["time"]} for event in Journal(root, "ppo").read() if event["kind"] == "step"
    ]


def report(root: Path) -> None:
    began = next(e["time"] for e in Journal(root, "ppo").read() if e["kind"] == "phase" and e["name"] == "training")
    steps = steps_of(root)
    waits = ", ".join(
        f"{name} {sum(row[name] for row in steps):.1f} s" for name in ("learner_waited", "sampler_waited")
    )
    rows = (root / "samples/evaluate_ppo.jsonl").read_text().splitlines()
    old, new = ([json.loads(row)[model]["reward"] for row in rows] for model in ("baseline", "policy"))
    reward = (
        f"{statistics.mean(old):.3f} -> {statistics.mean(new):.3f} +- {statistics.stdev(new) / len(new) ** 0.5:.3f}"
    )
    print(f"{root.name}: {steps[-1]['time'] - began:.1f} s, {waits}, held-out reward {reward}", flush=True)


def kill_half_way(root: Path) -> None:
    with subprocess.Popen(["rlhf", "stage", "ppo"], cwd=root, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and len(steps_of(root)) < STEPS // 2:
            time.sleep(0.1)
        process.kill()
    time.sleep(3)  # its workers end


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    answers = [" " + "".join("ab"[(number * 37 >> bit) % 2] for bit in range(8)) for number in range(256)]
    start = make_workspace(
        folder / "start",
        SETTINGS,
        sft=[{"prompt": f"{number}:", "completion": text} for number, text in enumerate(answers)],
        prompts=[{"prompt": f"{number}:"} for number in range(2000)],
    )
    (start / "slow.py").write_text(REWARD)
    rlhf(start, "run", "reward", "--set=ppo.max_staleness=2")
    killed = Path(shutil.copytree(start, folder / "killed", symlinks=True))
    for staleness in (0, 2):
        root = Path(shutil.copytree(start, folder / f"staleness-{staleness}", symlinks=True))
        rlhf(root, "run", "evaluate_ppo", f"--set=ppo.max_staleness={staleness}")
        report(root)
    kill_half_way(killed)
    rlhf(killed, "stage", "ppo")
    resumed = [e["text"] for e in Journal(killed, "ppo").read() if e.get("text", "").startswith("Resuming")]
    one, other = ((each / "models/ppo/model.safetensors").read_bytes() for each in (root, killed))
    print("killed:", *resumed, "The weights are", "identical." if one == other else "different.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
