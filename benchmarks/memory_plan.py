"""Planned against measured peak memory, in real runs of two steps each.

    python benchmarks/memory_plan.py FOLDER

Without a GPU it compares host memory, on two public models and some random ones, and each run saves a checkpoint. With
one it compares device memory, on a Llama of 1.2B random weights, and nothing else may use that GPU meanwhile.

FOLDER keeps the workspaces and each run's measurement. A run that is already there is only planned again, so after a
change to the plan the comparison takes seconds. Exits with 1 if a plan is off by more than 15%.
"""

import argparse
import json
import random
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

from rlhf_core.config.files import build_settings, write_settings
from rlhf_core.planner.measure.hardware import visible_gpus
from rlhf_core.planner.plan import plan_stage
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.scaffold import create_workspace

TOLERANCE = 0.15
RLHF = str(Path(sysconfig.get_path("scripts")) / "rlhf")
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
LLAMA = "../llama-1.2B"
SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8, "num_key_value_heads": 4}
SMALL |= {"num_attention_heads": 8, "head_dim": 64}
#: Random models by architecture. Most of the hybrids' memory is activations, and most of the Llama's is weights.
RANDOM: dict[str, dict[str, Any]] = {
    "mamba": {},
    "jamba": {"num_experts": 4},
    "nemotron_h": {"hybrid_override_pattern": "M-M*M-M-", "mamba_num_heads": 16, "n_groups": 2},
    "qwen3_5_text": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12, "num_attention_heads": 32},
}
#: Each is one token for both models.
WORDS = ("the", "a", "of", "and", "to", "in", "is", "good", "bad", "film", "story", "time", "people", "very", "not")


@dataclass(frozen=True)
class Run:
    model: str
    length: int
    stage: str
    lora: bool = False
    quantize: str | None = None
    ranks: int = 1
    zero_stage: int = 0
    offload: tuple[str, ...] = ()
    checkpointing: bool = False
    sleep: bool = False

    @property
    def workspace(self) -> str:
        return f"{self.model.rpartition('/')[2]}-{self.length}"

    @property
    def is_random(self) -> bool:
        return Path(self.model).name in RANDOM

    def changes(self) -> dict[str, Any]:
        """Each optimiser step has about two micro-batches on one rank."""
        micro_batch = 8192 if self.model == LLAMA else 1024
        rows = 2 * micro_batch // self.length
        learner = {
            "workers": self.ranks,
            "zero_stage": self.zero_stage,
            "offload": self.offload,
            "micro_batch_tokens": micro_batch,
            "gradient_checkpointing": self.checkpointing,
            "sleep": self.sleep,
        }
        training = {"max_steps": 2, "lora": {"rank": 8 * self.lora, "quantize": self.quantize}}
        return {
            "model.name": self.model,
            "data": {"max_length": self.length, "max_prompt_length": self.length - 16},
            "sft": {**training, "batch_size": rows},
            "reward": {"from": "none"} if self.is_random else {**training, "batch_size": rows // 2},
            "dpo": {**training, "batch_size": rows // 2, "pairs": "data/prepared/preference"},
            "ppo": {"steps": 2, "rollout_batch_size": rows, "minibatches": 1, "max_new_tokens": 16},
            "ppo.lora": training["lora"],
            "roles": {"policy": learner, "critic": {**learner, "workers": 1}},
            "checkpoint_every_steps": None if self.model == LLAMA else 1,
            "max_restarts": 0,
        }


#: A run starts from the models that the earlier ones made in its workspace.
CPU_RUNS = [
    Run(SMOL, 128, "sft"),
    Run(SMOL, 128, "reward", lora=True, ranks=2),
    Run(SMOL, 128, "ppo"),
    Run(SMOL, 128, "dpo", ranks=2, zero_stage=2),
    Run(GPT2, 512, "sft", ranks=2, zero_stage=3),
    Run(GPT2, 512, "reward"),
    Run(GPT2, 512, "ppo", lora=True, ranks=2),
    Run(GPT2, 512, "dpo", lora=True),
    Run("../mamba", 32, "sft"),
    Run("../jamba", 32, "sft", checkpointing=True),
    Run("../nemotron_h", 256, "sft"),
    Run("../qwen3_5_text", 512, "sft"),
    Run("../qwen3_5_text", 512, "dpo", lora=True),
    Run("../llama", 128, "sft", lora=True, quantize="nf4", checkpointing=True),
]
GPU_RUNS = [
    Run(LLAMA, 512, "sft"),
    Run(LLAMA, 512, "reward", zero_stage=2, checkpointing=True),
    Run(LLAMA, 512, "ppo", zero_stage=2, sleep=True),
    Run(LLAMA, 512, "dpo", lora=True),
    Run(LLAMA, 2048, "sft", zero_stage=3, offload=("optimizer",), checkpointing=True),
    Run(LLAMA, 2048, "reward", lora=True),
    Run(LLAMA, 2048, "ppo"),
    Run(LLAMA, 2048, "dpo", zero_stage=3),
]


def write_data(root: Path, length: int, count: int) -> None:
    """Rows of three quarters of the length to all of it."""
    generator = random.Random(0)

    def text(share: float) -> str:
        return " ".join(generator.choices(WORDS, k=int(share * (length - 4) * generator.uniform(0.75, 1))))

    rows = {
        "sft": [{"prompt": text(0.25), "response": text(0.75)} for _ in range(count)],
        "preference": [{"prompt": text(0.25), "chosen": text(0.75), "rejected": text(0.75)} for _ in range(count)],
        "prompts": [{"prompt": text(0.85)} for _ in range(count)],
    }
    for kind, each in rows.items():
        (root / "data/raw" / kind / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in each))


def save_random_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    set_seed(0)
    config = AutoConfig.for_model(folder.name, **SMALL | RANDOM[folder.name] | tokens)
    AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(root: Path, run: Run) -> dict[str, int]:
    if run.is_random and not (model := (root / run.model).resolve()).exists():
        save_random_model(model)
    if not root.exists():
        create_workspace(root, blank=True, changes=run.changes())
        write_data(root, run.length, 80 if run.model == LLAMA else 40)
    write_settings(root, build_settings(run.changes()))
    for stage in [run.stage] if (root / "metrics/prepare.json").exists() else ["prepare", run.stage]:
        subprocess.run([RLHF, "stage", stage], cwd=root, check=True, stdout=sys.stderr)
    return json.loads((root / ".rlhf/stages" / run.stage / "memory.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--new", type=int, default=len(CPU_RUNS), help="make at most this many new measurements")
    parser.add_argument("--model", default="", help="take only the models whose names have this in them")
    arguments = parser.parse_args()
    folder, allowed = arguments.folder.resolve(), arguments.new
    folder.mkdir(parents=True, exist_ok=True)
    runs, place = (GPU_RUNS, "device") if visible_gpus() else (CPU_RUNS, "host")
    if runs is GPU_RUNS and not (llama := folder / Path(LLAMA).name).exists():
        subprocess.run([sys.executable, Path(__file__).with_name("random_llama.py"), llama], check=True)
    runs = [run for run in runs if arguments.model in run.model]
    columns = ("Model", "Length", "Stage", "Weights", "Ranks", "ZeRO", "Planned MiB", "Measured MiB", "Error")
    table, errors = Table(*columns, box=box.MARKDOWN), []
    for run in runs:
        root, record = folder / run.workspace, folder / f"{run.workspace}-{run.stage}.json"
        if not record.exists():
            if allowed <= 0:
                continue
            allowed -= 1
            record.write_text(json.dumps(measure(root, run)))
        measured = json.loads(record.read_text())[f"measured_{place}_bytes"]
        settings = build_settings(run.changes())
        plan = plan_stage(root, settings, STAGES[run.stage].planned(ModelLocations(root, settings.params, ahead=True)))
        planned = plan.peak_device_bytes if place == "device" else plan.private_host_bytes
        errors.append(planned / measured - 1)
        weights = "QLoRA" if run.quantize else "LoRA" if run.lora else "all"
        cells = (run.model.rpartition("/")[2], run.length, run.stage, weights, run.ranks, run.zero_stage)
        table.add_row(*map(str, cells), f"{planned / 2**20:,.0f}", f"{measured / 2**20:,.0f}", f"{errors[-1]:+.1%}")
    Console(width=120).print(table)
    worst = max(map(abs, errors), default=0)
    print(f"{len(errors)} of {len(runs)} runs. The largest error is {worst:.1%}; at most {TOLERANCE:.0%} is allowed.")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
