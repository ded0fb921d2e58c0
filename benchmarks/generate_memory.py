"""Peak memory of `rlhf generate` at N rows and at ten times as many, through the real command and a tiny model.

    python benchmarks/generate_memory.py --rows 10000

It prints a line of JSON for each size. Memory is the proportional set size, sampled twice a second, so Linux only.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from rlhf_core.runtime.process_setup import prepare_environment

WORDS = ["the", "film", "story", "quiet", "actor", "never", "warm", "scene", "with", "plot", "slow", "bright", "and"]
REWARD = "def length(completions):\n    return [len(text) for text in completions]\n"
MIB = 2**20


def save_tiny_model(folder: Path) -> None:
    vocabulary = {word: number for number, word in enumerate(["<end>", "<unknown>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_prompts(path: Path, rows: int) -> None:
    """Each row has 2 KB in a field of its own, so that rows which stayed in memory would show."""
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            row = {"id": number, "prompt": " ".join(chance.choices(WORDS, k=12)), "note": chance.randbytes(1000).hex()}
            file.write(json.dumps(row) + "\n")


def measure(folder: Path, rows: int) -> dict[str, float]:
    write_prompts(folder / "prompts.jsonl", rows)
    options = ["--samples", "2", "--max-new-tokens", "4", "--reward", "reward.py:length"]
    options += ["--set", "roles.sampler.engine=builtin", "--set", "roles.sampler.batch_size=256"]
    began = time.perf_counter()
    command = psutil.Popen(
        ["rlhf", "generate", "model", "prompts.jsonl", "-o", "out.jsonl", *options],
        cwd=folder,
        stdout=subprocess.DEVNULL,
    )

    peaks = {"command": 0, "driver": 0, "all": 0}
    while command.poll() is None:
        now = dict.fromkeys(peaks, 0)
        with suppress(psutil.Error):
            for process in (command, *command.children(recursive=True)):
                size = process.memory_full_info().pss
                now["all"] += size
                if process == command:
                    now["command"] = size
                elif process.ppid() == command.pid and "--side-job" in process.cmdline():
                    now["driver"] = size
        peaks = {name: max(peaks[name], now[name]) for name in peaks}
        time.sleep(0.5)

    with (folder / "out.jsonl").open() as file:
        assert command.returncode == 0 and sum(1 for _ in file) == rows
    figures = {f"{name}_mib": round(size / MIB) for name, size in peaks.items()}
    output_mib = round((folder / "out.jsonl").stat().st_size / MIB)
    return {"rows": rows, "output_mib": output_mib, **figures, "seconds": round(time.perf_counter() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    rows = parser.parse_args().rows
    prepare_environment()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_tiny_model(folder / "model")
        (folder / "reward.py").write_text(REWARD)
        for count in (rows, 10 * rows):
            print(json.dumps(measure(folder, count)), flush=True)


if __name__ == "__main__":
    main()
