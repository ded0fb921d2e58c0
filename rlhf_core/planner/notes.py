"""The notes that a plan adds to its verdict: what it assumes, and where GPUs are wasted."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from ..config.cluster import Cluster
from ..config.hardware import NodeSpec
from .memory.activations import is_guessed
from .memory.overheads import GIB
from .memory.sampler_memory import VllmMemory, answers_per_engine
from .pools import pool_of, pool_sizes
from .search.forecast import Forecast
from .search.gpu_allocation import gpu_count, idle_gpus

#: With fewer answers in a pass than this, an engine spends its time reading weights.
_FEW_ANSWERS = 32
#: Cards that are sold under one name differ by less than this factor.
_MUCH_LARGER = 1.25


def assumption_notes(forecast: Forecast) -> Iterator[str]:
    """Say what the plan takes for granted, and where rows are longer than the model was built for."""
    workload = forecast.workload
    guessed = {model.shape.architecture for model in workload.models if is_guessed(model)}
    for name in sorted(guessed):
        yield (
            f"The code of {name} does not run on the meta device, so the plan takes its activations to be like Llama's."
        )

    if workload.sampler and forecast.cluster.roles.sampler.engine == "vllm" and not find_spec("vllm"):
        yield "The plan samples with vLLM, which is not installed here. The job needs this package's `vllm` extra."

    for model in workload.models:
        positions = model.shape.trained_positions
        tokens = model.reads.longest_sequence
        if model.name in ("policy", "sampler") and 0 < positions < tokens:
            yield (
                f"Rows can have {tokens:,} tokens, which is more than the model's {positions:,} positions. "
                f"What it computes past those is likely to be nonsense. Lower {model.reads.length_setting}."
            )
            break


def waste_notes(stage: str, forecast: Forecast, written: Cluster, nodes: Sequence[NodeSpec]) -> list[str]:
    """Say where the stage gets less from its GPUs than they could give. `written` has the user's own settings."""
    if not forecast.workload.models or not forecast.conditions.on_gpu:
        return []
    return [
        *_idle_gpu_notes(forecast, written, nodes),
        *_small_step_notes(stage, forecast),
        *_small_cache_notes(forecast, written),
        *_mixed_gpu_notes(forecast, nodes),
    ]


def _back_to_auto(written: Cluster, roles: Sequence[str], keys: Sequence[str] = ("workers", "tensor_parallel")) -> str:
    """Write a `--set KEY=auto` for each of these keys that the user has set."""
    arguments = []
    for role in roles:
        values = dict(getattr(written.roles, role))
        for key in keys:
            if values.get(key, "auto") != "auto":
                arguments.append(f"--set roles.{role}.{key}=auto")
    return " ".join(arguments)


def _idle_gpu_notes(forecast: Forecast, written: Cluster, nodes: Sequence[NodeSpec]) -> Iterator[str]:
    """Say which GPUs are idle, and which of the user's own settings leave them so."""
    cluster = forecast.cluster
    roles = forecast.workload.roles

    idle = idle_gpus(cluster, forecast.workload, nodes)
    if idle:
        total = gpu_count(nodes)
        arguments = _back_to_auto(written, roles)
        if arguments:
            yield f"The written settings leave {idle} of the {total} GPUs idle. To use all: {arguments}"
        else:
            yield f"{idle} of the {total} GPUs are idle: they are too few for another engine."
        return

    sizes = pool_sizes(cluster, roles)
    for role in roles:
        pool_size = sizes[pool_of(cluster, role)]
        idle = pool_size - getattr(cluster.roles, role).devices
        if not idle:
            continue
        arguments = _back_to_auto(written, [role])
        if arguments:
            yield (
                f"The written settings leave {idle} of {pool_size} GPUs idle while the {role} works. "
                f"To use all: {arguments}"
            )
        else:
            yield f"While the {role} works, {idle} of {pool_size} GPUs are idle: they are too few for another engine."


def _small_step_notes(stage: str, forecast: Forecast) -> Iterator[str]:
    """Say when an optimiser step has too few rows to give one to each of the policy's GPUs."""
    policy = forecast.workload.trained_policy
    if policy is None:
        return

    step = policy.main_batch
    rows = step.groups if step.stays_whole else step.groups * step.answers
    ranks = forecast.cluster.roles.policy.worker_count
    if rows < ranks:
        setting = "ppo.rollout_batch_size" if stage == "ppo" else f"{stage}.batch_size"
        yield (
            f"An optimiser step has only {rows} rows, so {ranks - rows} of the policy's {ranks} GPUs hold their shards "
            f"and compute nothing. Raise {setting}."
        )


def _small_cache_notes(forecast: Forecast, written: Cluster) -> Iterator[str]:
    """Say when vLLM's cache is so small that an engine writes its answers a few at a time."""
    sampler = forecast.workload.sampler
    role = forecast.cluster.roles.sampler
    if sampler is None or role.engine != "vllm" or not forecast.fits:
        return

    cached = VllmMemory(sampler, role, forecast.conditions).cached_answers()
    wanted = answers_per_engine(sampler, role)
    if cached < min(_FEW_ANSWERS, wanted / 2):
        arguments = _back_to_auto(written, ["sampler"], ("tensor_parallel", "memory_share"))
        advice = f"Try {arguments}" if arguments else "Take GPUs with more memory, or lower max_new_tokens."
        yield f"An engine's cache holds about {cached} of its {wanted:,} answers, so sampling is slow. {advice}"


def _mixed_gpu_notes(forecast: Forecast, nodes: Sequence[NodeSpec]) -> Iterator[str]:
    """Say when small GPUs hold the larger ones back."""
    smallest = forecast.conditions.gpu_memory
    largest = max(node.gpu_memory for node in nodes if node.gpus)
    if largest > _MUCH_LARGER * smallest:
        yield (
            f"The GPUs differ, and each rank holds an equal share, so the layout is made for the smallest, of "
            f"{smallest / GIB:.0f} GiB. A cluster of the larger ones alone may be faster."
        )
