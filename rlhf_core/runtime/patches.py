"""Every place where we reach past the public interfaces of Ray and DeepSpeed. Check them when either is upgraded."""

import fcntl
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

from ..errors import first_line

RAY_WORKER_MODULE = "ray._private.workers.default_worker"


@contextmanager
def loopback_node() -> Iterator[None]:
    """Make the Ray nodes that start inside bind to loopback and run no API server.

    Ray has no setting for the second. That server asks cloud metadata addresses which provider it runs on, even
    with the dashboard and usage statistics turned off.
    """
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def private_node(worker_script: str | None) -> AbstractContextManager[Any]:
    """Make the Ray that starts inside run no autoscaler, and start its workers with this script if one is given."""
    from ray._private.parameter import RayParams

    options = {"no_monitor": True, "worker_path": worker_script}
    return mock.patch("ray._private.parameter.RayParams", functools.partial(RayParams, **options))


def killing_at_shutdown() -> AbstractContextManager[Any]:
    """Make a private Ray that is shut down inside kill its processes, and not wait for each to heed SIGTERM."""
    from ray._private.node import Node

    kill = Node.kill_all_processes
    return mock.patch.object(
        Node, "kill_all_processes", lambda node, **how: kill(node, **how | {"allow_graceful": False})
    )


def ray_host(host: str) -> str:
    """The host that Ray connects to for this one. It may take this machine's own address in place of loopback."""
    from ray._private.services import resolve_ip_for_localhost

    return resolve_ip_for_localhost(host)


def without_uv_upload() -> AbstractContextManager[Any]:
    """Keep Ray from shipping the workspace, models and all, to each worker, as it does under `uv run`."""
    return mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def leaving_signals_alone() -> AbstractContextManager[Any]:
    """Keep Ray's crash handler out of this process. Its removal at shutdown would let SIGTERM kill without a word."""
    return mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def adapt_deepspeed(timeout: timedelta) -> None:
    """Skip an extension that training does not use, allow fp16 on every CPU, and give new groups this timeout."""
    import deepspeed
    import torch.distributed as dist

    # DeepSpeed's collectives run in groups of its own, in which NCCL would give up after 10 minutes.
    dist.new_group = functools.partial(dist.new_group, timeout=timeout)
    # Only an extension for inference looks here. Filling this in takes a second, and building that most of a minute.
    deepspeed.ops.__compatible_ops__ = {}
    accelerator = deepspeed.accelerator.get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True


def half_precision_optimizer(optimizer_class: type) -> AbstractContextManager[Any]:
    """Make the DeepSpeed engines that start inside take 16-bit steps without ZeRO with this class."""
    return mock.patch("deepspeed.runtime.engine.FP16_UnfusedOptimizer", optimizer_class)


@contextmanager
def gradient_norm(engine: Any) -> Iterator[Callable[[], float]]:
    """Yield a function that gives the gradient's norm in the block's step. DeepSpeed keeps none in plain fp32."""
    if engine.optimizer is not engine.basic_optimizer:
        yield lambda: float(engine.get_global_grad_norm())
        return
    import torch

    norms = []

    def measure(*_: Any) -> None:
        gradients = [parameter.grad for parameter in engine.module.parameters() if parameter.grad is not None]
        norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    # Gradients are averaged over the ranks within the step, and so are measured just before their first use.
    clip = engine.clip_fp32_gradients
    with (
        mock.patch.object(engine, "clip_fp32_gradients", lambda: (measure(), clip())),  # type: ignore[func-returns-value]
        engine.optimizer.register_step_pre_hook(lambda *_: None if norms else measure()),
    ):
        yield lambda: norms[0]


def set_loss_scale(engine: Any, scale: float) -> None:
    """Set fp16's loss scale, whose setting DeepSpeed ignores without ZeRO."""
    if hasattr(engine.optimizer, "loss_scale_config"):
        engine.optimizer.loss_scale_config.cur_scale = scale


def sum_offloaded_in_fp32(zero: Any) -> None:
    """Have ZeRO-2 with an offloaded optimiser add up the micro-batches' gradients in the host's fp32 ones.

    It would add them in 16 bits or, if asked for fp32, keep a whole partition of them on the GPU.
    """

    def total_of(parameter: Any) -> Any:
        group, _, offset, count = zero.grad_position[zero.get_param_id(parameter)]
        return zero.single_partition_of_fp32_groups[group].grad.view(-1).narrow(0, offset, count)

    def add(parameter: Any) -> None:
        zero._wait_for_offload_copies()
        number, total = zero.get_param_id(parameter), total_of(parameter)
        new = parameter.grad.view(-1).narrow(0, zero.grad_position[number][1], len(total))
        if number in zero._offload_accumulated_param_ids:
            new = total.to(new.device, non_blocking=True).add_(new)
        total.copy_(new.float(), non_blocking=True)
        zero._record_offload_copy()

    zero._get_cpu_offload_accumulator_slice, zero.async_accumulate_grad_in_cpu_via_gpu = total_of, add


def owned_part(engine: Any, parameter: Any) -> tuple[Any, int, range]:
    """Find this rank's part of a parameter under ZeRO.

    Returns the flat fp32 tensor that the optimiser holds it in, its offset there, and its elements in the parameter.
    """
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        group, offset, count = zero.grad_position[zero.get_param_id(parameter)]
        start = engine.global_rank * count
        return zero.fp32_partitioned_groups_flat[group], offset, range(parameter.ds_numel)[start : start + count]
    if (mapping := parameter._hp_mapping) is None:
        return None, 0, range(0)
    part = mapping.lp_fragment_address
    flat = zero.single_partition_of_fp32_groups[mapping.param_group_index]
    return flat, mapping.hp_fragment_address.start, range(part.start, part.start + part.numel)


@functools.cache
def cpu_adam_error() -> str | None:
    """Build DeepSpeed's Adam for the host, and return why that failed if it did."""
    import cpuinfo
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from torch.utils.cpp_extension import _get_build_directory

    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # each optimiser asks, and it takes a second
    try:
        folder = Path(_get_build_directory(CPUAdamBuilder().name, verbose=False))
        with (folder / "rlhf.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "lock").unlink(missing_ok=True)  # torch's own outlives a killed build, and is then waited for
            CPUAdamBuilder().load(verbose=False)
    except Exception as error:  # a missing compiler or CUDA toolkit, each with its own error
        return first_line(error)
    return None


def forget_powers(optimizer: Any, *_: Any) -> None:
    """Have CPU Adam compute the betas' powers anew. It carries them over, so a resumed run would round otherwise."""
    settings = optimizer.defaults
    kernels = optimizer.ds_opt_adam
    kernels.destroy_adam(optimizer.opt_id)
    kernels.create_adam(optimizer.opt_id, 0.0, *settings["betas"], settings["eps"], 0.0, True, False)


def node_records() -> list[Any]:
    """Ray's records of its nodes, living and dead. Unlike `ray.nodes`, they say when each joined and left."""
    from ray._private.worker import global_worker

    return list(global_worker.gcs_client.get_all_node_info().values())
