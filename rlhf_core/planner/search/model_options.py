"""Lists the layouts that a model's role may take, each with its cost in speed and its footprint."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ...config.cluster import Layout, ModelRole, SamplerRole
from ...errors import InputError
from ..memory.footprints import Conditions, Footprint
from ..memory.model_memory import model_footprint
from ..workload import PlannedModel

LAYOUT_KEYS = tuple(field.name for field in fields(Layout))
#: Tests whether one value can save memory over another. Offloading takes from one place what it saves in the other.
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
#: By the tokens of a micro-batch, largest first.
_MICRO_BATCH_COST_GPU = {8192: 0.0, 4096: 0.02, 2048: 0.07, 1024: 0.2, 512: 0.45}
_MICRO_BATCH_COST_CPU = {1024: 0.0, 512: 0.1, 256: 0.25, 128: 0.6}
#: For a micro-batch that is smaller than any of those.
_TINY_MICRO_BATCH_COST = 1.0
#: For changing a value that the user wrote.
CHANGE_COST = 0.05
#: A frozen model has a smaller part in a step than a learner, so its costs count this much.
_FROZEN_WEIGHT = 0.3

#: Larger micro-batches are tried for as long as cutting groups repeats more than this share of their tokens.
_MOST_REPEATED = 0.1


@dataclass(frozen=True)
class RoleOption:
    """One way to run a role, with nothing left on `auto`."""

    settings: ModelRole | SamplerRole
    #: The rough share that it adds to a step's time.
    cost: float
    #: The values that it sets in place of those that the user wrote.
    changes: Mapping[str, Any]
    #: The footprint of each of the role's models, by name.
    footprints: Mapping[str, Footprint]


def overridden_values(role: ModelRole | SamplerRole, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `values` that differ from what the role has. Filling in an `auto` overrides nothing."""
    return {key: value for key, value in values.items() if getattr(role, key) not in ("auto", value)}


def model_options(
    role: ModelRole,
    models: tuple[PlannedModel, ...],
    conditions: Conditions,
    takes_turns: bool,
    free_keys: tuple[str, ...],
) -> list[RoleOption]:
    """List a role's options, fastest first. A key in `free_keys` may take other values than the user wrote."""
    # A key on `auto` is free anyway. Leaving it out lets the searches with and without free keys share their options.
    written_free_keys = tuple(key for key in LAYOUT_KEYS if key in free_keys and getattr(role, key) != "auto")
    return _cached_options(role, models, conditions, takes_turns, written_free_keys)


@functools.lru_cache(maxsize=256)
def _cached_options(
    role: ModelRole,
    models: tuple[PlannedModel, ...],
    conditions: Conditions,
    takes_turns: bool,
    free_keys: tuple[str, ...],
) -> list[RoleOption]:
    """Work a role's options out. The search for remedies asks for the same ones often."""
    for model in models:
        if model.learns and role.layout().gradient_checkpointing and not model.shape.can_checkpoint:
            raise InputError(f"roles.{model.role}: {model.shape.architecture} does not support gradient_checkpointing.")

    on_gpu = conditions.on_gpu
    weight = 1 if any(model.learns for model in models) else _FROZEN_WEIGHT
    # No credit is given for speed that comes from changing what the user wrote.
    layouts_as_written = _layouts(role, models, on_gpu, free_keys=())
    least_slowdown = min(_slowdown(layout, models, on_gpu) for layout in layouts_as_written)

    options = []
    for layout in _layouts(role, models, on_gpu, free_keys):
        values = {key: getattr(layout, key) for key in LAYOUT_KEYS}
        settings = role.model_copy(update=values)
        changes = overridden_values(role, values)

        slowdown = max(least_slowdown, _slowdown(layout, models, on_gpu))
        cost = weight * slowdown + CHANGE_COST * len(changes)
        footprints = {model.name: model_footprint(model, settings, conditions, takes_turns) for model in models}
        options.append(RoleOption(settings, cost, changes, footprints))
    return _drop_dominated(options)


def _layouts(
    role: ModelRole, models: Sequence[PlannedModel], on_gpu: bool, free_keys: Collection[str]
) -> Iterator[Layout]:
    """Yield every valid layout that keeps the user's values. A free key may also take values that save memory."""
    auto_values = _values_for_auto(role, models, on_gpu)

    values_by_key = []
    for key in LAYOUT_KEYS:
        written = getattr(role, key)
        if written == "auto":
            values_by_key.append(auto_values[key])
        elif key in free_keys:
            leaner = [value for value in auto_values[key] if _SAVES_MORE[key](value, written)]
            values_by_key.append([written, *leaner])
        else:
            values_by_key.append([written])

    for values in itertools.product(*values_by_key):
        layout = Layout(*values)
        if _is_valid(layout):
            yield layout


def _values_for_auto(role: ModelRole, models: Sequence[PlannedModel], on_gpu: bool) -> dict[str, list[Any]]:
    """List, for each key of a layout, the values that `auto` can become."""
    learns = any(model.learns for model in models)
    can_checkpoint = learns and all(model.shape.can_checkpoint for model in models)

    offloads: list[tuple[str, ...]]
    if not on_gpu:  # offloading would move nothing
        offloads = [()]
    elif learns:
        offloads = [(), ("optimizer",), ("parameters",), ("optimizer", "parameters")]
    else:
        offloads = [(), ("parameters",)]

    return {
        "zero_stage": [0, 1, 2, 3] if learns else [0, 3],
        "offload": offloads,
        "micro_batch_tokens": _micro_batch_sizes(models, on_gpu),
        "gradient_checkpointing": [False, True] if can_checkpoint else [role.layout().gradient_checkpointing],
        "offload_activations": [False, True] if can_checkpoint and on_gpu else [False],
    }


def _is_valid(layout: Layout) -> bool:
    """Check whether each kind of offloading in a layout has what it needs."""
    if "parameters" in layout.offload and layout.zero_stage < 3:
        return False
    if "optimizer" in layout.offload and layout.zero_stage < 1:
        return False
    return layout.gradient_checkpointing or not layout.offload_activations


def _micro_batch_costs(on_gpu: bool) -> dict[int, float]:
    return _MICRO_BATCH_COST_GPU if on_gpu else _MICRO_BATCH_COST_CPU


def _micro_batch_sizes(models: Sequence[PlannedModel], on_gpu: bool) -> list[int]:
    """List the values of `micro_batch_tokens` to try, the largest first."""
    sizes = list(_micro_batch_costs(on_gpu))

    longest_row = max(model.main_batch.longest_sequence for model in models)
    if on_gpu and longest_row > sizes[0]:  # shorter answers can be packed in the memory that the longest needs anyway
        sizes.insert(0, longest_row)

    while _repeated_share(models, sizes[0]) > _MOST_REPEATED:
        sizes.insert(0, 2 * sizes[0])
    return sizes


def _repeated_share(models: Sequence[PlannedModel], micro_batch_tokens: int) -> float:
    """Return the most work that cutting groups adds. Padded rows repeat their prompt in any micro-batch."""
    shares = [model.main_batch.repeated_share(micro_batch_tokens) for model in models if model.shape.packs]
    return max(shares, default=0.0)


def _slowdown(layout: Layout, models: Sequence[PlannedModel], on_gpu: bool) -> float:
    """Estimate the share that a layout adds to a step's time."""
    cost = _ZERO_COST[layout.zero_stage]
    cost += sum(_OFFLOAD_COST[what] for what in layout.offload)
    if layout.gradient_checkpointing:
        cost += _CHECKPOINTING_COST
    if layout.offload_activations:
        cost += _ACTIVATION_OFFLOAD_COST
    cost += _micro_batch_cost(layout.micro_batch_tokens, on_gpu)
    cost += _repeated_share(models, layout.micro_batch_tokens)
    return cost


def _micro_batch_cost(micro_batch_tokens: int, on_gpu: bool) -> float:
    for size, cost in _micro_batch_costs(on_gpu).items():
        if size <= micro_batch_tokens:
            return cost
    return _TINY_MICRO_BATCH_COST


def _drop_dominated(options: list[RoleOption]) -> list[RoleOption]:
    """Sort options fastest first, and drop each that is slower than another and nowhere smaller."""
    kept = []
    sizes_of_kept: list[list[float]] = []
    for option in sorted(options, key=lambda option: option.cost):
        sizes = _all_sizes(option)
        if not any(_is_nowhere_larger(faster, sizes) for faster in sizes_of_kept):
            kept.append(option)
            sizes_of_kept.append(sizes)
    return kept


def _all_sizes(option: RoleOption) -> list[float]:
    """List an option's bytes on the device and on the host, for each model and phase."""
    sizes = []
    for footprint in option.footprints.values():
        for memory in footprint.by_phase.values():
            sizes += [memory.device, memory.host]
    return sizes


def _is_nowhere_larger(sizes: list[float], other_sizes: list[float]) -> bool:
    return all(map(operator.le, sizes, other_sizes))
