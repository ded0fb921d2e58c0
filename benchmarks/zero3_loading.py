"""How much memory each of two ZeRO-3 ranks takes to load and export a model, beside the model's size.

python benchmarks/zero3_loading.py [MODEL]

With no MODEL, it makes one with random weights, in the shape of a Llama of 1.2B parameters.
The figure is the growth of the process's peak resident memory, mapped files included. Linux only.
"""

import re
import sys
import tempfile
from pathlib import Path

from random_llama import save_random_llama

from rlhf_core.cluster.session import connect
from rlhf_core.cluster.worker_set import WorkerSet
from rlhf_core.config.cluster import Layout
from rlhf_core.config.files import build_settings
from rlhf_core.config.optimisation import Lora, Optimisation
from rlhf_core.models.files import ModelSource, find_model
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.process_setup import prepare_environment
from rlhf_core.storage.store import Store
from rlhf_core.workers.remote import RemoteModel, open_groups
from rlhf_core.workers.specs import ModelSpec

LOAD = "rlhf_core.workers.model:ModelWorker"


def resident(pid: int, line: str) -> int:
    return 1024 * int(re.findall(rf"{line}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def measure(worker_set: WorkerSet, spec: ModelSpec, target: Store) -> tuple[int, int]:
    ranks = open_groups(worker_set, {"policy": spec}, Reporter())[0]["policy"]
    ranks.call("rlhf_core.workers.engine:start_deepspeed").result()
    pids = [worker_set.workers[actor].pid for actor in ranks.actors]
    before = {pid: resident(pid, "VmRSS") for pid in pids}
    ranks.call(LOAD, spec, "bf16").result()
    loading = max(resident(pid, "VmHWM") - before[pid] for pid in pids)
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    RemoteModel(ranks, spec, "bf16").export(target)
    return loading, max(resident(pid, "VmHWM") - before[pid] for pid in pids)


def main(name: str) -> None:
    prepare_environment()
    files = Store(str(find_model(Path.cwd(), ModelSource("MODEL", name))))
    cluster = build_settings({"roles.policy.workers": 2}).cluster
    cases = {
        "ZeRO-3, frozen": ModelSpec(files, "policy", Layout(zero_stage=3)),
        "ZeRO-3, LoRA": ModelSpec(files, "policy", Layout(zero_stage=3), Optimisation(lora=Lora(rank=8))),
        "No ZeRO, frozen": ModelSpec(files, "policy", Layout()),
    }
    with connect(cluster, 0):
        for case, spec in cases.items():
            worker_set = WorkerSet(cluster, ["policy"])
            with tempfile.TemporaryDirectory() as folder:
                try:
                    peaks = measure(worker_set, spec, Store(folder))
                finally:
                    worker_set.close()
                size = sum(file.stat().st_size for file in Path(folder).iterdir())
            loading, export = (f"{peak / 2**20:.0f} MiB ({peak / size:.2f} models)" for peak in peaks)
            print(f"{case}: loading {loading}, export {export}; the model is {size / 2**20:.0f} MiB in bf16")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else save_random_llama(scratch))
