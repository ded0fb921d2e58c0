"""The planned and the measured peak of GRPO on a CPU, with 2 and with 16 long answers to one prompt.

python benchmarks/long_answers.py [--tokens 1024]

The model is SmolLM2-135M's shape with 8 layers and random weights, so that every answer runs to its limit.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from random_llama import save_random_llama

import rlhf_flows
from rlhf_core.runtime.process_setup import prepare_environment

RLHF = Path(sysconfig.get_path("scripts"), "rlhf")
SIZES = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}


def measure(root: Path, model: str, answers: int, tokens: int) -> tuple[int, int, float]:
    """Run two steps. Returns the planned and the measured peak of all processes, and the answers' mean length."""
    ppo = {"algorithm": "grpo", "steps": 2, "minibatches": 1, "max_new_tokens": tokens}
    ppo |= {"rollout_batch_size": answers, "samples_per_prompt": answers}
    settings = {"model.name": model, "sft.from": model, "reward.from": "reward.py:letters", "ppo": ppo}
    rlhf_flows.init(root, blank=True, settings=settings | {"data.max_length": 64, "keep_last_checkpoint": False})
    (root / "reward.py").write_text("def letters(completions):\n    return [len(x) % 7 for x in completions]\n")
    (root / "data/raw/prompts/rows.jsonl").write_text("".join(f'{{"prompt": "{n} is"}}\n' for n in range(20)))
    for stage in ("prepare", "sft", "reward", "ppo"):
        subprocess.run([RLHF, "stage", stage], cwd=root, check=True, stdout=sys.stderr)
    peaks = json.loads((root / ".rlhf/stages/ppo/memory.json").read_text())
    length = json.loads((root / "metrics/ppo.json").read_text())["length"]
    return peaks["planned_host_bytes"], peaks["measured_host_bytes"], length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1024)
    tokens = parser.parse_args().tokens
    prepare_environment()
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_llama(f"{folder}/model", **SIZES)
        for answers in (2, 16):
            planned, measured, length = measure(Path(folder, str(answers)), model, answers, tokens)
            peaks.append(measured)
            print(
                f"{answers} answers of {length:,.0f} tokens: {measured / 2**20:,.0f} MiB measured, and "
                f"{planned / 2**20:,.0f} MiB planned ({planned / measured - 1:+.1%})"
            )
    print(f"16 answers against 2: {peaks[1] / peaks[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
