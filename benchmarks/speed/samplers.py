"""One sampler's speed, in a process of its own. It reads the work from a JSON file and writes tokens/s over it."""

import json
import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_core.config.cluster import SamplerRole
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import SamplingOptions, SamplingRequest
from rlhf_core.workers import device
from rlhf_core.workers.sampler import BuiltinSampler
from rlhf_core.workers.specs import SamplerSpec, SamplingJob
from rlhf_core.workers.vllm_sampler import VllmSampler

#: Answers the prompts with this many tokens each, stopping at none, and counts the tokens.
Answer = Callable[[list[list[int]], int], int]


def plain(folder: str, precision: str) -> Answer:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=device.DTYPES[precision]).to(device.current())
    model.generation_config.eos_token_id = None
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def answer(prompts: list[list[int]], count: int) -> int:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device)
        with torch.inference_mode():
            tokens = model.generate(**inputs, do_sample=True, top_k=0, top_p=1.0, temperature=1.0, max_new_tokens=count)
        return tokens.numel() - inputs["input_ids"].numel()

    return answer


def product(engine: str, folder: str, precision: str) -> Answer:
    spec = SamplerSpec(Store(folder), SamplerRole(), 256)
    sampler = (VllmSampler if engine == "vllm" else BuiltinSampler)(spec, precision)

    def answer(prompts: list[list[int]], count: int) -> int:
        requests = [SamplingRequest(prompt, [seed]) for seed, prompt in enumerate(prompts)]
        (answered,) = sampler.sample(
            SamplingJob(uuid.uuid4().hex, [requests]), SamplingOptions(count, 1.0, [])
        ).values()
        return sum(len(sample.tokens) for (sample,) in answered)

    return answer


if __name__ == "__main__":
    file = Path(sys.argv[1])
    work = json.loads(file.read_text())
    given = work["model"], device.set_up(os.cpu_count() or 1)
    answer = plain(*given) if work["engine"] == "generate" else product(work["engine"], *given)
    answer(work["warm_up"], 4)
    began = time.monotonic()
    tokens = answer(work["prompts"], work["new_tokens"])
    file.write_text(json.dumps(tokens / (time.monotonic() - began)))
