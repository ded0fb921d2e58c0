"""What one worker holds in each phase: the types, and the rules that models and samplers share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ...runtime.compiler import has_compiler
from ..measure.model_shape import ModelShape
from ..pools import Transport
from ..workload import PlannedModel
from . import overheads

Place = Literal["host", "device"]

#: A worker that has no turn, and a learner that has none and has not yet taken a step.
IDLE, STARTED = "idle", "started"
LOADING, BUILDING, SAMPLING, SCORING = "loading", "building the optimiser", "sampling", "scoring"
TRAINING, STEPPING, SYNCING, SAVING, EXPORTING = "training", "optimiser step", "weight sync", "saving", "exporting"
PHASES = (LOADING, BUILDING, SAMPLING, SCORING, TRAINING, STEPPING, SYNCING, SAVING, EXPORTING)

MAPPED = "weights mapped from their files"
RETAINED = "freed, but kept by the allocator"


@dataclass(frozen=True)
class MemoryPart:
    what: str
    size: float
    place: Place = "device"
    #: Parts with one key exist once on a node, however many workers it has.
    key: str | None = None
    #: One block so large that the holes in a heap cannot hold it.
    is_flat: bool = False


@dataclass(frozen=True)
class PhaseMemory:
    """All that a worker holds in one phase, with the sums that the search needs."""

    parts: tuple[MemoryPart, ...]
    device: float
    host: float
    once: Mapping[str, float]


@dataclass(frozen=True)
class Footprint:
    #: By phase, and under `IDLE` for the phases in which it has no work.
    by_phase: Mapping[str, PhaseMemory]
    #: The least that vLLM can run in, and the share of a GPU that it is given.
    vllm_needs: float = 0
    vllm_gets: float = 0
    #: The part of that least which is the cache of one answer.
    vllm_row: float = 0


@dataclass(frozen=True)
class Conditions:
    precision: str
    #: Of the smallest GPU. 0 means that the workers compute on the host.
    gpu_memory: int
    #: Bytes of weights in one message to the sampler. 0 if none are sent.
    sync_bucket: int
    transport: Transport = "store"

    @property
    def width(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def on_gpu(self) -> bool:
        return self.gpu_memory > 0

    def largest_bucket(self, shape: ModelShape) -> int:
        """The most bytes of weights that travel at once. A tensor that is larger than a bucket goes alone."""
        return min(self.width * shape.elements, max(self.sync_bucket, self.width * shape.largest_tensor))

    @property
    def has_kernels(self) -> bool:
        """Whether our bf16 CPU kernels are used. Every node is taken to have a compiler if this one does."""
        return self.precision == "bf16" and not self.on_gpu and has_compiler()


def _phase_memory(parts: Iterable[MemoryPart], conditions: Conditions) -> PhaseMemory:
    kept = [part for part in parts if part.size > 0]
    if conditions.on_gpu:
        tensors = sum(part.size for part in kept if part.place == "device" and part.what != "KV cache")
        kept.append(MemoryPart("fragmentation", overheads.DEVICE_FRAGMENTATION * tensors))
        kept.append(MemoryPart("CUDA context and communication", overheads.DEVICE_CONTEXT))
    else:
        kept = [replace(part, place="host") for part in kept]
    return PhaseMemory(
        tuple(kept),
        sum(part.size for part in kept if part.place == "device"),
        sum(part.size for part in kept if part.place == "host" and not part.key),
        {part.key: part.size for part in kept if part.key},
    )


def on_host(parts: Iterable[MemoryPart]) -> list[MemoryPart]:
    return [MemoryPart(f"{part.what}, asleep", part.size, "host") if part.place == "device" else part for part in parts]


def whole_weights(model: PlannedModel, conditions: Conditions, size: float) -> MemoryPart:
    """A model's unsharded weights. On a CPU they stay mapped from their files, unless converted or fused."""
    is_mapped = model.stored == conditions.precision and not model.shape.has_experts
    if is_mapped and not conditions.on_gpu:
        return MemoryPart(MAPPED, size, "host", f"{model.source} file")
    return MemoryPart("weights", size)


def host_copy(model: PlannedModel, conditions: Conditions, size: float) -> list[MemoryPart]:
    """The whole copy that each rank holds in host memory while it converts or fuses weights for a GPU."""
    converted = model.stored != conditions.precision or model.shape.has_experts
    return [MemoryPart("whole copy of the weights", size, "host")] if conditions.on_gpu and converted else []


def _with_heap(phases: Mapping[str, list[MemoryPart]], trims: bool) -> dict[str, list[MemoryPart]]:
    """Add the freed memory that a CPU worker's heap keeps: once started, it stays as large as in its largest phase.

    Memory that one rank alone needs, which has a key, fits into what that rank has free.
    """
    working = {phase: parts for phase, parts in phases.items() if phase not in (LOADING, BUILDING, STARTED)}
    own = {phase: sum(p.size for p in parts if not (p.key or p.is_flat)) for phase, parts in working.items()}
    # A pass frees tensors between those that it keeps, which leaves holes.
    passes = max(size for phase, size in own.items() if phase in (SAMPLING, SCORING, TRAINING))
    heap = max(*own.values(), own[IDLE] + overheads.HEAP_SIZE * (passes - own[IDLE]))
    grown = dict(phases)
    for phase in working:
        if trims and phase == IDLE:
            continue
        free = heap - own[phase]
        parts = [replace(p, size=p.size - free) if p.key and p.what != MAPPED else p for p in working[phase]]
        grown[phase] = [*parts, MemoryPart(RETAINED, free)]
    return grown


def memory_by_phase(
    phases: Mapping[str, list[MemoryPart]], conditions: Conditions, uses_deepspeed: bool, trims: bool = False
) -> dict[str, PhaseMemory]:
    """Add process and allocator overhead to each phase. A worker that `trims` returns freed memory when idle."""
    size = overheads.WORKER + overheads.DEEPSPEED * uses_deepspeed + overheads.CUDA_PROCESS * conditions.on_gpu
    process = MemoryPart("process", size, "host")
    phases = phases if conditions.on_gpu else _with_heap(phases, trims)
    return {phase: _phase_memory([process, *parts], conditions) for phase, parts in phases.items()}
