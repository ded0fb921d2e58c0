"""How long the eight stages take when they have next to no work, against a bare import of the three big libraries.

    python benchmarks/start_up.py [--flow]

The stages run under `dvc repro`, or with `--flow` under `rlhf run`, on a random Llama of two small layers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rlhf_flows

BARE_IMPORT = [sys.executable, "-c", "import torch, deepspeed, transformers"]
SETTINGS = {
    "precision": "fp32",
    "data.max_length": 64,
    "sft": {"batch_size": 8, "max_steps": 2},
    "reward": {"batch_size": 8, "max_steps": 2},
    "ppo": {"steps": 2, "rollout_batch_size": 8, "max_new_tokens": 4},
    "rollout": {"prompts": 8, "samples_per_prompt": 2, "max_new_tokens": 4},
    "dpo": {"batch_size": 8},
    "evaluate": {"prompts": 8},
    "roles.sampler.engine": "builtin",
}
ROWS = {
    "sft": {"completion": " yes"},
    "preference": {"chosen": " yes", "rejected": " no"},
    "prompts": {},
}


def save_tiny_model(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)


def make_workspace(folder: Path) -> Path:
    save_tiny_model(folder / "model")
    root = rlhf_flows.init(folder / "workspace", blank=True, settings={**SETTINGS, "model.name": str(folder / "model")})
    for kind, row in ROWS.items():
        lines = (json.dumps({"prompt": f"{number}:", **row}) + "\n" for number in range(100))
        (root / "data/raw" / kind / "rows.jsonl").write_text("".join(lines))
    return root


def seconds_of(command: list[str], folder: Path) -> float:
    began = time.monotonic()
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def print_phases(root: Path) -> None:
    """Each stage's own account of its time."""
    for path in sorted(root.glob(".rlhf/stages/*/events.jsonl"), key=os.path.getmtime):
        notes = (json.loads(line).get("text", "") for line in path.read_text().splitlines())
        print(f"{path.parent.name}: {next(note for note in notes if note.startswith('Time by phase'))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flow", action="store_true", help="time `rlhf run` and not `dvc repro`")
    command = ["rlhf", "run"] if parser.parse_args().flow else ["dvc", "repro"]
    with tempfile.TemporaryDirectory() as folder:
        root = make_workspace(Path(folder))
        bare = [seconds_of(BARE_IMPORT, root) for _ in range(3)]
        whole = seconds_of(command, root)
        bare += [seconds_of(BARE_IMPORT, root) for _ in range(2)]
        print_phases(root)
    unit = statistics.median(bare)
    print(f"A bare import takes {unit:.1f} s ({min(bare):.1f} to {max(bare):.1f}).")
    print(f"`{' '.join(command)}` takes {whole:.0f} s, which is {whole / unit:.1f} bare imports.")


if __name__ == "__main__":
    main()
