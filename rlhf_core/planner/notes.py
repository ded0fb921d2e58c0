"""What a plan has to say besides its verdict."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from ..config.cluster import Cluster
from ..config.hardware import NodeSpec
from .memory.activations import is_guessed
from .memory.overheads import GIB
from .memory.sampler_memory import answers_per_engine, vllm_cached_answers
from .pools import pool_of, pool_sizes
from .search.forecast import Forecast
from .search.gpu_allocation import gpu_count, idle_gpus

#: With fewer answers in a pass than this, an engine spends its time reading weights.
_FEW_ANSWERS = 32
#: Cards that are sold under one name differ by less than this factor.
_MUCH_LARGER = 1.25


def _back_to_auto(written: Cluster, roles: Sequence[str], keys: Sequence[str] = ("workers", "tensor_parallel")) -> str:
    """Write a `--set KEY=auto` for each of these keys that the user has set."""
    arguments = []
    for role in roles:
        values = dict(getattr(written.roles, role))
        arguments += [f"--set roles.{role}.{key}=auto" for key in keys if values.get(key, "auto") != "auto"]
    return " ".join(arguments)


def _idle_devices(forecast: Forecast, written: Cluster, nodes: Sequence[NodeSpec]) -> Iterator[str]:
    """Say which GPUs are idle, and which of the user's own settings leave them so."""
    cluster, workload, total = forecast.cluster, forecast.workload, gpu_count(nodes)
    if not total or not workload.models:
        return
    if idle := idle_gpus(cluster, workload, nodes):
        if changes := _back_to_auto(written, workload.roles):
            yield f"The written settings leave {idle} of the {total} GPUs idle. To use all: {changes}"
        else:
            yield f"{idle} of the {total} GPUs are idle: they are too few for another engine."
        return
    sizes = pool_sizes(cluster, workload.roles)
    for role in workload.roles:
        pool = sizes[pool_of(cluster, role)]
        idle = pool - getattr(cluster.roles, role).devices
        if not idle:
            continue
        if changes := _back_to_auto(written, [role]):
            yield f"The written settings leave {idle} of {pool} GPUs idle while the {role} works. To use all: {changes}"
        else:
            yield f"While the {role} works, {idle} of {pool} GPUs are idle: they are too few for another engine."


def _few_answers_at_once(forecast: Forecast, written: Cluster) -> Iterator[str]:
    """Say when vLLM's cache is so small that an engine writes its answers a few at a time."""
    model, role = forecast.workload.sampler, forecast.cluster.roles.sampler
    if model is None or role.engine != "vllm" or not forecast.conditions.on_gpu or forecast.share > 1:
        return
    cached, wanted = vllm_cached_answers(model, role, forecast.conditions), answers_per_engine(model, role)
    if cached < min(_FEW_ANSWERS, wanted / 2):
        changes = _back_to_auto(written, ["sampler"], ("tensor_parallel", "memory_share"))
        remedy = f"Try {changes}" if changes else "Take GPUs with more memory, or lower max_new_tokens."
        yield f"An engine's cache holds about {cached} of its {wanted:,} answers, so sampling is slow. {remedy}"


def _mixed_devices(forecast: Forecast, nodes: Sequence[NodeSpec]) -> Iterator[str]:
    """Say when small GPUs hold the larger ones back."""
    smallest = forecast.conditions.gpu_memory
    if forecast.workload.models and any(node.gpus and node.gpu_memory > _MUCH_LARGER * smallest for node in nodes):
        yield (
            f"The GPUs differ, and each rank holds an equal share, so the layout is made for the smallest, of "
            f"{smallest / GIB:.0f} GiB. A cluster of the larger ones alone may be faster."
        )


def _small_steps(stage: str, forecast: Forecast) -> Iterator[str]:
    """Say when an optimiser step has too few rows to give one to each of the policy's GPUs."""
    policy = next((model for model in forecast.workload.models if model.name == "policy"), None)
    if policy is None or not policy.learns or not forecast.conditions.on_gpu:
        return
    step = policy.learns[0]
    rows = step.groups if step.stays_whole else step.groups * step.answers
    ranks = forecast.cluster.roles.policy.worker_count
    setting = "ppo.rollout_batch_size" if stage == "ppo" else f"{stage}.batch_size"
    if rows < ranks:
        yield (
            f"An optimiser step has only {rows} rows, so {ranks - rows} of the policy's {ranks} GPUs hold their shards "
            f"and compute nothing. Raise {setting}."
        )


def waste(stage: str, forecast: Forecast, written: Cluster, nodes: Sequence[NodeSpec]) -> Iterator[str]:
    """Say where the stage gets less from its GPUs than they could give."""
    yield from _idle_devices(forecast, written, nodes)
    yield from _small_steps(stage, forecast)
    yield from _few_answers_at_once(forecast, written)
    yield from _mixed_devices(forecast, nodes)


def _lengths(forecast: Forecast) -> Iterator[str]:
    for model in forecast.workload.models:
        positions, tokens = model.shape.trained_positions, model.reads.sequence
        if model.name in ("policy", "sampler") and 0 < positions < tokens:
            setting = "max_new_tokens" if model.reads.is_sampled else "data.max_length"
            yield (
                f"Rows can have {tokens:,} tokens, which is more than the model's {positions:,} positions. "
                f"What it computes past those is likely to be nonsense. Lower {setting}."
            )
            return


def assumptions(forecast: Forecast) -> Iterator[str]:
    """Say what the plan takes for granted, and where rows are longer than the model was built for."""
    workload = forecast.workload
    for name in sorted({model.shape.architecture for model in workload.models if is_guessed(model)}):
        yield (
            f"The code of {name} does not run on the meta device, so the plan takes its activations to be like Llama's."
        )
    if workload.sampler and forecast.cluster.roles.sampler.engine == "vllm" and not find_spec("vllm"):
        yield "The plan samples with vLLM, which is not installed here. The job needs this package's `vllm` extra."
    yield from _lengths(forecast)
