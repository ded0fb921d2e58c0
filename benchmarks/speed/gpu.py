"""Our stages beside TRL's on one GPU, with steps that are large enough to fill it."""

import json
from functools import partial
from statistics import median

import torch

from .sides import ours, theirs
from .throughput import step_seconds
from .workload import GRPO, JOBS, Bench, show

TARGET = 2.0
_FITTING = {"batch_size": 64, "max_steps": 5}
SETTINGS = {
    **dict.fromkeys(("sft", "reward", "dpo"), _FITTING),
    "ppo": {"steps": 4, "rollout_batch_size": 64, "max_new_tokens": 256},
    "roles.sampler.engine": "auto",
}
#: TRL runs the whole job with each of these, and its fastest counts.
CHOICES = [{"micro_batch": rows, "pad_to_multiple_of": None, "precision": "mixed"} for rows in (8, 16, 32)]


def gpu(bench: Bench) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This part needs a GPU, and a CUDA build of torch.")
    rows = []
    for job in JOBS:
        root = bench.workspace("gpu", SETTINGS, GRPO if job == "grpo" else {})
        runs = [bench.once(f"gpu-ours-{job}-{repeat}", partial(ours, root, job)) for repeat in range(bench.repeats)]
        mine, peer = median(map(step_seconds, runs)), {}
        for choice in CHOICES:
            try:
                result = bench.once(f"gpu-trl-{job}-{choice['micro_batch']}", partial(theirs, root, job, choice))
            except SystemExit as failure:
                if peer and "out of memory" in str(failure):
                    break
                raise
            peer[step_seconds(result)] = choice
        best = min(peer)
        verdict = "met" if best / mine >= TARGET else "missed"
        rows.append([job, f"{mine:.2f}", f"{best:.2f}", f"{best / mine:.2f}x", verdict, json.dumps(peer[best])])
        print(job, *(note for note in runs[-1]["notes"] if note.startswith("Time")))
    print(torch.cuda.get_device_name())
    show(("Seconds after the first step", "Ours", "TRL", "Ratio", f"{TARGET:g}x", "TRL's settings"), rows)
