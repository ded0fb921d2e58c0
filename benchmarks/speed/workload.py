"""The work that both sides do."""

import json
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rlhf_core.config.files import build_settings, load_settings, write_settings
from rlhf_core.config.params import OWN_PAIRS
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.training.data_order import Stream, batch_rows, endless_slice
from rlhf_core.trajectories import Group
from rlhf_core.workspace.scaffold import create_workspace

from .noise import undisturbed

#: Each job's stage, and the data that it reads.
JOBS = {
    "sft": ("sft", "sft"),
    "reward": ("reward", "preference"),
    "dpo": ("dpo", "preference"),
    "ppo": ("ppo", "prompts"),
    "grpo": ("ppo", "prompts"),
}
#: Each is one token.
WORDS = ("the", "a", "of", "and", "to", "in", "is", "good", "bad", "film", "story", "time", "people", "very", "not")
_STEADY = {"schedule": "constant", "warmup": 0, "learning_rate": 1e-5}
_FITTING = {**_STEADY, "batch_size": 16, "max_steps": 3}
#: The first step of each job warms up, and is not timed.
SETTINGS = {
    "data": {"max_length": 1024, "max_prompt_length": 128, "max_dropped": 1, "held_out": 0.02},
    "sft": _FITTING,
    "reward": {**_FITTING, "eval_pairs": 4},
    "dpo": {**_FITTING, "pairs": OWN_PAIRS},
    "ppo": {**_STEADY, "steps": 3, "rollout_batch_size": 16, "minibatches": 1, "max_new_tokens": 64},
    "ppo.learning_rate": 1e-6,
    "rollout": {"prompts": 4, "samples_per_prompt": 2, "max_new_tokens": 8},
    "evaluate": {"prompts": 4, "max_new_tokens": 8},
    "roles.sampler.engine": "builtin",
}
#: A step of 16 x (128 + 64) tokens in one micro-batch. The other jobs leave the size on `auto`.
PPO: dict[str, Any] = {"roles.policy.micro_batch_tokens": 3072, "roles.critic.micro_batch_tokens": 3072}
GRPO = {"ppo.algorithm": "grpo", "ppo.samples_per_prompt": 8}


def write_pairs(path: Path, count: int, shortest: int, longest: int) -> Path:
    """Random words, a quarter of them in the prompt."""
    chance = random.Random(0)

    def text(share: float) -> str:
        return " ".join(chance.choices(WORDS, k=int(share * chance.randint(shortest, longest))))

    rows = ({"prompt": text(0.25), "chosen": text(0.75), "rejected": text(0.75)} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass(frozen=True)
class Bench:
    folder: Path
    pairs: Path
    model: str
    repeats: int
    attempts: int

    def workspace(self, name: str, *changes: dict[str, Any], pairs: Path | None = None) -> Path:
        """SFT learns the chosen answers, and PPO answers the prompts."""
        root = self.folder / name
        if not root.exists():
            create_workspace(root, blank=True, changes={"model.name": self.model})
            source = pairs or self.pairs
            copy = shutil.copytree if source.is_dir() else shutil.copy
            for kind in ("preference", "prompts"):
                copy(source, root / "data/raw" / kind / source.name)
        write_settings(root, build_settings(SETTINGS, {"model.name": self.model}, *changes))
        return root

    def once(self, name: str, measure: Callable[[], Any]) -> Any:
        record = self.folder / f"{name}.json"
        if not record.exists():
            record.write_text(json.dumps(undisturbed(name, measure, self.attempts)))
        return json.loads(record.read_text())


def batches(root: Path, job: str) -> list[list[Group]]:
    """The groups of each step, as the stage will take them."""
    (stage, kind), params = JOBS[job], load_settings(root).params
    data, settings = PreparedSplit(root / "data/prepared" / kind, "train"), getattr(params, stage)
    if stage == "ppo":
        count = settings.rollout_batch_size // settings.group_size
        rows = [
            endless_slice(len(data), step * count, count, params.seed, Stream.RL_PROMPTS)
            for step in range(settings.steps)
        ]
    else:
        rows = [batch_rows(len(data), settings.batch_size, step, params.seed) for step in range(settings.max_steps)]
    return [[record.group for record in data.take(each)] for each in rows]


def show(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False).print(table)
