"""Chooses an engine's layout with the planner's formulas, or says why the model does not fit this machine.

A stage takes all that it can use. A host takes less where that is enough, so that the next model and a round have room.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..config.cluster import Cluster, EngineLayout, SamplerRole
from ..config.files import Settings
from ..config.hardware import NodeSpec
from ..errors import DoesNotFitError, InputError
from ..models.files import ModelSource
from ..planner.measure.hardware import cpu_has_bf16
from ..planner.measure.model_builder import measure
from ..planner.measure.model_shape import ModelShape
from ..planner.memory.footprints import Conditions
from ..planner.memory.sampler_memory import PREFILL_TOKENS_CPU, VllmMemory, sampler_footprint
from ..planner.model_uses import ModelUse, Work
from ..planner.occupancy import NodeShare
from ..planner.plan import size_text
from ..planner.search.gpu_allocation import gpu_allocations
from ..planner.workload import BatchShape, PlannedModel, Workload

#: The shares of a device's memory that an engine may take. Two engines with the first fit side by side.
SHARES = (0.4, 0.9)
#: A layout is large enough once it writes this many replies at a time.
ENOUGH_REPLIES = 16
#: The length of a conversation, for counting how many of them vLLM's cache holds.
TYPICAL_TOKENS = 4096
#: The context of a model whose config states none.
UNSTATED_CONTEXT = 8192
#: A refusal suggests no shorter context than this.
SHORTEST_CONTEXT = 1024


@dataclass(frozen=True)
class EnginePlan:
    """How an engine runs, and what it takes of the machine."""

    #: With nothing left on `auto`.
    role: SamplerRole
    context_length: int
    needs: NodeShare

    @property
    def summary(self) -> str:
        """The plan in words, such as `vLLM on 2 GPUs, 128 replies at once, and a context of 8,192 tokens`."""
        engine = "vLLM" if self.role.engine == "vllm" else "the built-in sampler"
        devices = {0: "the CPU", 1: "1 GPU"}.get(self.needs.gpus, f"{self.needs.gpus} GPUs")
        batch = self.role.layout().batch_size
        return f"{engine} on {devices}, {batch} replies at once, and a context of {self.context_length:,} tokens"


@dataclass(frozen=True)
class _Option:
    plan: EnginePlan
    #: The bytes that it needs and the bytes that it may have, in the memory that is tightest.
    needed: float
    room: float
    place: str
    replies: float

    @property
    def fits(self) -> bool:
        return self.needed <= self.room


class _Search:
    """The layouts of one model on one machine."""

    def __init__(self, shape: ModelShape, stored: str, cluster: Cluster, node: NodeSpec, precision: str) -> None:
        self.shape = shape
        self.stored_precision = stored
        self.cluster = cluster
        self.node = node
        self.conditions = Conditions(precision, node.gpu_memory, sync_bucket=0)
        self.host_room = node.available_memory or node.memory
        self.gpu_room = node.available_gpu_memory or node.gpu_memory

    def options(self, context: int) -> Iterator[_Option]:
        """Yield the layouts, those with fewer GPUs and less memory first."""
        workload = Workload((self._planned(context, 1),))
        for allocation in gpu_allocations(self.cluster, workload, [self.node]):
            role = allocation.cluster.roles.sampler
            for share in self._shares(role):
                for batch_size in self._batch_sizes(role):
                    layout = {"tensor_parallel": role.devices, "batch_size": batch_size, "memory_share": share}
                    yield self._option(role.model_copy(update=layout), context)

    def _has_fixed_cache(self, role: SamplerRole) -> bool:
        return role.engine == "vllm" and self.conditions.on_gpu

    def _shares(self, role: SamplerRole) -> tuple[float, ...]:
        if role.memory_share != "auto" and self._has_fixed_cache(role):
            return (role.memory_share,)
        return SHARES

    def _batch_sizes(self, role: SamplerRole) -> list[int]:
        if role.batch_size != "auto":
            return [role.batch_size]
        sizes = [EngineLayout.batch_size]
        while sizes[-1] > 1 and not self._has_fixed_cache(role):
            sizes.append(sizes[-1] // 2)
        return sizes

    def _planned(self, context: int, batch_size: int) -> PlannedModel:
        """Describe a full batch in which every conversation fills the context. Prompts are read in pieces."""
        piece = min(context, PREFILL_TOKENS_CPU)
        batch = BatchShape(1, batch_size, piece, context, context, batch_size * context, answer_share=1.0)
        return PlannedModel(
            "sampler", "sampler", "sampler", self.shape, "host", self.stored_precision, batch, max_length=context
        )

    def _option(self, role: SamplerRole, context: int) -> _Option:
        layout = role.layout()
        model = self._planned(context, layout.batch_size)
        footprint = sampler_footprint(model, role, self.conditions, takes_turns=False)
        phases = footprint.by_phase.values()
        host_bytes = role.devices * max(phase.host + sum(phase.shared.values()) for phase in phases)
        gpu_bytes = max(phase.device for phase in phases)
        gpus = role.devices if self.conditions.on_gpu else 0
        plan = EnginePlan(role, context, NodeShare(gpus, host_bytes=int(host_bytes), gpu_bytes=int(gpu_bytes)))

        replies = float(layout.batch_size)
        demands: list[tuple[float, float, str]] = [(host_bytes, self.host_room, "host memory")]
        if self._has_fixed_cache(role):
            memory = VllmMemory(model, role, self.conditions)
            replies = memory.room_for_cache() / memory.row_cache(min(context, TYPICAL_TOKENS))
            demands.append((footprint.vllm_needs, footprint.vllm_gets, "vLLM's share of each GPU"))
            demands.append((gpu_bytes, self.gpu_room, "each GPU"))
        elif gpus:
            demands.append((gpu_bytes, layout.memory_share * self.gpu_room, "its GPU"))
        else:
            demands.append((host_bytes, layout.memory_share * self.host_room, "host memory"))

        needed, room, place = max(demands, key=lambda demand: demand[0] / demand[1])
        return _Option(plan, needed, room, place, replies)


def _context_length(shape: ModelShape, wanted: int | None, name: str) -> int:
    if wanted is None:
        return shape.positions or shape.trained_positions or UNSTATED_CONTEXT
    if shape.clip_length(wanted) < wanted:
        raise InputError(f"--context-length is {wanted:,}, but {name} has only {shape.positions:,} positions.")
    return wanted


def _refusal(search: _Search, closest: _Option, name: str) -> DoesNotFitError:
    """Say what the layout that comes closest lacks, and what would help."""
    message = (
        f"{name} does not fit this machine. With {closest.plan.summary}, it needs {size_text(closest.needed)} of "
        f"{closest.place}, and can have {size_text(closest.room)}."
    )
    context = closest.plan.context_length // 2
    while context >= SHORTEST_CONTEXT:
        if any(option.fits for option in search.options(context)):
            return DoesNotFitError(f"{message} It fits with --context-length {context}.")
        context //= 2

    if search.node.gpus > 1 and closest.plan.role.engine != "vllm":
        return DoesNotFitError(f"{message} Only vLLM splits a model over GPUs. Install this package's `vllm` extra.")
    return DoesNotFitError(
        f"{message} Leave roles.sampler's tensor_parallel, memory_share and batch_size on auto, or serve the model "
        "from more hardware with `rlhf export` and `vllm serve`. To start it anyway: --set memory_check=warn"
    )


def plan_engine(folder: Path, name: str, settings: Settings, node: NodeSpec, context: int | None) -> EnginePlan:
    """Plan the one engine that serves the model in `folder`. `roles.sampler.engine` must not be on `auto`."""
    precision: str = settings.params.precision
    if precision == "auto":
        precision = "bf16" if node.gpus or cpu_has_bf16() else "fp32"
    use = ModelUse("sampler", ModelSource(name, str(folder)), "sampler", Work("prompts", 1))
    shape, stored_precision = measure(folder, use, precision)

    cluster = settings.cluster.with_roles({"sampler": {"workers": 1, "sleep": False}})
    devices = cluster.roles.sampler.devices
    if node.gpus and devices > node.gpus:
        raise InputError(f"roles.sampler.tensor_parallel is {devices}, but the host can have {node.gpus} GPUs here.")

    search = _Search(shape, stored_precision, cluster, node, precision)
    options = list(search.options(_context_length(shape, context, name)))
    fitting = [option for option in options if option.fits]
    if fitting:
        return max(fitting, key=lambda option: min(option.replies, ENOUGH_REPLIES)).plan

    closest = min(options, key=lambda option: option.needed / option.room)
    if cluster.memory_check == "refuse":
        raise _refusal(search, closest, name)
    # It must not wait in the queue for more memory than there is.
    return EnginePlan(closest.plan.role, closest.plan.context_length, NodeShare(closest.plan.needs.gpus))
