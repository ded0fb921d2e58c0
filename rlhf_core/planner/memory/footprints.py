"""A worker's footprint, which is the memory that it holds in each phase of a stage.

This module has the types, and the rules that hold for models and samplers alike.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...runtime.compiler import has_compiler
from ..measure.model_shape import ModelShape
from ..pools import Transport
from ..workload import PlannedModel
from . import overheads

Place = Literal["host", "device"]

LOADING = "loading"
BUILDING = "building the optimiser"
SAMPLING = "sampling"
SCORING = "scoring"
TRAINING = "training"
STEPPING = "optimiser step"
SYNCING = "weight sync"
SAVING = "saving"
EXPORTING = "exporting"
#: The phases of a stage, in their order.
PHASES = (LOADING, BUILDING, SAMPLING, SCORING, TRAINING, STEPPING, SYNCING, SAVING, EXPORTING)
#: The state of a worker that has no work in the current phase.
IDLE = "idle"
#: The same for a learner that has not yet taken a step.
STARTED = "started"

# The labels of the parts that other code looks for.
ACTIVATIONS = "activations"
AGENTS = "agents"
KV_CACHE = "KV cache"
MAPPED_WEIGHTS = "weights mapped from their files"
PROCESS = "process"
RETAINED = "freed, but kept by the allocator"
FRAGMENTATION = "fragmentation"
CUDA_CONTEXT = "CUDA context and communication"


class MemoryPart(NamedTuple):
    """The bytes that a worker holds for one purpose. A part of size 0 is left out of the footprint."""

    what: str
    size: float
    #: Without a GPU, `device` means host memory too.
    place: Place = "device"
    #: Parts with the same key exist once on a node, however many workers it has.
    shared_key: str | None = None
    #: Whether it is one block so large that the holes in a heap cannot hold it.
    is_flat: bool = False


#: What a worker holds, by phase or idle state.
PartsByPhase = dict[str, list[MemoryPart]]


@dataclass(frozen=True)
class PhaseMemory:
    """All that a worker holds in one phase, with the sums that the search needs."""

    parts: tuple[MemoryPart, ...]
    device: float
    #: Without the parts that are shared.
    host: float
    #: The size of each part that exists once on a node, by its key.
    shared: Mapping[str, float]


@dataclass(frozen=True)
class Footprint:
    """The memory of one worker under one layout."""

    #: By phase, and under `IDLE` for the phases in which it has no work.
    by_phase: Mapping[str, PhaseMemory]
    #: The least GPU memory that vLLM can run in.
    vllm_needs: float = 0
    #: The bytes of its share of a GPU.
    vllm_gets: float = 0
    #: The part of `vllm_needs` that is the cache of one answer.
    vllm_answer_cache: float = 0


@dataclass(frozen=True)
class Conditions:
    """What all the workers of a stage have in common, whatever their layouts."""

    precision: str
    #: The bytes of the smallest GPU. 0 means that the workers compute on the host.
    gpu_memory: int
    #: The bytes of weights in one message to the sampler. 0 if none are sent.
    sync_bucket: int
    transport: Transport = "store"
    #: The most agents that each engine of the sampler runs at once.
    agents_at_once: int = 0

    @property
    def is_16_bit(self) -> bool:
        """Whether the models compute in bf16 or fp16."""
        return self.precision != "fp32"

    @property
    def element_bytes(self) -> int:
        """The bytes of one weight or activation."""
        return 2 if self.is_16_bit else 4

    @property
    def on_gpu(self) -> bool:
        """Whether the workers compute on GPUs."""
        return self.gpu_memory > 0

    @functools.cached_property
    def has_kernels(self) -> bool:
        """Whether our bf16 CPU kernels are used. Every node is taken to have a compiler if this one does."""
        return self.precision == "bf16" and not self.on_gpu and has_compiler()

    def model_bytes(self, shape: ModelShape) -> int:
        """Return the bytes of all of a model's weights in this precision."""
        return self.element_bytes * shape.elements

    def largest_bucket(self, shape: ModelShape) -> int:
        """Return the most bytes of weights that travel at once. A tensor that is larger than a bucket goes alone."""
        largest_tensor = self.element_bytes * shape.largest_tensor
        return min(self.model_bytes(shape), max(self.sync_bucket, largest_tensor))


def total_size(parts: Iterable[MemoryPart]) -> float:
    """Add up the bytes of these parts."""
    return sum(part.size for part in parts)


def moved_to_host(parts: Iterable[MemoryPart]) -> list[MemoryPart]:
    """Return the parts as they are while their worker sleeps, with all that was on the GPU in host memory."""
    moved = []
    for part in parts:
        if part.place == "device":
            moved.append(MemoryPart(f"{part.what}, asleep", part.size, "host"))
        else:
            moved.append(part)
    return moved


def _changes_on_loading(model: PlannedModel, conditions: Conditions) -> bool:
    """Check whether loading converts the weights to another precision, or fuses their experts."""
    return model.stored_precision != conditions.precision or model.shape.has_experts


def whole_weights(model: PlannedModel, conditions: Conditions, size: float) -> MemoryPart:
    """Return a model's unsharded weights. On a CPU they stay mapped from their files, unless loading changes them."""
    if conditions.on_gpu or _changes_on_loading(model, conditions):
        return MemoryPart("weights", size)
    return MemoryPart(MAPPED_WEIGHTS, size, "host", shared_key=f"{model.source} file")


def host_copy(model: PlannedModel, conditions: Conditions) -> list[MemoryPart]:
    """Return the whole copy, if any, that each rank holds on the host while it converts or fuses weights for a GPU."""
    if conditions.on_gpu and _changes_on_loading(model, conditions):
        return [MemoryPart("whole copy of the weights", conditions.model_bytes(model.shape), "host")]
    return []


def memory_by_phase(
    phases: PartsByPhase, conditions: Conditions, uses_deepspeed: bool, trims_heap: bool = False
) -> dict[str, PhaseMemory]:
    """Add the overheads of the process and its allocator to each phase, and sum the phase up.

    A worker with `trims_heap` returns its freed memory to the system while it is idle.
    """
    process_bytes = overheads.WORKER
    if uses_deepspeed:
        process_bytes += overheads.DEEPSPEED
    if conditions.on_gpu:
        process_bytes += overheads.CUDA_PROCESS
    process = MemoryPart(PROCESS, process_bytes, "host")

    if not conditions.on_gpu:
        phases = _with_retained_heap(phases, trims_heap)
    return {phase: _sum_up([process, *parts], conditions) for phase, parts in phases.items()}


def _with_retained_heap(phases: PartsByPhase, trims_heap: bool) -> PartsByPhase:
    """Add the freed memory that a CPU worker's heap keeps: once started, it stays as large as in its largest phase."""
    heap_in_use = {}
    for phase, parts in phases.items():
        if phase not in (LOADING, BUILDING, STARTED):
            heap_in_use[phase] = total_size(part for part in parts if not part.shared_key and not part.is_flat)

    # A pass frees tensors between those that it keeps, which leaves holes.
    at_rest = heap_in_use[IDLE]
    in_largest_pass = max(size for phase, size in heap_in_use.items() if phase in (SAMPLING, SCORING, TRAINING))
    with_holes = at_rest + overheads.HEAP_GROWTH * (in_largest_pass - at_rest)
    heap_size = max(*heap_in_use.values(), with_holes)

    grown = dict(phases)
    for phase, in_use in heap_in_use.items():
        if trims_heap and phase == IDLE:
            continue
        free = heap_size - in_use

        grown[phase] = []
        for part in phases[phase]:
            if part.shared_key and part.what != MAPPED_WEIGHTS:
                # One rank alone needs this part, and puts it into the memory that it has free.
                part = part._replace(size=part.size - free)
            grown[phase].append(part)
        grown[phase].append(MemoryPart(RETAINED, free))
    return grown


def _sum_up(all_parts: Iterable[MemoryPart], conditions: Conditions) -> PhaseMemory:
    """Add a GPU's overheads to one phase's parts, and sum them by place."""
    parts = [part for part in all_parts if part.size > 0]
    if conditions.on_gpu:
        tensors = total_size([part for part in parts if part.place == "device" and part.what != KV_CACHE])
        parts.append(MemoryPart(FRAGMENTATION, overheads.DEVICE_FRAGMENTATION * tensors))
        parts.append(MemoryPart(CUDA_CONTEXT, overheads.DEVICE_CONTEXT))
    else:
        parts = [part._replace(place="host") for part in parts]

    on_device = []
    on_host = []
    shared = {}
    for part in parts:
        if part.shared_key:
            shared[part.shared_key] = part.size
        elif part.place == "host":
            on_host.append(part.size)
        else:
            on_device.append(part.size)
    return PhaseMemory(tuple(parts), sum(on_device), sum(on_host), shared)
