"""The memory shares and batches that a sampler's engines may take, each with its cost in speed and its footprint."""

import math
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

from ...config.cluster import SamplerRole
from ..memory.footprints import Conditions
from ..memory.sampler_memory import VLLM_LARGEST_BATCH, answers_per_engine, sampler_footprint, vllm_cached_answers
from ..workload import PlannedModel
from .model_options import CHANGE_COST, Option

SAMPLER_KEYS = ("batch_size", "memory_share")
_SHARES = [tenths / 10 for tenths in range(9, 0, -1)]
#: The largest batch that `auto` gives the built-in sampler on a GPU.
_BUILTIN_LARGEST_BATCH = 512

# Rough shares that each choice adds to a step's time. They only rank layouts.
#: For each further batch that an engine needs for its answers.
_SMALLER_BATCH_COST = 0.15
#: For each doubling of an engine's GPUs, which then wait for each other in every layer.
_TENSOR_PARALLEL_COST = 0.15
#: Where all else is equal, a larger cache copes better with answers that are longer than typical.
_SMALLER_SHARE_COST = 0.005


def _vllm_on_gpus(
    role: SamplerRole, model: PlannedModel, conditions: Conditions, free: Collection[str]
) -> Iterator[dict[str, Any]]:
    """Yield the shares to try. A batch on `auto` is as large as the cache of each holds."""
    shares = [] if role.memory_share == "auto" else [role.memory_share]
    if role.memory_share == "auto" or "memory_share" in free:
        shares += _SHARES
    for share in dict.fromkeys(shares):
        batch_size = role.batch_size
        if batch_size == "auto":
            largest = role.model_copy(update={"memory_share": share, "batch_size": VLLM_LARGEST_BATCH})
            batch_size = min(VLLM_LARGEST_BATCH, vllm_cached_answers(model, largest, conditions))
        yield {"memory_share": share, "batch_size": batch_size}


def _halved_batches(role: SamplerRole, conditions: Conditions, free: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield the batches to try, where memory follows the batch."""
    is_ours_to_choose = role.batch_size == "auto" and conditions.on_gpu
    largest = _BUILTIN_LARGEST_BATCH if is_ours_to_choose else role.layout().batch_size
    yield {"batch_size": largest}
    if is_ours_to_choose or "batch_size" in free:
        for halvings in range(1, largest.bit_length()):
            yield {"batch_size": largest >> halvings}


def _slowdown(role: SamplerRole, model: PlannedModel, conditions: Conditions) -> float:
    layout = role.layout()
    at_once = layout.batch_size
    cost = _TENSOR_PARALLEL_COST * math.log2(layout.tensor_parallel)
    if role.engine == "vllm" and conditions.on_gpu:
        at_once = min(at_once, vllm_cached_answers(model, role, conditions))
        cost += _SMALLER_SHARE_COST * (1 - layout.memory_share)
    # Writing a token reads all of a device's weights, however few answers share that pass.
    wanted = min(answers_per_engine(model, role), VLLM_LARGEST_BATCH)
    passes = max(1.0, wanted / at_once)
    return cost + _SMALLER_BATCH_COST * (passes - 1) / layout.tensor_parallel


def sampler_options(
    role: SamplerRole, model: PlannedModel, conditions: Conditions, takes_turns: bool, free: Collection[str]
) -> list[Option]:
    """List the sampler's options, fastest first. A key in `free` may take other values than the user wrote."""
    if role.engine == "vllm" and conditions.on_gpu:
        variants = list(_vllm_on_gpus(role, model, conditions, free))
    else:
        variants = list(_halved_batches(role, conditions, free))
    # Without GPUs, `auto` is one value, and a remedy has to write any other.
    written = {key: getattr(role if conditions.on_gpu else role.layout(), key) for key in SAMPLER_KEYS}
    resolved = [role.model_copy(update=asdict(role.layout()) | values) for values in variants]
    # No credit is given for speed that comes from changing what the user wrote.
    floor = _slowdown(resolved[0], model, conditions)
    options = []
    for values, settings in zip(variants, resolved, strict=True):
        changes = {key: value for key, value in values.items() if written[key] not in ("auto", value)}
        cost = max(floor, _slowdown(settings, model, conditions)) + CHANGE_COST * len(changes)
        footprint = sampler_footprint(model, settings, conditions, takes_turns)
        options.append(Option(settings, cost, changes, {model.name: footprint}))
    return sorted(options, key=lambda option: option.cost)
