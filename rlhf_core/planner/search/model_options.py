"""The layouts that a role may take, each with its cost in speed and its footprint."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from ...config.cluster import Layout, ModelRole, SamplerRole
from ...errors import InputError
from ..memory.footprints import Conditions, Footprint
from ..memory.model_memory import model_footprint
from ..workload import BatchShape, PlannedModel

LAYOUT_KEYS = tuple(field.name for field in fields(Layout))
#: Whether a value can save memory over another. Offloading takes from one place what it saves in the other.
_SAVES_MORE = {
    "zero_stage": operator.gt,
    "offload": operator.ne,
    "micro_batch_tokens": operator.lt,
    "gradient_checkpointing": operator.gt,
    "offload_activations": operator.ne,
}

# Rough shares that each choice adds to a step's time. They only rank layouts.
_ZERO_COST = {0: 0.0, 1: 0.01, 2: 0.04, 3: 0.15}
_OFFLOAD_COST = {"optimizer": 0.5, "parameters": 0.8}
_CHECKPOINTING_COST = 0.3
_ACTIVATION_OFFLOAD_COST = 0.1
_TOKENS_COST = {
    True: {8192: 0.0, 4096: 0.02, 2048: 0.07, 1024: 0.2, 512: 0.45},
    False: {1024: 0.0, 512: 0.1, 256: 0.25, 128: 0.6},
}
#: Larger micro-batches are tried for as long as cutting groups repeats more than this share of their tokens.
_REPEATED_SHARE = 0.1
#: A frozen model has a smaller part in a step than a learner.
_FROZEN_WEIGHT = 0.3
#: For changing a value that the user wrote.
CHANGE_COST = 0.05


@dataclass(frozen=True)
class Option:
    """One way to run a role, with nothing left on `auto`."""

    settings: ModelRole | SamplerRole
    cost: float
    #: The values that it sets in place of those the user wrote.
    changes: Mapping[str, Any]
    footprints: Mapping[str, Footprint]


def _batches(models: Sequence[PlannedModel]) -> list[BatchShape]:
    """The calls that take most of these models' time."""
    return [model.learns[0] if model.learns else model.reads for model in models]


def _repeated_share(models: Sequence[PlannedModel], budget: int) -> float:
    """The most work that cutting groups adds. Padded rows repeat their prompt under any budget."""
    packed = [model for model in models if model.shape.packs]
    return max((batch.repeated_share(budget) for batch in _batches(packed)), default=0.0)


def _budgets(models: Sequence[PlannedModel], on_gpu: bool) -> list[int]:
    """List the sizes of micro-batch to try, the largest first."""
    budgets = list(_TOKENS_COST[on_gpu])
    longest = max(batch.sequence for batch in _batches(models))
    if on_gpu and longest > budgets[0]:  # shorter answers can be packed in the memory that the longest needs anyway
        budgets.insert(0, longest)
    while _repeated_share(models, budgets[0]) > _REPEATED_SHARE:
        budgets.insert(0, 2 * budgets[0])
    return budgets


def _slowdown(layout: Layout, models: Sequence[PlannedModel], on_gpu: bool) -> float:
    budget = layout.micro_batch_tokens
    small_passes = next((cost for size, cost in _TOKENS_COST[on_gpu].items() if size <= budget), 1.0)
    return (
        _ZERO_COST[layout.zero_stage]
        + sum(_OFFLOAD_COST[what] for what in layout.offload)
        + _CHECKPOINTING_COST * layout.gradient_checkpointing
        + _ACTIVATION_OFFLOAD_COST * layout.offload_activations
        + small_passes
        + _repeated_share(models, budget)
    )


def _layouts(role: ModelRole, models: Sequence[PlannedModel], on_gpu: bool, free: Collection[str]) -> Iterator[Layout]:
    """Yield every valid layout that keeps the user's values. A `free` key may also take ones that save memory."""
    learns = any(model.learns for model in models)
    can_checkpoint = learns and all(model.shape.can_checkpoint for model in models)
    # On a CPU, offloading moves nothing.
    offloads = [(), ("optimizer",), ("parameters",), ("optimizer", "parameters")] if learns else [(), ("parameters",)]
    alternatives: dict[str, Sequence[Any]] = {
        "zero_stage": [0, 1, 2, 3] if learns else [0, 3],
        "offload": offloads if on_gpu else [()],
        "micro_batch_tokens": _budgets(models, on_gpu),
        "gradient_checkpointing": [False, True] if can_checkpoint else [role.layout().gradient_checkpointing],
        "offload_activations": [False, True] if can_checkpoint and on_gpu else [False],
    }
    values: list[Sequence[Any]] = []
    for key in LAYOUT_KEYS:
        if (written := getattr(role, key)) == "auto":
            values.append(alternatives[key])
        else:
            values.append([written, *(x for x in alternatives[key] if key in free and _SAVES_MORE[key](x, written))])
    for layout in itertools.starmap(Layout, itertools.product(*values)):
        lowest = 3 if "parameters" in layout.offload else 1 if layout.offload else 0
        if layout.zero_stage >= lowest and (layout.gradient_checkpointing or not layout.offload_activations):
            yield layout


def _extent(option: Option) -> list[float]:
    return [size for each in option.footprints.values() for h in each.by_phase.values() for size in (h.device, h.host)]


def _undominated(options: list[Option]) -> list[Option]:
    """Sort options fastest first, dropping any that is slower than another and nowhere smaller."""
    kept: list[tuple[Option, list[float]]] = []
    for option in sorted(options, key=lambda option: option.cost):
        extent = _extent(option)
        if not any(all(a <= b for a, b in zip(other, extent, strict=True)) for _, other in kept):
            kept.append((option, extent))
    return [option for option, _ in kept]


@functools.lru_cache(maxsize=256)
def model_options(
    role: ModelRole, models: tuple[PlannedModel, ...], conditions: Conditions, takes_turns: bool, free: tuple[str, ...]
) -> list[Option]:
    """List a role's options, fastest first. Cached, since the search for remedies asks for the same ones often."""
    learns = any(model.learns for model in models)
    on_gpu = conditions.on_gpu
    for model in models:
        if model.learns and role.layout().gradient_checkpointing and not model.shape.can_checkpoint:
            raise InputError(f"roles.{model.role}: {model.shape.architecture} does not support gradient_checkpointing.")
    # No credit is given for speed that comes from changing what the user wrote.
    floor = min(_slowdown(layout, models, on_gpu) for layout in _layouts(role, models, on_gpu, ()))
    weight = 1 if learns else _FROZEN_WEIGHT
    options = []
    for layout in _layouts(role, models, on_gpu, free):
        values = asdict(layout)
        changes = {key: value for key, value in values.items() if getattr(role, key) not in ("auto", value)}
        cost = weight * max(floor, _slowdown(layout, models, on_gpu)) + CHANGE_COST * len(changes)
        settings = role.model_copy(update=values)
        footprints = {model.name: model_footprint(model, settings, conditions, takes_turns) for model in models}
        options.append(Option(settings, cost, changes, footprints))
    return _undominated(options)
