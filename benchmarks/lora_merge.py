"""How much of a small LoRA update in bf16 reaches the exported model and the sampler.

python benchmarks/lora_merge.py [MODEL]

The policy takes four steps of SFT at rank 16 and a rate of 3e-5, on the example's rows. The adapter's own shift in
log-probs is that of the base model plus the adapter in fp32. Every model is read in fp32, so only the merging rounds.
"""

import copy
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_core.cluster.session import connect
from rlhf_core.cluster.worker_set import WorkerSet
from rlhf_core.config.cluster import Layout
from rlhf_core.config.files import build_settings
from rlhf_core.config.optimisation import Lora, Optimisation
from rlhf_core.models.adapters import AdapterBase, read_adapter
from rlhf_core.models.files import ADAPTER_FILE, ModelSource, find_model, write_weight_index
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.process_setup import prepare_environment
from rlhf_core.stages.sft import imitation_task
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import Group, SamplingOptions, SamplingRequest
from rlhf_core.workers.remote import WorkerSpec, load_workers, open_groups
from rlhf_core.workers.specs import ModelSpec, SamplerSpec
from rlhf_core.workspace.scaffold import EXAMPLE

STEPS, BATCH, RATE = 4, 8, 3e-5


def example_rows(folder: Path, count: int) -> list[Group]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = map(json.loads, (EXAMPLE / "sft.jsonl").read_text().splitlines()[:count])
    return [Group(tokenizer.encode(prompt), [tokenizer.encode(answer)]) for prompt, answer in map(dict.values, rows)]


@torch.no_grad()
def log_probs(model: Any, groups: Sequence[Group]) -> torch.Tensor:
    rows = []
    for group in groups:
        ids = torch.tensor([*group.prompt, *group.answers[0]], dtype=torch.long)
        logits = model(ids[None]).logits[0, len(group.prompt) - 1 : -1]
        rows.append(logits.log_softmax(-1).gather(1, ids[len(group.prompt) :, None])[:, 0])
    return torch.cat(rows)


def train_and_sample(folder: Path, target: Path, rows: list[Group]) -> tuple[list[Group], torch.Tensor]:
    """Train, export into `target` and sync. Returns the sampler's answers, with its log-probs for them."""
    cluster = build_settings({"roles.sampler.engine": "builtin"}).cluster
    specs: dict[str, WorkerSpec] = {
        "policy": ModelSpec(Store(str(folder)), "policy", Layout(), Optimisation(lora=Lora(rank=16))),
        "sampler": SamplerSpec(Store(str(folder)), cluster.roles.sampler, 256),
    }
    with connect(cluster, 0, 2**28):
        worker_set = WorkerSet(cluster, specs)
        groups, _ = open_groups(worker_set, specs, Reporter())
        policy = load_workers(groups, {"policy": specs["policy"]}, "bf16", Reporter())["policy"]
        sampler = load_workers(groups, {"sampler": specs["sampler"]}, "fp32", Reporter())["sampler"]
        for step in range(STEPS):
            policy.step([imitation_task(rows[step * BATCH : (step + 1) * BATCH])], RATE).result()
        write_weight_index(target, policy.export(Store(str(target))))
        policy.export_adapter(Store(str(target / ADAPTER_FILE)), AdapterBase(str(folder)))
        sampler.load_weights(policy)
        samples = sampler.generate(
            [SamplingRequest(row.prompt, [n]) for n, row in enumerate(rows)], SamplingOptions(24, 1.0, [])
        )
        answers = [Group(row.prompt, [sample.tokens.tolist()]) for row, (sample,) in zip(rows, samples, strict=True)]
        sampled = torch.cat([torch.tensor(sample.log_probs) for (sample,) in samples])
        worker_set.close()
    shutil.copy(folder / "config.json", target)
    return answers, sampled


def merged(base: Any, folder: Path, dtype: torch.dtype) -> Any:
    """Add the adapter in `folder` to a copy of the base model, rounding each sum to the nearest number of `dtype`."""
    model, adapter = copy.deepcopy(base), read_adapter(folder)
    for layer in adapter.factors:
        down, up = adapter.update(layer)
        weight = model.get_submodule(layer).weight
        weight.data = (weight.data + up.float() @ down.float()).to(dtype).float()
    return model


def show(name: str, shift: torch.Tensor, wanted: torch.Tensor) -> None:
    kept, error = shift @ wanted / (wanted @ wanted), (shift - wanted).norm() / wanted.norm()
    print(f"{name}: keeps {kept:.1%} of the shift. Its error for each token is {error:.0%} of the shift.")


def main(name: str) -> None:
    prepare_environment()
    folder = find_model(Path.cwd(), ModelSource("MODEL", name))
    rows = example_rows(folder, STEPS * BATCH)
    with tempfile.TemporaryDirectory() as scratch:
        answers, sampled = train_and_sample(folder, Path(scratch), rows)
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()
        exact, nearest = (merged(base, Path(scratch), dtype) for dtype in (torch.float32, torch.bfloat16))
        exported = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)
    before = log_probs(base, rows)
    wanted = log_probs(exact, rows) - before
    print(f"The adapter raises the trained tokens' log-probs by {wanted.mean():.4f} on average.")
    show("Rounded to the nearest", log_probs(nearest, rows) - before, wanted)
    show("The exported model", log_probs(exported, rows) - before, wanted)
    before = log_probs(base, answers)
    show("The sampler, on its own answers", sampled - before, log_probs(exact, answers) - before)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M")
