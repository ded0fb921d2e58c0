"""The footprint of a sampler, the built-in one or vLLM."""

import math

from ..config.cluster import SamplerRole
from ..models.architectures import LLAMA_LIKE
from . import activations, footprints, overheads
from .footprints import IDLE, LOADING, SAMPLING, SYNCING, Conditions, Footprint, Part, Place
from .workload import PlannedModel

#: Copies of limits in modules that import torch. A test keeps them equal.
PREFILL_TOKENS = {False: 1024, True: 4096}
CPU_BLOCK = 128
#: Tokens in one of vLLM's forward passes.
VLLM_BATCH_TOKENS = 8192


def _answers_at_once(model: PlannedModel, role: SamplerRole) -> int:
    """Count the answers that one worker decodes together. A prompt's answers stay together, even beyond the batch."""
    reads = model.reads
    prompts = min(reads.groups, max(1, role.batch_size * role.workers // reads.answers))
    return math.ceil(prompts / role.workers) * reads.answers


def _builtin_phases(
    model: PlannedModel, role: SamplerRole, conditions: Conditions, sleeps: bool
) -> dict[str, list[Part]]:
    shape, reads, width = model.shape, model.reads, conditions.width
    size = width * shape.elements
    rows = _answers_at_once(model, role) if shape.packs else reads.answers
    weights = [Part("weights", size) if conditions.sync_bucket else footprints.whole_weights(model, conditions, size)]
    read = footprints.host_copy(model, conditions, size)
    if not conditions.on_gpu and conditions.precision == "bf16" and shape.architecture in LLAMA_LIKE:
        # The weights are packed for the matrix kernel, so a tied embedding cannot serve as the head.
        weights = [Part("weights", size + shape.tied * width * shape.embedding)]
        read = [part for part in [footprints.whole_weights(model, conditions, size)] if part.key]
    prompts = reads.prompt + (rows // reads.answers - 1) * reads.mean * (1 - reads.answer_share)
    prefill = max(reads.prompt, min(PREFILL_TOKENS[conditions.on_gpu], prompts))
    if not shape.packs:  # each answer's row reads the prompt for itself
        prefill = rows * reads.prompt
    work = [
        Part("KV cache", rows * activations.cache_per_row(shape, reads.sequence, width)),
        Part("activations", prefill * activations.working_per_token(shape, reads.prompt, width)),
        Part("logits", 12 * rows * shape.vocabulary),
    ]
    return {
        IDLE: footprints.on_host(weights) if sleeps and conditions.on_gpu else weights,
        LOADING: [*weights, *read],
        SAMPLING: [*weights, *work],
    }


def _vllm_phases(
    model: PlannedModel, role: SamplerRole, conditions: Conditions, sleeps: bool
) -> tuple[dict[str, list[Part]], float]:
    """Return vLLM's memory by phase on each of an engine's devices, and the least GPU memory that it can run in."""
    shape, width, split = model.shape, conditions.width, role.tensor_parallel
    weights = Part("weights", width * shape.elements / split)
    length = model.max_length + (0 if conditions.on_gpu else 2 * CPU_BLOCK)
    one = activations.cache_per_row(shape, length, width) / min(split, shape.kv_heads)
    tokens = min(VLLM_BATCH_TOKENS, _answers_at_once(model, role) * model.reads.prompt)
    work = [
        Part("activations", tokens * width * (3 * shape.mlp / split + 4 * shape.hidden)),
        Part("logits", 12 * role.batch_size * shape.vocabulary),
    ]
    engine = Part("vLLM", overheads.VLLM_PROCESS, "host")
    if not conditions.on_gpu:
        resting = [engine, weights, Part("KV cache", max(one, min(2**30, one * role.batch_size)))]
        return {IDLE: resting, LOADING: resting, SAMPLING: [*resting, *work]}, 0
    # The cache takes all of the engine's share that is left.
    fixed = weights.size + sum(part.size for part in work)
    fixed *= 1 + overheads.DEVICE_FRAGMENTATION
    cache = Part("KV cache", max(one, role.memory_share * conditions.gpu_memory - fixed))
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
        phases[SAMPLING] = [*phases[SAMPLING], Part("environments", size, "host")]
    if conditions.sync_bucket:
        shape, width = model.shape, conditions.width
        size = width * shape.elements
        place: Place = "host" if conditions.transport == "store" else "device"
        phases[SYNCING] = [*phases[IDLE], Part("sync buffer", conditions.largest_bucket(shape), place)]
        if role.engine == "vllm" and conditions.on_gpu:  # it wakes its weights, and builds one layer anew at a time
            layer = width * max(shape.largest_layer, shape.embedding) / role.tensor_parallel
            phases[SYNCING] += [Part("weights", sleeps * size / role.tensor_parallel), Part("sync buffer", layer)]
    by_phase = footprints.memory_by_phase(phases, conditions, uses_deepspeed=False)
    return Footprint(by_phase, needs, role.memory_share * conditions.gpu_memory)
