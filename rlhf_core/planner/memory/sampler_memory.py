"""The footprint of a sampler, the built-in one or vLLM."""

import math

from ...config.cluster import SamplerRole
from ...models.architectures import LLAMA_LIKE
from ..workload import PlannedModel
from . import activations, footprints, overheads
from .footprints import IDLE, LOADING, SAMPLING, SYNCING, Conditions, Footprint, MemoryPart, Place

#: Copies of limits in modules that import torch. A test keeps them equal.
PREFILL_TOKENS = {False: 1024, True: 4096}
CPU_BLOCK = 128
#: Tokens in one of vLLM's forward passes, at most.
VLLM_BATCH_TOKENS = 16384
#: The most answers that `auto` has vLLM write at a time, which is vLLM's own default on a large GPU.
VLLM_LARGEST_BATCH = 1024
#: The share of `max_new_tokens` that an answer has on average while it is being written. It only sizes batches.
TYPICAL_LENGTH = 0.25


def answers_per_engine(model: PlannedModel, role: SamplerRole) -> int:
    """Count one engine's answers in a call, if it takes whole prompts wherever there are enough of those."""
    reads, engines = model.reads, role.worker_count
    if reads.groups >= engines:
        return math.ceil(reads.groups / engines) * reads.answers
    return min(reads.answers, 2 * math.ceil(reads.groups * reads.answers / engines))


def _answers_at_once(model: PlannedModel, role: SamplerRole) -> int:
    return min(role.layout().batch_size, answers_per_engine(model, role))


def _vllm_row(model: PlannedModel, role: SamplerRole, conditions: Conditions, tokens: int) -> float:
    """The bytes of one row's cache on each of an engine's devices."""
    split = min(role.layout().tensor_parallel, model.shape.kv_heads)
    return activations.cache_per_row(model.shape, tokens, conditions.width) / split


def _vllm_weights(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> MemoryPart:
    return MemoryPart("weights", conditions.width * model.shape.elements / role.layout().tensor_parallel)


def _vllm_work(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> list[MemoryPart]:
    shape, layout = model.shape, role.layout()
    tokens = min(VLLM_BATCH_TOKENS, _answers_at_once(model, role) * model.reads.prompt)
    per_token = conditions.width * (3 * shape.mlp / layout.tensor_parallel + 4 * shape.hidden)
    return [
        MemoryPart("activations", tokens * per_token),
        MemoryPart("logits", 12 * layout.batch_size * shape.vocabulary),
    ]


def _vllm_fixed(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> float:
    """What vLLM holds on a GPU besides its cache, which takes the rest of its share."""
    parts = [_vllm_weights(model, role, conditions), *_vllm_work(model, role, conditions)]
    return sum(part.size for part in parts) * (1 + overheads.DEVICE_FRAGMENTATION)


def vllm_cached_answers(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> int:
    """Count the answers of a typical length that vLLM's cache on a GPU holds. It is at least one."""
    reads = model.reads
    tokens = math.ceil(reads.mean_prompt / reads.answers + TYPICAL_LENGTH * reads.answer)
    cache = role.layout().memory_share * conditions.gpu_memory - _vllm_fixed(model, role, conditions)
    return max(1, int(cache / _vllm_row(model, role, conditions, tokens)))


def _builtin_phases(
    model: PlannedModel, role: SamplerRole, conditions: Conditions, sleeps: bool
) -> dict[str, list[MemoryPart]]:
    shape, reads, width = model.shape, model.reads, conditions.width
    size = width * shape.elements
    rows = _answers_at_once(model, role) if shape.packs else min(reads.answers, role.layout().batch_size)
    weights = [
        MemoryPart("weights", size) if conditions.sync_bucket else footprints.whole_weights(model, conditions, size)
    ]
    read = footprints.host_copy(model, conditions, size)
    if not conditions.on_gpu and conditions.precision == "bf16" and shape.architecture in LLAMA_LIKE:
        # The weights are packed for the matrix kernel, so a tied embedding cannot serve as the head.
        weights = [MemoryPart("weights", size + shape.tied * width * shape.embedding)]
        read = [part for part in [footprints.whole_weights(model, conditions, size)] if part.key]
    prompts = reads.prompt + max(0, rows // reads.answers - 1) * reads.mean_prompt
    prefill = max(reads.prompt, min(PREFILL_TOKENS[conditions.on_gpu], prompts))
    if not shape.packs:  # each answer's row reads the prompt for itself
        prefill = rows * reads.prompt
    work = [
        MemoryPart("KV cache", rows * activations.cache_per_row(shape, reads.sequence, width)),
        MemoryPart("activations", prefill * activations.working_per_token(shape, reads.prompt, width)),
        MemoryPart("logits", 12 * rows * shape.vocabulary),
    ]
    return {
        IDLE: footprints.on_host(weights) if sleeps and conditions.on_gpu else weights,
        LOADING: [*weights, *read],
        SAMPLING: [*weights, *work],
    }


def _vllm_phases(
    model: PlannedModel, role: SamplerRole, conditions: Conditions, sleeps: bool
) -> tuple[dict[str, list[MemoryPart]], float]:
    """Return vLLM's memory by phase on each of an engine's devices, and the least GPU memory that it can run in."""
    weights = _vllm_weights(model, role, conditions)
    one = _vllm_row(model, role, conditions, model.max_length + (0 if conditions.on_gpu else 2 * CPU_BLOCK))
    work = _vllm_work(model, role, conditions)
    engine = MemoryPart("vLLM", overheads.VLLM_PROCESS, "host")
    if not conditions.on_gpu:
        resting = [engine, weights, MemoryPart("KV cache", max(one, min(2**30, one * role.layout().batch_size)))]
        return {IDLE: resting, LOADING: resting, SAMPLING: [*resting, *work]}, 0
    fixed = _vllm_fixed(model, role, conditions)
    cache = MemoryPart("KV cache", max(one, role.layout().memory_share * conditions.gpu_memory - fixed))
    # Weights that the next sync replaces are dropped. Of others, the pinned host copy stays allocated.
    asleep = [] if model.is_always_synced else footprints.on_host([weights])
    resting = [engine, *asleep] if sleeps else [engine, weights, cache]
    awake = [*resting, weights, cache, *work] if sleeps else [*resting, *work]
    return {IDLE: resting, LOADING: awake, SAMPLING: awake}, fixed + one


def sampler_footprint(model: PlannedModel, role: SamplerRole, conditions: Conditions, takes_turns: bool) -> Footprint:
    sleeps = role.sleep and takes_turns
    needs = 0.0
    if role.engine == "vllm":
        phases, needs = _vllm_phases(model, role, conditions, sleeps)
    else:
        phases = _builtin_phases(model, role, conditions, sleeps)
    if model.plays_episodes:
        size = _answers_at_once(model, role) * overheads.EPISODE_PROCESS
        phases[SAMPLING] = [*phases[SAMPLING], MemoryPart("environments", size, "host")]
    if conditions.sync_bucket:
        shape, width = model.shape, conditions.width
        split = role.layout().tensor_parallel
        size = width * shape.elements
        place: Place = "host" if conditions.transport == "store" else "device"
        phases[SYNCING] = [*phases[IDLE], MemoryPart("sync buffer", conditions.largest_bucket(shape), place)]
        if role.engine == "vllm" and conditions.on_gpu:  # it wakes its weights, and builds one layer anew at a time
            layer = width * max(shape.largest_layer, shape.embedding) / split
            phases[SYNCING] += [MemoryPart("weights", sleeps * size / split), MemoryPart("sync buffer", layer)]
    by_phase = footprints.memory_by_phase(phases, conditions, uses_deepspeed=False)
    row = needs and needs - _vllm_fixed(model, role, conditions)
    return Footprint(by_phase, needs, role.layout().memory_share * conditions.gpu_memory, row)
