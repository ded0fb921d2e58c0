"""Time and memory of preparing data as it grows, and of reading the result as training does.

    python benchmarks/prepare_scale.py --rows 100000 1000000

Each measurement runs in a process of its own and prints a line of JSON. Linux only, as memory is read from /proc.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from rlhf_core.config.data import DataSettings
from rlhf_core.datasets.preparation import prepare_data
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer
from rlhf_core.runtime.process_setup import prepare_environment

WORDS = ["the", "film", "story", "quiet", "actor", "never", "warm", "scene", "with", "plot", "slow", "bright", "and"]
BATCHES, BATCH_SIZE = 20, 128


class Silent:
    def phase(self, name: str, total: int, unit: str) -> None: ...

    def advance(self, count: int) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


def memory_mib(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def write_workspace(root: Path, rows: int, words: int) -> None:
    """Distinct SFT rows, and one prompt so that no second kind is derived from them."""
    generator = random.Random(0)
    for kind in ("sft", "prompts"):
        (root / "data/raw" / kind).mkdir(parents=True)
    (root / "data/raw/prompts/one.jsonl").write_text('{"prompt": "Review:"}\n')
    with (root / "data/raw/sft/rows.jsonl").open("w") as file:
        for number in range(rows):
            prompt, answer = (" ".join(generator.choices(WORDS, k=words // 2)) for _ in range(2))
            file.write(json.dumps({"prompt": f"{number}: {prompt}", "completion": f" {answer}"}) + "\n")


def prepare(root: Path, model: str) -> dict[str, Any]:
    renderer = Renderer(load_tokenizer(model))
    before, start, cpu_start = memory_mib("VmRSS"), time.perf_counter(), time.process_time()
    summary = prepare_data(root, root / "prepared", DataSettings(), renderer, Silent())["sft"]
    return {
        "rows": summary["train"] + summary["held_out"],
        "tokens": summary["tokens"],
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
        "peak_mib": round(memory_mib("VmHWM")),
        "of_which_libraries_mib": round(before),
        "stored_mib": round((root / "prepared/sft/rows.arrow").stat().st_size / 2**20),
    }


def read(root: Path) -> dict[str, Any]:
    """The memory is the process's own. Mapped pages of the file are cache, which the kernel takes back at need."""
    before, start = memory_mib("RssAnon"), time.perf_counter()
    split, generator = PreparedSplit(root / "prepared/sft", "train"), random.Random(0)
    for _ in range(BATCHES):
        split.take(generator.choices(range(len(split)), k=BATCH_SIZE))
    return {
        "read_ms_per_batch": round((time.perf_counter() - start) / BATCHES * 1000, 1),
        "read_added_mib": round(memory_mib("RssAnon") - before, 1),
    }


def in_new_process(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--words", type=int, default=24, help="in a prompt and its answer together")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="whose tokenizer and template are used")
    arguments = parser.parse_args()
    prepare_environment()
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            write_workspace(root, rows, arguments.words)
            print(json.dumps(in_new_process(prepare, root, arguments.model) | in_new_process(read, root)), flush=True)


if __name__ == "__main__":
    main()
