"""Count the samples that GRPO needs to reach one held-out score, with and without `ppo.curriculum`, for three seeds.

    python benchmarks/curriculum.py FOLDER [SCENARIO...]

A tiny random Llama is asked for the letter of a key. Of the prompts, 40% are too easy, since SFT has taught their
letter. 45% are too hard, since their answer is a word that the model never writes. The other 15% are sometimes solved.
The target lies 60% of the way from the first held-out score to the highest that is possible.
"""

import itertools
import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from letters import make_workspace

from rlhf_core.config.files import load_settings, update_settings
from rlhf_core.rounds.prompts import validation_prompts

SEEDS = (0, 1, 2)
SHARES = {"easy": 0.40, "middling": 0.15, "hard": 0.45}
KEYS = {"easy": "01234567", "middling": "ABCDEFGHIJKLMNOP", "hard": "QRSTUVWXYZ"}
LETTERS = "abcd"
TARGET = 0.6
REWARD = """
def correct(completions, answer):
    return [float(text.strip() == wanted) for text, wanted in zip(completions, answer)]
"""
PPO = {
    "algorithm": "grpo",
    "rollout_batch_size": 128,
    "samples_per_prompt": 8,
    "minibatches": 1,
    "max_new_tokens": 3,
    "schedule": "constant",
    "warmup": 0,
    "validation_prompts": 512,
}
SETTINGS = {"reward.from": "keys.py:correct", "sft.learning_rate": 0.003, "ppo": PPO}


@dataclass(frozen=True)
class Scenario:
    """The data and the settings of one comparison. Each holds out over 1,000 prompts."""

    prompts: int
    settings: dict[str, Any]
    #: The rows that SFT trains on.
    demonstrations: int = 1125
    #: The share of the middling prompts that SFT is shown the answer to. The others get one of four letters.
    shown: float = 0.0


SCENARIOS = {
    # RL has to find the middling keys' letters. Of five learning rates, this one was the fastest without the
    # curriculum, on another seed.
    "one-pass": Scenario(
        4200, {"data.held_out": 0.25, "ppo.steps": 80, "ppo.learning_rate": 0.002, "ppo.validate_every": 2}
    ),
    "many-passes": Scenario(
        1600, {"data.held_out": 0.75, "ppo.steps": 200, "ppo.learning_rate": 3e-4, "ppo.validate_every": 5}
    ),
    # The policy already leans to the right letters, as a pretrained model does, and RL has to make it reliable.
    "half-known": Scenario(
        4200,
        {"data.held_out": 0.25, "ppo.steps": 120, "ppo.learning_rate": 2e-4, "ppo.validate_every": 3},
        demonstrations=4500,
        shown=0.3,
    ),
}


def make_rows(count: int, chance: random.Random) -> list[dict[str, str]]:
    """Make prompts such as `4711 K=`. The number tells them apart, and the key alone decides the answer."""
    rows = []
    for number in chance.sample(range(10_000), count):
        (level,) = chance.choices(list(SHARES), list(SHARES.values()))
        key = chance.choice(KEYS[level])
        answer = LETTERS[ord(key) % len(LETTERS)]
        if level == "hard":
            answer = "zebra"
        rows.append({"prompt": f"{number:04d} {key}=", "level": level, "answer": answer})
    return rows


def demonstration(row: dict[str, str], shown: float, chance: random.Random) -> dict[str, str]:
    """Answer the easy prompts and the share `shown` of the middling ones rightly, and others with a random letter."""
    letter = chance.choice(LETTERS)
    is_shown = row["level"] == "middling" and shown > 0 and chance.random() < shown
    if row["level"] == "easy" or is_shown:
        letter = row["answer"]
    return {"prompt": row["prompt"], "completion": letter}


def workspace(root: Path, scenario: Scenario, seed: int) -> Path:
    settings = scenario.settings
    chance = random.Random(seed)
    sft_rows = round(scenario.demonstrations / (1 - settings["data.held_out"]))  # SFT holds out the same share
    sft = [demonstration(row, scenario.shown, chance) for row in make_rows(sft_rows, chance)]
    make_workspace(root, {**SETTINGS, **settings, "seed": seed}, sft=sft, prompts=make_rows(scenario.prompts, chance))
    (root / "keys.py").write_text(REWARD)
    return root


def run_stages(root: Path, *stages: str) -> None:
    for stage in stages:
        subprocess.run(["rlhf", "stage", stage], cwd=root, check=True, stdout=subprocess.DEVNULL)


def measure(root: Path) -> dict[str, Any]:
    """Return the finished run's first and last scores, its target, and the samples after which it first reached it."""
    ppo = load_settings(root).params.ppo
    held_out = validation_prompts(root, ppo)
    highest = sum(record.fields["level"] != "hard" for record in held_out) / len(held_out)
    first = json.loads((root / "metrics/ppo.json").read_text())["first_validation_reward"]
    target = first + TARGET * (highest - first)

    rows = json.loads((root / "plots/ppo.json").read_text())
    reached = [row["step"] * ppo.rollout_batch_size for row in rows if row.get("validation_reward", 0) >= target]
    return {
        "first": first,
        "target": target,
        "last": rows[-1]["validation_reward"],
        "samples": min(reached, default=None),
    }


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True)
    for scenario, seed in itertools.product(names or SCENARIOS, SEEDS):
        root = workspace(folder / f"{scenario}-{seed}", SCENARIOS[scenario], seed)
        run_stages(root, "prepare", "sft", "reward")
        for curriculum in ("none", "difficulty"):
            update_settings(root, {"ppo.curriculum": curriculum})
            run_stages(root, "ppo")
            print(scenario, seed, curriculum, json.dumps(measure(root)), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
