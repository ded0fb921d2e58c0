"""The jobs that both sides run. Models are made from their sizes, with random weights, so nothing is downloaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "Qwen3-4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
    "tiny": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8},
}
#: The first step warms up, and is not timed. Each step has this many rows, of which so many tokens are the prompt.
STEPS, ROWS, PROMPT = 3, 2, 16


@dataclass(frozen=True)
class Job:
    model: str
    loss: Literal["RL", "SFT"]
    tokens: int
    #: prime-rl's tokens a second on one H100, from `benchmarks/results/BENCHMARKS.md` in its repository.
    published: int
    lora_rank: int = 0
    is_profiled: bool = False

    @property
    def name(self) -> str:
        lora = f", LoRA {self.lora_rank}" if self.lora_rank else ""
        return f"{self.model}, {self.loss}{lora}, {self.tokens:,} tokens"

    def tiny(self) -> "Job":
        return replace(self, model="tiny", tokens=self.tokens // 256)

    def rows(self) -> np.ndarray:
        """A step's token ids, as [rows, tokens]."""
        return np.random.default_rng(0).integers(2, _QWEN3["vocab_size"], (ROWS, self.tokens), dtype=np.int32)


JOBS = [
    Job("Qwen3-0.6B", "SFT", 8192, 26010),
    Job("Qwen3-0.6B", "RL", 16384, 11900),
    Job("Qwen3-4B", "RL", 16384, 6230, lora_rank=16),
    Job("Qwen3-0.6B", "RL", 65536, 10150),
]


def save_random_model(name: str, folder: Path) -> None:
    config = Qwen3Config(**_QWEN3 | MODELS[name], max_position_embeddings=65536)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
