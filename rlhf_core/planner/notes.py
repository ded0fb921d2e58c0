"""What a plan has to say besides its verdict."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from ..config.cluster import Cluster
from ..config.hardware import NodeSpec
from .activations import is_guessed
from .forecast import Forecast
from .pools import pool_of, pool_sizes
from .spreading import gpu_count, idle_gpus


def idle_devices(forecast: Forecast, written: Cluster, nodes: Sequence[NodeSpec]) -> Iterator[str]:
    """Say which GPUs the user's own numbers of workers leave idle."""
    cluster, workload, total = forecast.cluster, forecast.workload, gpu_count(nodes)
    if not total or not workload.models:
        return
    fixed = [role for role in workload.roles if getattr(written.roles, role).workers != "auto"]
    if idle := idle_gpus(cluster, workload, nodes):
        keys = [f"roles.{role}.workers" for role in fixed] or ["roles.sampler.tensor_parallel"]
        changes = " ".join(f"--set {key}=auto" for key in keys)
        yield f"The written settings leave {idle} of the {total} GPUs idle. To use all: {changes}"
        return
    sizes = pool_sizes(cluster, workload.roles)
    for role in fixed:
        pool = sizes[pool_of(cluster, role)]
        if idle := pool - getattr(cluster.roles, role).devices:
            yield (
                f"The written settings leave {idle} of {pool} GPUs idle while the {role} works. "
                f"To use all: --set roles.{role}.workers=auto"
            )


def small_steps(stage: str, forecast: Forecast) -> Iterator[str]:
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
