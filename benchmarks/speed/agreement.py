"""Our losses beside TRL's, from the same start and on the same batches, in fp32."""

from functools import partial

from .sides import ours, theirs
from .workload import Bench, show

JOBS = ("sft", "reward", "dpo")
STEPS = 20
TOLERANCE = 1e-3


def losses(bench: Bench) -> None:
    short = {job: {"max_steps": STEPS, "batch_size": 2, "learning_rate": 3e-6} for job in JOBS}
    root = bench.workspace("losses", short, {"precision": "fp32", "data.max_length": 256})
    choice = {"precision": "fp32", "micro_batch": 1, "pad_to_multiple_of": None}
    rows, gaps = [], []
    for job in JOBS:
        sides = {"ours": partial(ours, root, job), "trl": partial(theirs, root, job, choice)}
        mine, peer = ([s["loss"] for s in bench.once(f"losses-{x}-{job}", sides[x])["steps"]] for x in sides)
        gaps.append(max(abs(a - b) for a, b in zip(mine, peer, strict=True)))
        rows.append([job, len(mine), f"{min(mine):.3f} to {max(mine):.3f}", f"{gaps[-1]:.1e}"])
    show(("Loss", "Steps", "Range", "Largest gap to TRL's"), rows)
    if not all(gap <= TOLERANCE for gap in gaps):
        raise SystemExit(f"A loss is more than {TOLERANCE} from TRL's.")
