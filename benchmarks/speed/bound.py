"""The time that a job's matrix products alone would take."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from rlhf_core.modeling.spans import shared_length
from rlhf_core.models.files import load_config
from rlhf_core.trajectories import Group
from rlhf_core.workers import device

#: Forward passes through the layers and through the vocabulary that a job needs. A backward pass counts as two.
PASSES = {"sft": (3, 3), "reward": (3, 0), "dpo": (4, 4), "ppo": (9, 5), "grpo": (6, 5)}


def product_rate() -> float:
    """FLOP/s of large products in the device's fastest precision: the best of twenty."""
    dtype = device.DTYPES[device.set_up(os.cpu_count() or 1)]
    a, b = torch.randn(2, 2048, 2048, dtype=dtype, device=device.current())

    def seconds() -> float:
        began = time.monotonic()
        float((a @ b.T)[0, 0])
        return time.monotonic() - began

    return 2 * 2048**3 / min(seconds() for _ in range(20))


def needed_flops(model: Path, job: str, groups: Sequence[Group], sampled_tokens: float) -> float:
    """One step's, for a model like Llama. Each prompt counts once, and so does what all of them begin with."""
    c = load_config(model, job)
    attention = 2 * c.head_dim * (c.num_attention_heads + c.num_key_value_heads)
    layers = c.num_hidden_layers * c.hidden_size * (attention + 3 * c.intermediate_size)
    tokens = sum(group.tokens for group in groups) - shared_length(groups) * (len(groups) - 1) + sampled_tokens
    trained = sum(group.trained_tokens for group in groups) + sampled_tokens
    return 2 * (PASSES[job][0] * layers * tokens + PASSES[job][1] * c.hidden_size * c.vocab_size * trained)
