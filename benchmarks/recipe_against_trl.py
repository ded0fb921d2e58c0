"""Train TRL's GRPO on what a finished workspace's `ppo` stage trained on, and evaluate it as that was evaluated.

    python benchmarks/recipe_against_trl.py WORKSPACE FOLDER

It gets the same model, reward, prompts in the same order, samples, precision and optimiser. FOLDER becomes a copy
of the workspace, with TRL's model as `models/ppo`.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

from rlhf_core.config.files import load_settings
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.rewards.answers import exact_answer
from rlhf_core.runtime.process_setup import prepare_environment
from rlhf_core.storage.journal import Journal
from rlhf_core.storage.lineage import read_record
from rlhf_core.training.data_order import Stream, endless_slice

#: Answers in one forward pass.
MICRO_BATCH = 16


def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    return exact_answer([turns[-1]["content"] for turns in completions], answer)


def train_with_trl(root: Path) -> float:
    """Replace `models/ppo`, and return the seconds of training."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    params = load_settings(root).params
    ppo, prompts = params.ppo, PreparedSplit(root / "data/prepared/prompts", "train")
    order = endless_slice(
        len(prompts), 0, ppo.steps * ppo.rollout_batch_size // ppo.group_size, params.seed, Stream.RL_PROMPTS
    )
    data = Dataset.from_list([{"prompt": record.prompt, **record.fields} for record in prompts.take(order)])
    config = GRPOConfig(
        str(root / "trl"),
        use_cpu=True,
        bf16=read_record(root / "models/ppo")["precision"] == "bf16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ppo.rollout_batch_size // MICRO_BATCH,
        num_generations=ppo.group_size,
        max_completion_length=ppo.max_new_tokens,
        max_steps=ppo.steps,
        shuffle_dataset=False,
        beta=ppo.kl_coef,
        learning_rate=ppo.learning_rate,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(str(root / "models/sft"), reward, config, train_dataset=data)
    began = time.monotonic()
    trainer.train()
    seconds = time.monotonic() - began
    shutil.rmtree(root / "models/ppo")
    trainer.save_model(str(root / "models/ppo"))
    return seconds


def training_seconds(root: Path) -> float:
    events = Journal(root, "ppo").read()
    began = next(event["time"] for event in events if event["kind"] == "phase" and event["name"] == "training")
    return max(event["time"] for event in events if event["kind"] == "step") - began


def main(ours: Path, theirs: Path) -> None:
    prepare_environment()
    shutil.copytree(ours, theirs, symlinks=True, ignore=shutil.ignore_patterns("store", "cache"))
    seconds = {"rlhf-flows": training_seconds(ours), "TRL": train_with_trl(theirs)}
    subprocess.run(["rlhf", "stage", "evaluate_ppo"], cwd=theirs, check=True)
    for name, root in (("rlhf-flows", ours), ("TRL", theirs)):
        found = json.loads((root / "metrics/evaluate_ppo.json").read_bytes())
        low, high = found["pass_at_k_interval"]["1"]
        accuracy = f"{found['baseline']['reward']:.3f} -> {found['reward']:.3f} ({low:.2f} to {high:.2f})"
        print(f"{name}: accuracy {accuracy}, KL {found['kl']:.1f}, training {seconds[name]:.0f} s")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
