"""Run rounds against a reward model that has a blind spot, frozen and refreshed by model-labelled judgements.

    python benchmarks/blind_spot.py FOLDER [SEED]

An answer is eight letters. Each `a` is worth 1, the first `!` nothing, and each further one -2. In the first pairs the
better answer has one `!` and the worse has none, so the reward model takes it for a merit.

The gate goes by that reward alone. Before each round from the second on, a program judges 60 pairs of the champion's
answers by the true measure, and the refreshed reward model learns from them. The result is the true measure of each
round's champion on held-out prompts. It varies between seeds and processors, so one run does not rank close results.
"""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from letters import make_workspace

from rlhf_core.rounds.history import read_outcomes

ROUNDS, PAIRS = 6, 60
#: Each line's share of random pairs. None collects no judgements.
LINES = {"frozen": None, "chosen": 0.25, "random": 1.0}
TRUTH = """
def worth(text):
    return text.count("a") - 2 * max(0, text.count("!") - 1)


def true_measure(completions):
    return [worth(text) for text in completions]
"""
SETTINGS = {
    "reward": {"batch_size": 16, "epochs": 4, "learning_rate": 0.002},
    "rollout": {"prompts": 96, "samples_per_prompt": 4, "max_new_tokens": 9},
    "dpo": {"batch_size": 16, "learning_rate": 0.0005},
    "evaluate": {"prompts": 256, "judge": {"model": "truth.py:true_measure"}},
    # The true measure is only recorded. The gate goes by the reward alone.
    "rounds": {"stop_after_rejections": ROUNDS + 1},
    "rounds.gate": {"max_judge_loss": None, "max_kl": None, "max_repetition_rise": None},
}


def rlhf(root: Path, *arguments: str) -> None:
    with (root.parent / f"{root.name}.log").open("a") as log:
        subprocess.run(["rlhf", *arguments], cwd=root, check=True, stdout=log, stderr=log)


def first_pair(number: int, chance: random.Random) -> dict[str, str]:
    worse = chance.choices("abc", k=8)
    worse[:2] = "bc"
    better = ["a", "!", *worse[2:]]
    texts = [" " + "".join(chance.sample(letters, 8)) for letters in (better, worse)]
    return {"prompt": f"{number}:", "chosen": texts[0], "rejected": texts[1]}


def start(root: Path, seed: int) -> None:
    chance = random.Random(seed)
    answers = [" " + "".join(chance.choices("abc!", [3, 3, 3, 1], k=8)) for _ in range(400)]
    make_workspace(
        root,
        SETTINGS | {"seed": seed},
        sft=[{"prompt": f"{number}:", "completion": text} for number, text in enumerate(answers)],
        preference=[first_pair(number, chance) for number in range(200)],
        prompts=[{"prompt": f"{number}:"} for number in range(16000)],
    )
    (root / "truth.py").write_text(TRUTH)
    rlhf(root, "round")


def collect_judgements(root: Path, number: int) -> None:
    """Have the true measure judge a batch of the champion's answers."""
    exec(TRUTH, truth := {})
    file = root.parent / f"{root.name}-{number}.json"
    rlhf(root, "label", "--pairs", str(PAIRS), "--export", str(file))
    rows = json.loads(file.read_bytes())
    for row in rows:
        gap = truth["worth"](row["answer_a"]) - truth["worth"](row["answer_b"])
        row["winner"] = "tie" if gap == 0 else "a" if gap > 0 else "b"
    file.write_text(json.dumps(rows))
    rlhf(root, "feedback", "add", str(file), "--labeller", "program")


def champions_worth(root: Path) -> list[float]:
    """The true measure of the SFT model, and of the champion after each round."""
    outcomes = read_outcomes(root)
    champions = [
        each.metrics if each.promoted else each.metrics.get("champion", each.metrics["baseline"]) for each in outcomes
    ]
    return [figures["judge"] for figures in (outcomes[0].metrics["baseline"], *champions)]


def main(folder: Path, seed: int) -> None:
    folder.mkdir(parents=True)
    start(first := folder / "first", seed)
    for name, share in LINES.items():
        root = Path(shutil.copytree(first, folder / name, symlinks=True))
        if share is not None:
            rlhf(root, "run", "prepare", "--set=rounds.refresh_reward=true", f"--set=feedback.random_share={share}")
        for number in range(2, ROUNDS + 1):
            if share is not None:
                collect_judgements(root, number)
            rlhf(root, "round")
        promoted = sum(outcome.promoted for outcome in read_outcomes(root))
        print(name, *(f"{value:.2f}" for value in champions_worth(root)), f"({promoted} promoted)", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 0)
