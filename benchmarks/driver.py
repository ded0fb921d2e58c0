"""The driver's time and memory for one RL step of long answers, with workers that cost nothing.

python benchmarks/driver.py [--answers 512] [--tokens 16384] [--algorithm grpo]

The stage, Ray and the reward's process are real. The sampler draws random tokens, and the models make up log-probs.
Time is the driver's processor time for a step. Memory is the growth of its resident size over two steps, at the
peak, sampled every 5 ms. Linux only.
"""

import argparse
import os
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from random_llama import save_random_llama

import rlhf_flows
from rlhf_core.config.files import load_settings
from rlhf_core.diagnostics.throughput import Effort
from rlhf_core.planner.memory.usage import ANSWERS, STORED_ANSWERS
from rlhf_core.planner.plan import plan_stage
from rlhf_core.rl.trainer import Trainer
from rlhf_core.runner.supervisor import supervise
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.process_setup import prepare_environment
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stages.table import STAGES
from rlhf_core.trajectories import Group, SamplingOptions, SamplingRequest, Trajectory
from rlhf_core.workers import remote
from rlhf_core.workers.sampler import BuiltinSampler
from rlhf_core.workers.specs import AnswerOutput, SamplerSpec
from rlhf_core.workspace.stage_jobs import job_of

STEPS = 2
#: The commonest tokens, whose texts are about as long as those of real answers.
VOCABULARY = range(200, 4000)
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


def made_up_log_probs(tokens: Any) -> np.ndarray:
    return np.asarray(tokens, dtype=np.float32) / -1000


class InstantSampler(BuiltinSampler):
    def answer(self, items: Sequence[Sequence[SamplingRequest]], queue: Any, sampling: SamplingOptions) -> Any:
        def drawn(seed: int) -> Trajectory:
            size = sampling.max_new_tokens
            tokens = np.random.default_rng(seed).integers(VOCABULARY.start, VOCABULARY.stop, size, dtype=np.int32)
            return Trajectory(tokens, made_up_log_probs(tokens))

        return {number: [list(map(drawn, each.seeds)) for each in items[number]] for number in queue.first_come()}


class InstantModel:
    def __init__(self, *_: Any) -> None: ...

    def infer(self, groups: Sequence[Group], *_: Any) -> list[list[AnswerOutput]]:
        return [[AnswerOutput(made_up_log_probs(answer), None) for answer in group.answers] for group in groups]

    def step(self, *_: Any) -> dict[str, float]:
        return {"skipped": 0}

    def take_effort(self) -> Effort:
        return Effort()

    def warnings(self) -> list[str]:
        return []

    def nothing(self, *_: Any) -> None: ...

    why_padded = connect = send_weights = nothing


class Measured(BaseException):
    """Ends the stage once its steps are done."""


def resident(line: str) -> int:
    return 1024 * int(re.findall(rf"{line}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def watch(peaks: dict[str, int]) -> None:
    """Keep the highest value of each of these lines of the process's status."""
    while True:
        for line in peaks:
            peaks[line] = max(peaks[line], resident(line))
        time.sleep(0.005)


def measured_steps(trainer: Trainer) -> None:
    state = trainer.checkpoints.restore()
    before = {line: resident(line) for line in ("RssAnon", "RssShmem", "VmRSS")}
    peaks = dict(before)
    watcher = threading.Thread(target=watch, args=(peaks,), daemon=True)
    watcher.start()
    began = time.process_time()
    for step in range(STEPS):
        trainer.take_step(step, state)
    watching = time.clock_gettime(time.pthread_getcpuclockid(watcher.ident or 0))
    seconds = (time.process_time() - began - watching) / STEPS
    own, shared, both = (f"{(peaks[line] - before[line]) / 2**20:,.0f} MiB" for line in peaks)
    print(f"A step takes {seconds:.2f} s. The driver's own memory grows by {own}, from {before['RssAnon'] >> 20} MiB.")
    print(f"It touches {shared} of the object store. Together they peak at {both}.")
    raise Measured


def make_workspace(folder: Path, arguments: argparse.Namespace) -> Path:
    model = save_random_llama(str(folder / "model"), **TINY, max_position_embeddings=2 * arguments.tokens)
    ppo = {"algorithm": arguments.algorithm, "samples_per_prompt": 16}
    ppo |= {"rollout_batch_size": arguments.answers, "max_new_tokens": arguments.tokens}
    settings = {"model.name": model, "sft.from": model, "reward.from": "reward.py:length", "ppo": ppo}
    settings |= {"memory_check": "warn", "roles.sampler.engine": "builtin", "data.max_length": 64}
    rlhf_flows.init(root := folder / "workspace", blank=True, settings=settings)
    (root / "reward.py").write_text("def length(completions):\n    return [len(text) % 7 for text in completions]\n")
    (root / "data/raw/prompts/rows.jsonl").write_text("".join(f'{{"prompt": "{n} is"}}\n' for n in range(1000)))
    return root


def planned_bytes(root: Path) -> int:
    settings = load_settings(root)
    plan = plan_stage(root, settings, STAGES["ppo"].planned(ModelLocations(root, settings.params)))
    return sum(item.size for item in plan.items_of(plan.peaks[0]) if item.what in (ANSWERS, STORED_ANSWERS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--answers", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--algorithm", default="grpo")
    arguments = parser.parse_args()
    prepare_environment()
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)

    def instant(spec: Any) -> str:
        return "driver:InstantSampler" if isinstance(spec, SamplerSpec) else "driver:InstantModel"

    with tempfile.TemporaryDirectory() as folder:
        root = make_workspace(Path(folder), arguments)
        with mock.patch.object(remote, "_worker_class", instant), mock.patch.object(Trainer, "train", measured_steps):
            try:
                for stage in ("prepare", "sft", "reward", "ppo"):
                    supervise(job_of(root, stage, [stage]), Reporter())
            except Measured:
                print(f"The plan counts {planned_bytes(root) / 2**20:,.0f} MiB for the answers.")


if __name__ == "__main__":
    main()
