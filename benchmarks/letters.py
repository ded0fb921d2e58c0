"""A workspace in which a tiny random Llama learns to write a few letters, for benchmarks of whole runs."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rlhf_flows

SETTINGS = {
    "precision": "fp32",
    "data.max_length": 64,
    "sft": {"batch_size": 16, "epochs": 3, "learning_rate": 0.01},
    "roles.sampler.engine": "builtin",
}


def write_model(folder: Path) -> None:
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(alphabet), eos_token_id=256, **sizes)).save_pretrained(folder)


def make_workspace(root: Path, settings: Mapping[str, Any], **data: Iterable[Mapping[str, Any]]) -> Path:
    """Make a workspace with the model, and with these rows for each kind of data."""
    write_model(model := root.with_name(f"{root.name}-model"))
    rlhf_flows.init(root, blank=True, settings={**SETTINGS, "model.name": str(model), **settings})
    for kind, rows in data.items():
        (root / "data/raw" / kind / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root
