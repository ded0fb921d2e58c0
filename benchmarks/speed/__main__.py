"""Measure the real stages beside TRL, on the same model, rows, batches and precision."""

import argparse
import tempfile
from pathlib import Path

from rlhf_core.runtime.process_setup import prepare_environment

from . import agreement, gpu, growth, throughput
from .workload import Bench, write_pairs

PARTS = {
    "training": throughput.training,
    "sampling": throughput.sampling,
    "idle": growth.idle,
    "losses": agreement.losses,
    "growth": growth.growth,
    "gpu": gpu.gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("pairs", nargs="?", type=Path, help="a file or folder of pairs; by default, generated ones")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[name for name in PARTS if name != "gpu"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--attempts", type=int, default=3, help="for a measurement that the machine's host disturbs")
    parser.add_argument("--keep", type=Path, help="a folder that keeps each measurement, so that a run can continue")
    arguments = parser.parse_args()
    if arguments.pairs and not arguments.pairs.exists():
        parser.error(f"{arguments.pairs} does not exist")
    if min(arguments.repeats, arguments.attempts) < 1:
        parser.error("--repeats and --attempts must be 1 or more")
    prepare_environment()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        pairs = arguments.pairs or write_pairs(folder / "pairs.jsonl", 400, 40, 200)
        bench = Bench(folder, pairs.resolve(), arguments.model, arguments.repeats, arguments.attempts)
        for name in arguments.only:
            PARTS[name](bench)


main()
