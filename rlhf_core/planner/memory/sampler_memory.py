"""The footprint of a sampler's engine, which is the built-in one or vLLM."""

import math

from ...config.cluster import SamplerRole
from ...models.architectures import LLAMA_LIKE
from ..workload import PlannedModel
from . import activations, footprints, overheads
from .footprints import (
    ACTIVATIONS,
    AGENTS,
    IDLE,
    KV_CACHE,
    LOADING,
    SAMPLING,
    SYNCING,
    Conditions,
    Footprint,
    MemoryPart,
    PartsByPhase,
    Place,
)

# Copies of limits in modules that import torch. A test keeps them equal.
PREFILL_TOKENS_CPU = 1024
PREFILL_TOKENS_DEVICE = 4096
CPU_BLOCK = 128

#: The most tokens in one of vLLM's forward passes.
VLLM_BATCH_TOKENS = 16384
#: The most answers that `auto` has vLLM write at a time, which is vLLM's own default on a large GPU.
VLLM_LARGEST_BATCH = 1024
#: The largest cache that vLLM gets on a CPU, unless a single answer needs more.
VLLM_CPU_CACHE_BYTES = 2**30
#: The share of `max_new_tokens` that an answer has on average while it is being written. It only sizes batches.
TYPICAL_LENGTH = 0.25
#: The bytes for each logit of the tokens that are being drawn: three tensors in fp32.
LOGIT_BYTES = 3 * 4


def sampler_footprint(model: PlannedModel, role: SamplerRole, conditions: Conditions, takes_turns: bool) -> Footprint:
    """Count what an engine holds on each of its devices. `takes_turns` says that other models share those devices."""
    sleeps = role.sleep and takes_turns
    vllm_needs = 0.0
    vllm_answer_cache = 0.0

    if role.engine != "vllm":
        phases = _builtin_phases(model, role, conditions, sleeps)
    elif not conditions.on_gpu:
        phases = VllmMemory(model, role, conditions).cpu_phases()
    else:
        vllm = VllmMemory(model, role, conditions)
        phases = vllm.gpu_phases(sleeps)
        vllm_answer_cache = vllm.row_cache(model.max_length)
        vllm_needs = vllm.bytes_beside_cache() + vllm_answer_cache

    phases[SAMPLING] = [*phases[SAMPLING], *_episode_processes(model, role, conditions)]
    if conditions.sync_bucket:
        phases[SYNCING] = [*phases[IDLE], *_syncing(model, role, conditions, sleeps)]

    return Footprint(
        footprints.memory_by_phase(phases, conditions, uses_deepspeed=False),
        vllm_needs=vllm_needs,
        vllm_gets=role.layout().memory_share * conditions.gpu_memory,
        vllm_answer_cache=vllm_answer_cache,
    )


def answers_per_engine(model: PlannedModel, role: SamplerRole) -> int:
    """Count the answers that one engine writes in a call. It takes whole prompts if there are enough of those."""
    batch = model.reads
    engines = role.worker_count
    if batch.groups >= engines:
        return batch.groups_per_rank(engines) * batch.answers

    even_share = math.ceil(batch.groups * batch.answers / engines)
    return min(batch.answers, 2 * even_share)


def _answers_at_once(model: PlannedModel, role: SamplerRole) -> int:
    return min(role.layout().batch_size, answers_per_engine(model, role))


def agents_per_engine(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> int:
    """Count the agents that one engine runs at once."""
    if not any(task.agent for task in model.tasks):
        return 0
    return min(conditions.agents_at_once, answers_per_engine(model, role))


def _episode_processes(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> list[MemoryPart]:
    """Return each device's share of the processes of an engine's environments and agents."""
    devices = role.layout().tensor_parallel
    parts = []
    if any(task.environment for task in model.tasks):
        size = _answers_at_once(model, role) * overheads.EPISODE_PROCESS
        parts.append(MemoryPart("environments", size / devices, "host"))
    agents = agents_per_engine(model, role, conditions)
    if agents:
        size = agents * (overheads.EPISODE_PROCESS + overheads.AGENT_PROCESS)  # a fork starts and watches each
        parts.append(MemoryPart(AGENTS, size / devices, "host"))
    return parts


def _syncing(model: PlannedModel, role: SamplerRole, conditions: Conditions, sleeps: bool) -> list[MemoryPart]:
    """Return what an idle engine adds while it receives the policy's weights."""
    shape = model.shape
    place: Place = "host" if conditions.transport == "store" else "device"
    parts = [MemoryPart("sync buffer", conditions.largest_bucket(shape), place)]

    if role.engine == "vllm" and conditions.on_gpu:
        vllm = VllmMemory(model, role, conditions)
        if sleeps:  # it wakes its weights
            parts.append(vllm.weights())
        # It builds one layer anew at a time.
        largest_layer = conditions.element_bytes * max(shape.largest_layer, shape.embedding)
        parts.append(MemoryPart("sync buffer", largest_layer / vllm.layout.tensor_parallel))
    return parts


def _builtin_phases(model: PlannedModel, role: SamplerRole, conditions: Conditions, sleeps: bool) -> PartsByPhase:
    """List what the built-in sampler holds in each phase."""
    shape = model.shape
    size = conditions.model_bytes(shape)
    from_files = footprints.whole_weights(model, conditions, size)

    packs_weights = not conditions.on_gpu and conditions.precision == "bf16" and shape.architecture in LLAMA_LIKE
    if packs_weights:
        # The weights are packed for the matrix kernel, so a tied embedding cannot serve as the head.
        separate_head = conditions.element_bytes * shape.embedding if shape.tied else 0
        weights = MemoryPart("weights", size + separate_head)
        while_loading = [from_files] if from_files.what == footprints.MAPPED_WEIGHTS else []
    else:
        # Weights that a sync overwrites cannot stay mapped from their files.
        weights = MemoryPart("weights", size) if conditions.sync_bucket else from_files
        while_loading = footprints.host_copy(model, conditions)

    idle = [weights]
    if sleeps and conditions.on_gpu:
        idle = footprints.moved_to_host(idle)

    return {
        IDLE: idle,
        LOADING: [weights, *while_loading],
        SAMPLING: [weights, *_builtin_sampling(model, role, conditions)],
    }


def _builtin_sampling(model: PlannedModel, role: SamplerRole, conditions: Conditions) -> list[MemoryPart]:
    """Return what the built-in sampler adds while it writes answers."""
    shape = model.shape
    batch = model.reads

    if shape.packs:
        rows = _answers_at_once(model, role)
        other_prompts = max(0, rows // batch.answers - 1)
        prompt_tokens = batch.longest_prompt + other_prompts * batch.mean_prompt
        prefill_limit = PREFILL_TOKENS_DEVICE if conditions.on_gpu else PREFILL_TOKENS_CPU
        prefill_tokens = max(batch.longest_prompt, min(prefill_limit, prompt_tokens))
    else:  # it takes one prompt at a time, and each answer's row reads the prompt for itself
        rows = min(batch.answers, role.layout().batch_size)
        prefill_tokens = rows * batch.longest_prompt

    cache_per_row = activations.cache_per_row(shape, batch.longest_sequence, conditions.element_bytes)
    prefill_per_token = activations.working_per_token(shape, batch.longest_prompt, conditions.element_bytes)
    return [
        MemoryPart(KV_CACHE, rows * cache_per_row),
        MemoryPart(ACTIVATIONS, prefill_tokens * prefill_per_token),
        MemoryPart("logits", LOGIT_BYTES * rows * shape.vocabulary),
    ]


class VllmMemory:
    """The memory formulas for each of the devices of one vLLM engine."""

    def __init__(self, model: PlannedModel, role: SamplerRole, conditions: Conditions) -> None:
        self.model = model
        self.shape = model.shape
        self.layout = role.layout()
        self.conditions = conditions
        self.answers_at_once = _answers_at_once(model, role)
        self.process = MemoryPart("vLLM", overheads.VLLM_PROCESS, "host")

    def weights(self) -> MemoryPart:
        """Return the device's share of the weights."""
        return MemoryPart("weights", self.conditions.model_bytes(self.shape) / self.layout.tensor_parallel)

    def forward_pass(self) -> list[MemoryPart]:
        """Return the activations and logits of the largest forward pass."""
        tokens = min(VLLM_BATCH_TOKENS, self.answers_at_once * self.model.reads.longest_prompt)
        mlp = 3 * self.shape.mlp / self.layout.tensor_parallel
        hidden_states = 4 * self.shape.hidden
        per_token = self.conditions.element_bytes * (mlp + hidden_states)
        return [
            MemoryPart(ACTIVATIONS, tokens * per_token),
            MemoryPart("logits", LOGIT_BYTES * self.layout.batch_size * self.shape.vocabulary),
        ]

    def row_cache(self, tokens: int) -> float:
        """Return the device's share of the cache of one row. The cache is split by key and value heads."""
        shards = min(self.layout.tensor_parallel, self.shape.kv_heads)
        return activations.cache_per_row(self.shape, tokens, self.conditions.element_bytes) / shards

    def bytes_beside_cache(self) -> float:
        """Return what vLLM holds on a GPU besides its cache."""
        tensors = footprints.total_size([self.weights(), *self.forward_pass()])
        return tensors * (1 + overheads.DEVICE_FRAGMENTATION)

    def room_for_cache(self) -> float:
        """Return the rest of vLLM's share of a GPU, all of which its cache takes."""
        return self.layout.memory_share * self.conditions.gpu_memory - self.bytes_beside_cache()

    def cached_answers(self) -> int:
        """Count the answers of a typical length that the cache on a GPU holds. The count is at least one."""
        batch = self.model.reads
        share_of_prompt = batch.mean_prompt / batch.answers
        typical_answer = TYPICAL_LENGTH * batch.longest_answer
        answer_cache = self.row_cache(math.ceil(share_of_prompt + typical_answer))
        return max(1, int(self.room_for_cache() / answer_cache))

    def cpu_phases(self) -> PartsByPhase:
        """List what the engine holds in each phase without a GPU, where it never sleeps."""
        longest_row = self.row_cache(self.model.max_length + 2 * CPU_BLOCK)
        whole_batch = longest_row * self.layout.batch_size
        cache = MemoryPart(KV_CACHE, max(longest_row, min(VLLM_CPU_CACHE_BYTES, whole_batch)))

        resting = [self.process, self.weights(), cache]
        return {IDLE: resting, LOADING: resting, SAMPLING: [*resting, *self.forward_pass()]}

    def gpu_phases(self, sleeps: bool) -> PartsByPhase:
        """List what the engine holds in each phase on a GPU."""
        weights = self.weights()
        longest_row = self.row_cache(self.model.max_length)
        cache = MemoryPart(KV_CACHE, max(longest_row, self.room_for_cache()))

        on_host = [self.process]
        if sleeps and not self.model.is_always_synced:
            # Weights that the next sync replaces are dropped. Of others, the pinned host copy stays allocated.
            on_host += footprints.moved_to_host([weights])

        awake = [*on_host, weights, cache]
        working = [*awake, *self.forward_pass()]
        return {IDLE: on_host if sleeps else awake, LOADING: working, SAMPLING: working}
