"""The layouts that a role may take, each with its cost in speed and its footprint."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..config.cluster import Layout, ModelRole, SamplerRole
from ..errors import InputError
from .footprints import Conditions, Footprint
from .model_memory import model_footprint
from .sampler_memory import sampler_footprint
from .workload import PlannedModel

LAYOUT_KEYS = tuple(field.name for field in fields(Layout))
SAMPLER_KEYS = ("batch_size", "memory_share")
#: Whether a value can save memory over another. Offloading takes from one place what it saves in the other.
_SAVES_MORE = {
    "zero_stage": operator.gt,
    "offload": operator.ne,
    "micro_batch_tokens": operator.lt,
    "gradient_checkpointing": operator.gt,
}

# Rough shares that each choice adds to a step's time. They only rank layouts.
_ZERO_COST = {0: 0.0, 1: 0.01, 2: 0.04, 3: 0.15}
_OFFLOAD_COST = {"optimizer": 0.5, "parameters": 0.8}
_CHECKPOINTING_COST = 0.3
_TOKENS_COST = {
    True: {8192: 0.0, 4096: 0.02, 2048: 0.07, 1024: 0.2, 512: 0.45},
    False: {1024: 0.0, 512: 0.1, 256: 0.25, 128: 0.6},
}
#: A frozen model has a smaller part in a step than a learner.
_FROZEN_WEIGHT = 0.3
#: For changing a value that the user wrote.
_CHANGE_COST = 0.05


@dataclass(frozen=True)
class Option:
    """One way to run a role, with nothing left on `auto`."""

    settings: ModelRole | SamplerRole
    cost: float
    #: The values that it sets in place of those the user wrote.
    changes: Mapping[str, Any]
    footprints: Mapping[str, Footprint]


def _slowdown(layout: Layout, on_gpu: bool) -> float:
    costs = _TOKENS_COST[on_gpu]
    tokens = next((cost for size, cost in costs.items() if size <= layout.micro_batch_tokens), 1.0)
    offload = sum(_OFFLOAD_COST[what] for what in layout.offload)
    return _ZERO_COST[layout.zero_stage] + offload + _CHECKPOINTING_COST * layout.gradient_checkpointing + tokens


def _layouts(role: ModelRole, models: Sequence[PlannedModel], on_gpu: bool, free: Collection[str]) -> Iterator[Layout]:
    """Yield every valid layout that keeps the user's values. A `free` key may also take ones that save memory."""
    learns = any(model.learns for model in models)
    can_checkpoint = learns and all(model.shape.can_checkpoint for model in models)
    # On a CPU, offloading moves nothing.
    offloads = [(), ("optimizer",), ("parameters",), ("optimizer", "parameters")] if learns else [(), ("parameters",)]
    alternatives: dict[str, Sequence[Any]] = {
        "zero_stage": [0, 1, 2, 3] if learns else [0, 3],
        "offload": offloads if on_gpu else [()],
        "micro_batch_tokens": list(_TOKENS_COST[on_gpu]),
        "gradient_checkpointing": [False, True] if can_checkpoint else [False],
    }
    values: list[Sequence[Any]] = []
    for key in LAYOUT_KEYS:
        if (written := getattr(role, key)) == "auto":
            values.append(alternatives[key])
        else:
            values.append([written, *(x for x in alternatives[key] if key in free and _SAVES_MORE[key](x, written))])
    for layout in itertools.starmap(Layout, itertools.product(*values)):
        lowest = 3 if "parameters" in layout.offload else 1 if layout.offload else 0
        if layout.zero_stage >= lowest:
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
        if model.learns and role.gradient_checkpointing is True and not model.shape.can_checkpoint:
            raise InputError(f"roles.{model.role}: {model.shape.architecture} does not support gradient_checkpointing.")
    # No credit is given for speed that comes from changing what the user wrote.
    floor = min(_slowdown(layout, on_gpu) for layout in _layouts(role, models, on_gpu, ()))
    options = []
    for layout in _layouts(role, models, on_gpu, free):
        values = asdict(layout)
        changes = {key: value for key, value in values.items() if getattr(role, key) not in ("auto", value)}
        cost = max(floor, _slowdown(layout, on_gpu)) * (1 if learns else _FROZEN_WEIGHT) + _CHANGE_COST * len(changes)
        settings = role.model_copy(update=values)
        footprints = {model.name: model_footprint(model, settings, conditions, takes_turns) for model in models}
        options.append(Option(settings, cost, changes, footprints))
    return _undominated(options)


def sampler_options(
    role: SamplerRole, model: PlannedModel, conditions: Conditions, takes_turns: bool, free: Collection[str]
) -> list[Option]:
    variants: list[tuple[dict[str, Any], float]] = [({}, 0.0)]
    if role.engine == "vllm" and conditions.on_gpu:
        shares = [tenths / 10 for tenths in range(1, 10)] if "memory_share" in free else []
        variants += [({"memory_share": s}, _CHANGE_COST + abs(s - role.memory_share) / 2) for s in shares]
    elif "batch_size" in free:
        halvings = range(1, role.batch_size.bit_length())
        variants += [({"batch_size": role.batch_size >> n}, 0.1 * n * n) for n in halvings]
    options = []
    for changes, cost in variants:
        settings = role.model_copy(update=changes)
        footprint = sampler_footprint(model, settings, conditions, takes_turns)
        options.append(Option(settings, cost, changes, {model.name: footprint}))
    return sorted(options, key=lambda option: option.cost)
