"""Every place where we reach past the public interfaces of Ray, DeepSpeed and torch.

Each patch checks what it replaces or relies on, so that another version of a library stops a run and cannot change it.
"""

import fcntl
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

from ..errors import RunError, first_line

RAY_WORKER_MODULE = "ray._private.workers.default_worker"


def unsupported(what: str) -> RunError:
    """Make the error for a library that has changed under one of our patches."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("ray", "deepspeed", "torch"))
    return RunError(
        f"A library has changed in a way that rlhf-flows does not support: {what}. This machine has {versions}. "
        "Install rlhf-flows again, so that pip chooses versions that it is tested with."
    )


def require(owner: Any, *names: str) -> None:
    """Check that a library's module, class or object still has these attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)} has no `{name}`")


def replace(owner: Any, name: str, value: Any) -> None:
    """Replace an attribute for good. Setting one that is not there would do nothing, without a word."""
    require(owner, name)
    setattr(owner, name, value)


def _replacing(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    """Replace an attribute inside a block."""
    require(owner, name)
    return mock.patch.object(owner, name, value)


def _require_arguments(function: Callable[..., Any], *names: str) -> None:
    if missing := set(names) - set(inspect.signature(function).parameters):
        raise unsupported(f"{function.__qualname__} takes no `{min(missing)}`")


def _require_call(owner: Any, caller: str, callee: str) -> None:
    """Check that a method still calls the one that we replace. A replacement that nothing calls would do nothing."""
    require(owner, caller)
    if callee not in inspect.unwrap(getattr(owner, caller)).__code__.co_names:
        raise unsupported(f"`{caller}` does not call `{callee}`")


@contextmanager
def loopback_node() -> Iterator[None]:
    """Make the Ray nodes that start inside bind to loopback and run no API server.

    Ray has no setting for the second. That server asks cloud metadata addresses which provider it runs on, even
    with the dashboard and usage statistics turned off.
    """
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0"),
        _replacing(ray_constants, "ENABLE_RAY_CLUSTER", False),
        _replacing(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


def private_node(worker_script: str | None) -> AbstractContextManager[Any]:
    """Make the Ray that starts inside run no autoscaler, and start its workers with this script if one is given."""
    from ray._private import parameter

    options = {"no_monitor": True, "worker_path": worker_script}
    _require_arguments(parameter.RayParams, *options)
    return _replacing(parameter, "RayParams", functools.partial(parameter.RayParams, **options))


def killing_at_shutdown() -> AbstractContextManager[Any]:
    """Make a private Ray that is shut down inside kill its processes, and not wait for each to heed SIGTERM."""
    from ray._private.node import Node

    require(Node, "kill_all_processes")
    kill = Node.kill_all_processes
    _require_arguments(kill, "allow_graceful")
    return _replacing(Node, "kill_all_processes", lambda node, **how: kill(node, **how | {"allow_graceful": False}))


def ray_host(host: str) -> str:
    """The host that Ray connects to for this one. It may take this machine's own address in place of loopback."""
    from ray._private.services import resolve_ip_for_localhost

    return resolve_ip_for_localhost(host)


def without_uv_upload() -> AbstractContextManager[Any]:
    """Keep Ray from shipping the workspace, models and all, to each worker, as it does under `uv run`."""
    from ray._private import ray_constants

    return _replacing(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def leaving_signals_alone() -> AbstractContextManager[Any]:
    """Keep Ray's crash handler out of this process. Its removal at shutdown would let SIGTERM kill without a word."""
    from ray._private import ray_constants

    return _replacing(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def set_allocator_settings(settings: str) -> None:
    """Change the settings of torch's GPU allocator. Those that the text leaves out go back to their defaults."""
    import torch

    require(torch._C, "_accelerator_setAllocatorSettings")
    torch._C._accelerator_setAllocatorSettings(settings)


def adapt_deepspeed(timeout: timedelta) -> None:
    """Skip an extension that training does not use, allow fp16 on every CPU, and give new groups this timeout."""
    import deepspeed
    import torch.distributed as dist

    # DeepSpeed's collectives run in groups of its own, in which NCCL would give up after 10 minutes.
    dist.new_group = functools.partial(dist.new_group, timeout=timeout)
    # Only an extension for inference looks here. Filling this in takes a second, and building that most of a minute.
    # Asking whether the attribute exists would fill it in, so the check is for the function that does.
    require(deepspeed.ops, "_probe_compatible_ops")
    deepspeed.ops.__compatible_ops__ = {}
    accelerator = deepspeed.accelerator.get_accelerator()
    if accelerator.device_name() == "cpu":
        replace(accelerator, "is_fp16_supported", lambda: True)


def half_precision_optimizer(optimizer_class: type) -> AbstractContextManager[Any]:
    """Make the DeepSpeed engines that start inside take 16-bit steps without ZeRO with this class."""
    from deepspeed.runtime import engine

    return _replacing(engine, "FP16_UnfusedOptimizer", optimizer_class)


@contextmanager
def expecting_no_loss_scale(loss: Any) -> Iterator[None]:
    """Check that DeepSpeed's backward pass inside the block leaves the loss as it is.

    Without ZeRO it divides fp16's gradients by the loss scale, and never multiplies the loss by it, so we do. If it
    began to, gradients would be scaled twice.
    """
    factors: list[Any] = []
    loss.register_hook(factors.append)
    yield
    if [float(factor) for factor in factors] != [1.0]:
        raise unsupported("DeepSpeed scales the loss by itself in fp16 without ZeRO")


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
    require(engine, "clip_fp32_gradients")
    clip = engine.clip_fp32_gradients
    with (
        _replacing(engine, "clip_fp32_gradients", lambda: (measure(), clip())),  # type: ignore[func-returns-value]
        engine.optimizer.register_step_pre_hook(lambda *_: None if norms else measure()),
    ):
        yield lambda: norms[0]


def set_loss_scale(engine: Any, scale: float) -> None:
    """Set fp16's loss scale, whose setting DeepSpeed ignores without ZeRO."""
    if not engine.zero_optimization():
        require(engine.optimizer, "loss_scale_config")
        replace(engine.optimizer.loss_scale_config, "cur_scale", scale)


def sum_offloaded_in_fp32(zero: Any) -> None:
    """Have ZeRO-2 with an offloaded optimiser add up the micro-batches' gradients in the host's fp32 ones.

    It would add them in 16 bits or, if asked for fp32, keep a whole partition of them on the GPU.
    """

    require(zero, "grad_position", "_wait_for_offload_copies", "_record_offload_copy", "_offload_accumulated_param_ids")
    _require_call(zero, "copy_grads_in_partition", "async_accumulate_grad_in_cpu_via_gpu")
    _require_call(zero, "_restore_cpu_offload_grad_to_gpu", "_get_cpu_offload_accumulator_slice")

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

    replace(zero, "_get_cpu_offload_accumulator_slice", total_of)
    replace(zero, "async_accumulate_grad_in_cpu_via_gpu", add)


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

    # Each optimiser asks, and it takes a second.
    replace(cpuinfo, "get_cpu_info", functools.cache(cpuinfo.get_cpu_info))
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
