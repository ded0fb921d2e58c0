"""Lists the memory shares and batch sizes that a sampler may take, each with its cost in speed and its footprint."""

import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from ...config.cluster import SamplerRole
from ..memory.footprints import Conditions
from ..memory.sampler_memory import VLLM_LARGEST_BATCH, VllmMemory, answers_per_engine, sampler_footprint
from ..workload import PlannedModel
from .model_options import CHANGE_COST, RoleOption, overridden_values

SAMPLER_KEYS = ("batch_size", "memory_share")
_MEMORY_SHARES = [tenths / 10 for tenths in range(9, 0, -1)]
#: The largest batch that `auto` gives the built-in sampler on a GPU.
_BUILTIN_LARGEST_BATCH = 512

# Rough shares that each choice adds to a step's time. They only rank layouts.
#: For each further batch that an engine needs for its answers.
_SMALLER_BATCH_COST = 0.15
#: For each doubling of an engine's GPUs, which then wait for each other in every layer.
_TENSOR_PARALLEL_COST = 0.15
#: Where all else is equal, a larger cache copes better with answers that are longer than typical.
_SMALLER_SHARE_COST = 0.005


def sampler_options(
    role: SamplerRole, model: PlannedModel, conditions: Conditions, takes_turns: bool, free_keys: Collection[str]
) -> list[RoleOption]:
    """List the sampler's options, fastest first. A key in `free_keys` may take other values than the user wrote."""
    if role.engine == "vllm" and conditions.on_gpu:
        variants = _memory_share_variants(role, model, conditions, free_keys)
    else:
        variants = _batch_size_variants(role, conditions, free_keys)

    with_defaults = role.model_copy(update=asdict(role.layout()))
    # Without GPUs, `auto` is one value, and a remedy has to write any other.
    as_written = role if conditions.on_gpu else with_defaults
    # No credit is given for speed that comes from changing what the user wrote. The first variant changes nothing.
    least_slowdown = _slowdown(with_defaults.model_copy(update=variants[0]), model, conditions)

    options = []
    for values in variants:
        settings = with_defaults.model_copy(update=values)
        changes = overridden_values(as_written, values)

        slowdown = max(least_slowdown, _slowdown(settings, model, conditions))
        cost = slowdown + CHANGE_COST * len(changes)
        footprint = sampler_footprint(model, settings, conditions, takes_turns)
        options.append(RoleOption(settings, cost, changes, {model.name: footprint}))
    return sorted(options, key=lambda option: option.cost)


def _memory_share_variants(
    role: SamplerRole, model: PlannedModel, conditions: Conditions, free_keys: Collection[str]
) -> list[dict[str, Any]]:
    """List the values to try for vLLM on GPUs. A batch on `auto` is as large as the cache of each share holds."""
    if role.memory_share == "auto":
        shares = _MEMORY_SHARES
    elif "memory_share" in free_keys:
        other_shares = [share for share in _MEMORY_SHARES if share != role.memory_share]
        shares = [role.memory_share, *other_shares]
    else:
        shares = [role.memory_share]

    variants = []
    for share in shares:
        batch_size = role.batch_size
        if batch_size == "auto":
            with_largest_batch = role.model_copy(update={"memory_share": share, "batch_size": VLLM_LARGEST_BATCH})
            cached_answers = VllmMemory(model, with_largest_batch, conditions).cached_answers()
            batch_size = min(VLLM_LARGEST_BATCH, cached_answers)
        variants.append({"memory_share": share, "batch_size": batch_size})
    return variants


def _batch_size_variants(role: SamplerRole, conditions: Conditions, free_keys: Collection[str]) -> list[dict[str, Any]]:
    """List the values to try where memory follows the batch: the largest batch, then half of it, and so on."""
    is_ours_to_choose = role.batch_size == "auto" and conditions.on_gpu
    sizes = [_BUILTIN_LARGEST_BATCH if is_ours_to_choose else role.layout().batch_size]
    if is_ours_to_choose or "batch_size" in free_keys:
        while sizes[-1] > 1:
            sizes.append(sizes[-1] // 2)
    return [{"batch_size": size} for size in sizes]


def _slowdown(role: SamplerRole, model: PlannedModel, conditions: Conditions) -> float:
    """Estimate the share that the sampler's layout adds to a step's time."""
    layout = role.layout()
    cost = _TENSOR_PARALLEL_COST * math.log2(layout.tensor_parallel)

    answers_at_once = layout.batch_size
    if role.engine == "vllm" and conditions.on_gpu:
        answers_at_once = min(answers_at_once, VllmMemory(model, role, conditions).cached_answers())
        cost += _SMALLER_SHARE_COST * (1 - layout.memory_share)

    # Writing a token reads all of a device's weights, however few answers share that pass.
    wanted_at_once = min(answers_per_engine(model, role), VLLM_LARGEST_BATCH)
    batches = max(1.0, wanted_at_once / answers_at_once)
    return cost + _SMALLER_BATCH_COST * (batches - 1) / layout.tensor_parallel
