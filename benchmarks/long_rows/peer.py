"""TRL's side. Its weights are in bf16 with no fp32 copy, which is its fastest choice."""

import gc
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from .jobs import PROMPT, ROWS, STEPS, Job


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.monotonic())


class GrpoOnGivenRows(trl.GRPOTrainer):
    """It takes its loss on one given row at a time, and samples nothing."""

    row: torch.Tensor

    def _prepare_inputs(self, _: Any) -> dict[str, torch.Tensor]:
        row = self.row.to(self.accelerator.device)
        parts = {"prompt": row[:, :PROMPT], "completion": row[:, PROMPT:]}
        inputs = {f"{name}_ids": ids for name, ids in parts.items()}
        inputs |= {f"{name}_mask": torch.ones_like(ids) for name, ids in parts.items()}
        tokens = row.new_tensor(ROWS * parts["completion"].numel())
        return inputs | {"advantages": torch.ones(1, device=row.device), "num_items_in_batch": tokens}


def _trainer(job: Job, folder: Path, checkpointing: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")
    lora = LoraConfig(r=job.lora_rank, target_modules="all-linear") if job.lora_rank else None
    shared = {"processing_class": tokenizer, "peft_config": lora}
    options = {
        "output_dir": str(folder.parent / "trl"),
        "use_cpu": not torch.cuda.is_available(),
        "bf16": torch.cuda.is_available(),
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": ROWS,
        "gradient_checkpointing": checkpointing,
        "max_steps": STEPS,
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-6,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if job.loss == "SFT":
        data = Dataset.from_list([{"input_ids": row} for row in job.rows().tolist()] * STEPS)
        return trl.SFTTrainer(model, trl.SFTConfig(**options, max_length=None), train_dataset=data, **shared)
    config = trl.GRPOConfig(**options, num_generations=ROWS, max_completion_length=job.tokens, beta=0.0)
    data = Dataset.from_list([{"prompt": "<end>"}] * STEPS)
    trainer = GrpoOnGivenRows(model, lambda **_: [], config, train_dataset=data, **shared)
    trainer.row = torch.from_numpy(job.rows()[:1]).long()
    return trainer


def _speed(job: Job, folder: Path, checkpointing: bool) -> float:
    trainer = _trainer(job, folder, checkpointing)
    trainer.add_callback(times := StepTimes())
    trainer.train()
    return (STEPS - 1) * ROWS * job.tokens / (times.ends[-1] - times.ends[0])


def measure(job: Job, folder: Path, threads: int) -> dict[str, Any]:
    """Time it without gradient checkpointing or, if that runs out of memory, with it."""
    torch.set_num_threads(threads)
    for checkpointing in (False, True):
        try:
            return {"speed": _speed(job, folder, checkpointing), "layout": f"checkpointing: {checkpointing}"}
        except torch.OutOfMemoryError:
            pass
        gc.collect()
        torch.cuda.empty_cache()
    return {"problem": "out of memory"}
