"""Tokens and episodes a second: the median of repeats in which the two sides take turns."""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from rlhf_core.config.files import load_settings
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.models.files import ModelSource, find_model

from .bound import needed_flops, product_rate
from .sides import ALLOCATOR, HERE, SCRIPTS, ours, run, theirs
from .workload import GRPO, JOBS, PPO, Bench, batches, show

VLLM = HERE.parents[1] / ".venv-vllm/bin/python"
FINALISTS = 3


def step_seconds(result: dict[str, Any]) -> float:
    return result["steps"][-1]["time"] - result["steps"][0]["time"]


def _with_range(rates: list[float]) -> str:
    digits = 0 if min(rates) > 100 else 2
    return f"{median(rates):,.{digits}f} ({min(rates):,.{digits}f} to {max(rates):,.{digits}f})"


def _workspace(bench: Bench, job: str) -> Path:
    return bench.workspace("speed", {"ppo": PPO, "grpo": GRPO}.get(job, {}))


def _fastest_choice(bench: Bench, job: str) -> dict[str, Any]:
    """The search times one short step, which can rank close choices wrongly. Its best few run the whole job."""
    root = _workspace(bench, job)
    tried = bench.once(f"search-{job}", partial(theirs, root, job, None))["tried"]
    choices = [each["choice"] for each in sorted(tried, key=lambda each: each["seconds"])[:FINALISTS]]
    seconds = [
        step_seconds(bench.once(f"final-{job}-{place}", partial(theirs, root, job, choice)))
        for place, choice in enumerate(choices)
    ]
    return choices[seconds.index(min(seconds))]


def _speed(bench: Bench, job: str, runs: list[tuple[Any, Any]], rate: float) -> list[str]:
    root, steps = _workspace(bench, job), runs[0][0]["steps"][1:]
    timed, episodes = batches(root, job)[1:], load_settings(root).params.ppo.rollout_batch_size
    if JOBS[job][0] == "ppo":
        unit, count = "episodes/s", episodes * len(timed)
    else:
        unit, count = "tokens/s", sum(len(g.prompt) + len(a) for batch in timed for g in batch for a in g.answers)
    mine, peer = ([count / step_seconds(result) for result in side] for side in zip(*runs, strict=True))
    sampled = (episodes * step.get("length", 0) for step in steps)
    bound = count * rate / sum(map(partial(needed_flops, root / "models/sft", job), timed, sampled))
    ratios = f"{median(mine) / median(peer):.2f}x", f"{median(mine) / bound:.0%}", f"{bound / median(peer):.2f}x"
    return [f"{job}, {unit}", _with_range(mine), _with_range(peer), runs[0][1]["version"], *ratios]


def _memory(bench: Bench, job: str, runs: list[tuple[Any, Any]], choice: dict[str, Any]) -> list[str]:
    """The training worker's peak. TRL counts a micro-batch in rows, which we match with the tokens of as many."""
    root, peaks = _workspace(bench, job), [median(r["peak"] for r in side) for side in zip(*runs, strict=True)]
    if choice["precision"] == "bf16":
        peaks[1] = bench.once(f"trl-{job}-masters", partial(theirs, root, job, {**choice, "precision": "mixed"}))[
            "peak"
        ]
    lengths = [sum(len(g.prompt) + len(a) for a in g.answers) for batch in batches(root, job) for g in batch]
    tokens = round(choice["micro_batch"] * mean(lengths))
    root = bench.workspace("speed", {"roles.policy.micro_batch_tokens": tokens})
    alike = bench.once(f"ours-{job}-alike", partial(ours, root, job))
    ratio = median(step_seconds(peer) for _, peer in runs) / step_seconds(alike)
    return [job, *(f"{peak / 2**20:,.0f}" for peak in (*peaks, alike["peak"])), str(tokens), f"{ratio:.2f}x"]


def training(bench: Bench) -> None:
    runs: dict[str, list[tuple[Any, Any]]] = {job: [] for job in JOBS}
    best = {}
    for repeat in range(bench.repeats):
        for job in JOBS:
            root = _workspace(bench, job)
            mine = bench.once(f"ours-{job}-{repeat}", partial(ours, root, job))
            best[job] = _fastest_choice(bench, job)
            runs[job].append((mine, bench.once(f"trl-{job}-{repeat}", partial(theirs, root, job, best[job]))))
    rate = bench.once("product-rate", product_rate)
    print(f"Matrix products: {rate / 1e9:,.0f} GFLOP/s")
    rows = [[*_speed(bench, job, runs[job], rate), json.dumps(best[job])] for job in JOBS]
    show(("Work", "Ours", "TRL", "Version", "Ratio", "Of the bound", "Bound over TRL", "TRL's settings"), rows)

    rows = [_memory(bench, job, runs[job], best[job]) for job in ("sft", "reward", "dpo")]
    show(("Peak MiB", "Ours", "TRL with fp32 masters", "Ours at TRL's micro-batch", "Its tokens", "Its ratio"), rows)
    for job in JOBS:
        print(job, *(note for note in runs[job][-1][0]["notes"] if note.startswith("Time")))


def sampling(bench: Bench) -> None:
    root = _workspace(bench, "sft")
    run([SCRIPTS / "dvc", "repro", "prepare"], root)
    prompts = [
        record.group.prompt for record in PreparedSplit(root / "data/prepared/prompts", "train").take(range(128))
    ]
    work = {"model": str(find_model(root, ModelSource("--model", bench.model))), "new_tokens": 64}
    work |= {"warm_up": prompts[64:], "prompts": prompts[:64]}

    def measure(engine: str) -> float:
        (file := bench.folder / "sampling-work").write_text(json.dumps({**work, "engine": engine}))
        run([VLLM if engine == "vllm" else sys.executable, "-P", HERE / "samplers.py", file], root, ALLOCATOR)
        return json.loads(file.read_text())

    rates: dict[str, list[float]] = {"generate": [], "builtin": [], "vllm": []}
    for repeat in range(bench.repeats):
        for engine, each in rates.items():
            each.append(bench.once(f"{engine}-{repeat}", partial(measure, engine)))
    rows = [[name, _with_range(x), f"{median(x) / median(rates['generate']):.2f}x"] for name, x in rates.items()]
    show(("64 answers of 64 tokens", "Tokens/s", "Ratio"), rows)
